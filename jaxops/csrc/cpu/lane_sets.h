// Comparisons as sets of lanes, and reductions across lanes.
#pragma once

#include "vectors.h"

namespace jaxops {
namespace {

template <class V>
JAXOPS_INLINE inline V vector_at(const void* from) {
  return read<V, Lanes<V>::size()>(from);
}

template <class V, class Pair, int kBy = Lanes<V>::size() / 2>
JAXOPS_INLINE inline Lane<V> fold(V v, Pair pair) {
  if constexpr (kBy == 0) return v[0];
  else return fold<V, Pair, kBy / 2>(pair(v, rotate<kBy>(v)), pair);
}

// Visits each index of [begin, end) that `test` selects, collecting 64 results at a time.
template <int kStep, class Test, class Visit>
JAXOPS_INLINE inline void for_each_set(int64_t begin, int64_t end, Test test, Visit visit) {
  for (; begin < end; begin += 64) {
    uint64_t bits = 0;
    if (end - begin >= 64) {
#pragma GCC unroll 8
      for (int i = 0; i < 64; i += kStep) bits |= movemask(test(begin + i)) << i;
    } else {
      for (int i = 0; i < end - begin; i += kStep) bits |= movemask(test(begin + i)) << i;
      bits &= (uint64_t{1} << (end - begin)) - 1;
    }
    for (; bits; bits &= bits - 1) visit(begin + __builtin_ctzll(bits));
  }
}

// For each byte, the places of its set bits, and how many there are.
struct SetBits {
  constexpr SetBits() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit)
        if (byte >> bit & 1) places[byte][counts[byte]++] = bit;
    }
  }
  uint16_t places[256][8]{};
  uint8_t counts[256]{};
};
constexpr SetBits kSetBits;

// Writes `first` plus the number of each lane that is set in `lanes`, and returns how many there
// are. `list` needs room for 8.
JAXOPS_INLINE inline int list_lanes(uint16_t* list, int lanes, uint16_t first) {
  write<8>(list, read<VectorOf<uint16_t, 8>::type, 8>(kSetBits.places[lanes]) + first);
  return kSetBits.counts[lanes];
}

#if defined(__AVX2__)
// For each set of 8 lanes, the numbers of its lanes as bytes: the permutation that packs them.
struct Packings {
  constexpr Packings() {
    for (int set = 0; set < 256; ++set) {
      for (int lane = 7; lane >= 0; --lane) {
        if (set >> lane & 1) lanes[set] = lanes[set] << 8 | lane;
      }
    }
  }
  uint64_t lanes[256] = {};
};
constexpr Packings kPackings;
#endif

}  // namespace
}  // namespace jaxops
