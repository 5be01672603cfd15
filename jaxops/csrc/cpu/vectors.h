// Vectors of the instruction set being compiled for, and how they are read and written.
//
// This and the other loop headers are compiled once per instruction set. All they define has
// internal linkage, and they instantiate no library code, so the linker cannot hand an AVX2 copy
// of a function to a processor without it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define JAXOPS_INLINE __attribute__((always_inline))
// For an inner loop that should have the registers to itself.
#define JAXOPS_APART __attribute__((noinline))

namespace jaxops {
namespace {

#if defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

enum class F16 : uint16_t {};
enum class BF16 : uint16_t {};

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <class T> constexpr bool kIsHalf = std::is_enum_v<T>;
template <class T> using Acc = std::conditional_t<kIsHalf<T>, float, T>;
template <class T> constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);
template <class T> using Vec = typename VectorOf<Acc<T>, kLanes<T>>::type;
template <class T> using Mask = decltype(Vec<T>{} < Vec<T>{});  // integers, lane for lane
template <class V> using Lane = std::decay_t<decltype(V{}[0])>;
template <class V> using Lanes = std::make_index_sequence<sizeof(V) / sizeof(Lane<V>)>;
using Floats = Vec<float>;
using Words = VectorOf<uint32_t, kLanes<float>>::type;
using Halves = VectorOf<uint16_t, kLanes<float>>::type;

// The vector whose lane i is f(i). Compilers turn this into broadcasts and shuffles.
template <class V, class F, size_t... kLane>
JAXOPS_INLINE inline V build(F f, std::index_sequence<kLane...>) {
  return V{static_cast<Lane<V>>(f(int{kLane}))...};
}
template <class V, class F>
JAXOPS_INLINE inline V build(F f) {
  return build<V>(f, Lanes<V>{});
}

template <class V, class S>
JAXOPS_INLINE inline V splat(S value) {
  return static_cast<Lane<V>>(value) - V{};  // unlike adding 0, this keeps the sign of -0.0
}

// Where either is NaN, these give `b`.
constexpr auto lower = [](auto a, auto b) JAXOPS_INLINE { return a < b ? a : b; };
constexpr auto higher = [](auto a, auto b) JAXOPS_INLINE { return a > b ? a : b; };

template <int kBy, class V>
JAXOPS_INLINE inline V rotate(V v) {
  return build<V>([&](int i) JAXOPS_INLINE { return v[(i + kBy) % Lanes<V>::size()]; });
}

template <class V, int kBy = Lanes<V>::size() / 2>
JAXOPS_INLINE inline auto sum_lanes(V v) {
  if constexpr (kBy == 0) return v[0];
  else return sum_lanes<V, kBy / 2>(v + rotate<kBy>(v));
}

// Bit i says whether lane i of a comparison's result is set.
template <class V>
JAXOPS_INLINE inline uint64_t movemask(V mask) {
#if defined(__AVX2__)
  if constexpr (sizeof mask[0] == 4) return _mm256_movemask_ps((__m256)mask);
  else return _mm256_movemask_pd((__m256d)mask);
#else
  return sum_lanes(mask & build<V>([](int i) JAXOPS_INLINE { return 1 << i; }));
#endif
}

// Reads kValid lanes, and not a byte more. The others are 0.
template <class V, int kValid>
JAXOPS_INLINE inline V read(const void* from) {
  V v;
  if constexpr (kValid == Lanes<V>::size()) {
    __builtin_memcpy(&v, from, sizeof v);
#if defined(__AVX2__)
  } else if constexpr (kValid * sizeof v[0] == 16) {
    v = (V)_mm256_zextsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  } else if constexpr (sizeof v == 32 && sizeof v[0] == 4 && kValid > 1) {
    static_assert(kValid <= 3);
    int32_t third = 0;
    __builtin_memcpy(&third, static_cast<const char*>(from) + 8, (kValid - 2) * 4);
    const __m128i pair = _mm_loadl_epi64(static_cast<const __m128i*>(from));
    v = (V)_mm256_zextsi128_si256(kValid == 2 ? pair : _mm_insert_epi32(pair, third, 2));
#endif
  } else {
    const auto* lanes = static_cast<const Lane<V>*>(from);
    v = build<V>([&](int i) JAXOPS_INLINE { return i < kValid ? lanes[i] : 0; });
  }
  return v;
}

template <int kValid, class V>
JAXOPS_INLINE inline void write(void* to, V v) {
  if constexpr (kValid == 3) {
    write<2>(to, v);
    static_cast<Lane<V>*>(to)[2] = v[2];
  } else {
    __builtin_memcpy(to, &v, kValid * sizeof v[0]);
  }
}

JAXOPS_INLINE inline Words to_words(Halves h) {
#if defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Words);
#endif
}

JAXOPS_INLINE inline Floats widen(Halves h, BF16) { return (Floats)(to_words(h) << 16); }

JAXOPS_INLINE inline Halves narrow(Floats v, BF16) {
  const Words bits = (Words)v;
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : splat<Words>(0x7fc0), Halves);
}

JAXOPS_INLINE inline Floats widen(Halves h, F16) {
#if defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#else
  const Words bits = to_words(h), size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Words subnormal = (Words)(__builtin_convertvector((Mask<float>)size, Floats) * 0x1p-24f);
  const Words magnitude = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return (Floats)(magnitude | (bits & 0x8000) << 16);
#endif
}

JAXOPS_INLINE inline Halves narrow(Floats v, F16) {
#if defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const Words size = (Words)v & 0x7fffffff;
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  // Beside 0.5 a float's last bit is worth 2^-24, so this addition rounds as a subnormal does.
  const Words subnormal = (Words)((Floats)size + 0.5f) & 0x7ff;
  const Words beyond = v == v ? splat<Words>(0x7c00) : splat<Words>(0x7e00);
  const Words magnitude = size < (127 - 14) << 23 ? subnormal : normal < 0x7c00 ? normal : beyond;
  return __builtin_convertvector(magnitude | ((Words)v >> 16 & 0x8000), Halves);
#endif
}

template <int kValid, class T>
JAXOPS_INLINE inline Vec<T> load(const T* from) {
  if constexpr (kIsHalf<T>) return widen(read<Halves, kValid>(from), T{});
  else return read<Vec<T>, kValid>(from);
}

template <int kValid, class T>
JAXOPS_INLINE inline void store(T* to, Vec<T> v) {
  if constexpr (kIsHalf<T>) write<kValid>(to, narrow(v, T{}));
  else write<kValid>(to, v);
}

// Tallies are int32 in memory, and as wide as the values in a register.
template <class T, int kValid>
JAXOPS_INLINE inline Mask<T> load_tally(const int32_t* from) {
  using Narrow = typename VectorOf<int32_t, kLanes<T>>::type;
  return __builtin_convertvector((read<Narrow, kValid>(from)), Mask<T>);
}

template <class T, int kValid>
JAXOPS_INLINE inline void store_tally(int32_t* to, Mask<T> tally) {
  write<kValid>(to, __builtin_convertvector(tally, typename VectorOf<int32_t, kLanes<T>>::type));
}

// False for the 16-byte loops on x86, which serve only CPUs without AVX2 and tests of Arm's code.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kIsMainstream = false;
#else
constexpr bool kIsMainstream = true;
#endif

// Whether a type gets the specialised loops, which take long to compile.
template <class T> constexpr bool kIsTuned = kIsMainstream && std::is_same_v<Acc<T>, float>;
// The most vectors in a tile.
template <class T> constexpr int kMostVectors = kIsTuned<T> ? 8 : kIsMainstream ? 2 : 1;

// A piece of a row that fits in registers: kCount vectors with kValid lanes in use.
template <int kValid, int kCount>
struct Tile {
  static constexpr int valid = kValid, count = kCount, columns = kValid * kCount;
};

// These loops are folds and not recursions, which GCC would optimise again at each level.

// Calls f(0) to f(kCount - 1), unrolled, so that an array indexed by the argument stays in
// registers.
template <class F, size_t... kIndex>
JAXOPS_INLINE inline void unrolled(F& f, std::index_sequence<kIndex...>) {
  (f(int{kIndex}), ...);
}
template <int kCount, class F>
JAXOPS_INLINE inline void unrolled(F f) {
  unrolled(f, std::make_index_sequence<kCount>{});
}

template <class... Tiles>
struct TileList {};

// The tiles from this one down: ever fewer vectors, then one vector with ever fewer lanes in use.
// Three lanes get a tile only with kThree, for loops that must take a row of three in one piece.
template <bool kThree, int kValid, int kCount, class... Larger>
constexpr auto tiles_from() {
  using Own = Tile<kValid, kCount>;
  if constexpr (kCount > 1) return tiles_from<kThree, kValid, kCount / 2, Larger..., Own>();
  else if constexpr (kValid > 1)
    return tiles_from<kThree, (kThree && kValid == 4 ? 3 : (kValid + 1) / 2), 1, Larger..., Own>();
  else return TileList<Larger..., Own>{};
}

template <class Tile, class Body>
JAXOPS_INLINE inline bool cover_with(int64_t& column, int64_t end, Body& body) {
  for (; end - column >= Tile::columns; column += Tile::columns) body(Tile{}, column);
  return column == end;
}

template <class Body, class... Tiles>
JAXOPS_INLINE inline void for_tiles(int64_t column, int64_t end, Body& body, TileList<Tiles...>) {
  (cover_with<Tiles>(column, end, body) || ...);
}

// Covers columns [column, end) exactly, calling body(tile, column) with the largest tiles that fit.
template <class T, int kCount, bool kThree = false, class Body>
JAXOPS_INLINE inline void for_tiles(int64_t column, int64_t end, Body body) {
  for_tiles(column, end, body, tiles_from<kThree, kLanes<T>, kCount>());
}

// Takes any address: a prefetch never faults.
template <int kBytes>
JAXOPS_INLINE inline void prefetch(const void* base, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  unrolled<(kBytes + 63) / 64>([&](int line) JAXOPS_INLINE {
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line));
  });
}

JAXOPS_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace
}  // namespace jaxops
