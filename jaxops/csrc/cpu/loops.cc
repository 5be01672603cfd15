// The vector loops for one type and one instruction set. CMakeLists.txt compiles this file for each
// pair, which JAXOPS_TYPE and JAXOPS_ISA name.
#include "column_weights.h"
#include "moments.h"
#include "runs.h"
#include "scans.h"
#include "scatter.h"
#include "softmax_runs.h"
#include "streams.h"

namespace jaxops {
namespace {

using F32 = float;
using F64 = double;
using I32 = int32_t;
using I64 = int64_t;

// Every reduction can scatter. The loops for sorted ids are most of the time to compile, so they
// exist only where they are used and faster.
template <class T, Op kOp>
constexpr Reducer reducer() {
  Reducer loops{};
  if constexpr (kOp != Op::kProd || !kIsHalf<T>) {  // a product is always widened first
    loops.scatter = scatter<T, kOp>, loops.finish = finish<Acc<T>>;
    loops.clear = clear<Acc<T>, kOp>, loops.merge = merge<Acc<T>, kOp>;
  }
  constexpr bool kIsUsed = kOp != Op::kProd && (kHasGradient<T> || kOp != Op::kMaxCount);
  constexpr bool kStandsForArm = std::is_same_v<T, float> && !State<T, kOp>::kTallies;
  if constexpr (kIsUsed && (kIsMainstream || kStandsForArm)) loops.runs = runs<T, kOp>;
  if constexpr (kIsUsed && kIsTuned<T>) loops.streams = streams<T, kOp>;
  return loops;
}

template <class T>
Reducer reducer_for(Op op) {
  switch (op) {
    case Op::kSum: return reducer<T, Op::kSum>();
    case Op::kProd: return reducer<T, Op::kProd>();
    case Op::kMax: return reducer<T, Op::kMax>();
    case Op::kMaxCount: return reducer<T, Op::kMaxCount>();
    default: return reducer<T, Op::kMaxFirst>();
  }
}

template <class T>
constexpr Loops loops_for() {
  Loops loops{};
  loops.reducer = reducer_for<T>, loops.broadcast = broadcast<T>;
  if constexpr (kHasGradient<T>) loops.dot = dot<T>;
  if constexpr (std::is_floating_point_v<T>) loops.softmax = kSoftmax<T>;
  if constexpr (!kIsHalf<T>) loops.scan = scan<T>;
  if constexpr (std::is_same_v<Acc<T>, float>) {
    loops.moments = moments<T>;
    loops.scatter_weighted = scatter_weighted<T>, loops.multiply_rows = multiply_rows<T>;
  }
  return loops;
}

}  // namespace

#define JAXOPS_JOINED(a, b) a##b
#define JAXOPS_LOOPS_OF(type) JAXOPS_JOINED(kLoops, type)

const Loops JAXOPS_ISA::JAXOPS_LOOPS_OF(JAXOPS_TYPE) = loops_for<JAXOPS_TYPE>();

}  // namespace jaxops
