// The types that operands and results have, and how they are read and written. A kernel's source is
// this file, the constants of its variant, and the files that variants.py lists for it.

#define JAXOPS_INLINE __device__ __forceinline__

using int64 = long long;
using int32 = int;
using uint32 = unsigned;
using float32 = float;
using float64 = double;
struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};
struct absent {
  unsigned unused;
};

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kGiven = !kSame<T, absent>;

constexpr unsigned kWholeWarp = 0xffffffffu, kSignBit = 0x80000000u;

// What an edge brings to its row of the table.
enum class Term {
  product,      // of its factors
  key,          // an integer that is ordered as the product is, with NaN on top
  one,          // to be counted
  number,       // the edge's number, bitwise inverted so that the first is the largest
  deviation,    // its row minus its segment's first, for a variance
  exponential,  // its row, whose largest value and sum of exponentials a softmax needs
  share,        // its row times its softmax, for the softmax's Jacobian
};

// N neighbouring values as they lie in memory. Copying it is one load for every 16 bytes.
template <class T, int N, int kBytes = sizeof(T) * N>
struct alignas(kBytes < 16 ? kBytes : 16) Packed {
  unsigned words[kBytes / 4];
  JAXOPS_INLINE unsigned bits(int i) const {
    return sizeof(T) == 4 ? words[i] : i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffffu;
  }
  // The value must be 0 before.
  JAXOPS_INLINE void set(int i, unsigned bits) {
    if (sizeof(T) == 4) words[i] = bits;
    else words[i / 2] |= bits << i % 2 * 16;
  }
};
template <class T> struct Packed<T, 1, 2> {
  unsigned short half;
  JAXOPS_INLINE unsigned bits(int) const { return half; }
  JAXOPS_INLINE void set(int, unsigned bits) { half = bits; }
};

template <int N, class T> JAXOPS_INLINE Packed<T, N> load(const T* from) {
  return *reinterpret_cast<const Packed<T, N>*>(from);
}

template <class T> JAXOPS_INLINE float widen(unsigned bits) {
  if constexpr (kSame<T, float16>) {
    // The fields move to float32's places, and the product mends the exponent, of subnormals too.
    const unsigned moved = unsigned(int(bits << 16) >> 3) & 0x8fffffffu;
    return (bits & 0x7c00u) == 0x7c00u ? __uint_as_float(moved | 0x7f800000u)
                                       : __uint_as_float(moved) * 0x1p112f;
  } else {
    return __uint_as_float(kSame<T, bfloat16> ? bits << 16 : bits);
  }
}

// Rounds to the nearest T, ties to even, and returns its bits.
template <class T> JAXOPS_INLINE unsigned narrow(float value) {
  const unsigned bits = __float_as_uint(value), size = bits & ~kSignBit;
  if constexpr (kSame<T, bfloat16>) {
    return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  } else if constexpr (kSame<T, float16>) {
    const unsigned sign = bits >> 16 & 0x8000u;
    if (!(fabsf(value) < 65520)) return value != value ? 0x7e00u : sign | 0x7c00u;
    // Floats near 0.5 lie 2^-24 apart, as float16's subnormals do, so this sum rounds to one.
    if (fabsf(value) < 0x1p-14f) return sign | (__float_as_uint(fabsf(value) + 0.5f) & 0x7ffu);
    return sign | (size - ((127 - 15) << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
  } else {
    return bits;
  }
}

template <int N, class T> JAXOPS_INLINE void store(T* to, const float (&values)[N]) {
  Packed<T, N> packed{};
#pragma unroll
  for (int i = 0; i < N; ++i) packed.set(i, narrow<T>(values[i]));
  *reinterpret_cast<Packed<T, N>*>(to) = packed;
}

// The place of the highest bit that is set.
JAXOPS_INLINE int highest(unsigned bits) { return 31 - __clz(bits); }
