// Picks the loops that were compiled for this processor. CMakeLists.txt compiles them once for each
// instruction set, into the namespace that JAXOPS_ISA names.
#pragma once

#include "tasks.h"

#if defined(__x86_64__)
#include <cpuid.h>

namespace jaxops {

// JAXOPS_BASELINE=1 makes a processor with AVX2 run the loops that others would.
inline bool uses_avx2() {
  static const bool avx2 = [] {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C) && !variable_is("JAXOPS_BASELINE", "1");
  }();
  return avx2;
}

}  // namespace jaxops

#define JAXOPS_FOR_THIS_CPU(name) (uses_avx2() ? avx2::name : baseline::name)
#else
#define JAXOPS_FOR_THIS_CPU(name) baseline::name
#endif
