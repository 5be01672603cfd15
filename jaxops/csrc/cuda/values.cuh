// The types that operands have, and how they are read. A kernel's source is this file, then the
// constants of its variant, then terms.cuh and its own file. Nothing is included.

#define JAXOPS_INLINE __device__ __forceinline__

using int64 = long long;
using int32 = int;
using uint32 = unsigned;
using float32 = float;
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
  product,  // of its factors
  key,      // an integer that is ordered as the product is, with NaN on top
  one,      // to be counted
  number,   // its own, inverted so that the first is the largest
  carried,  // a partial result that an earlier launch left in x
};
enum class Combine { sum, max };

// N neighbouring values as they lie in memory. Copying it is one load for every 16 bytes.
template <class T, int N, int kBytes = sizeof(T) * N>
struct alignas(kBytes < 16 ? kBytes : 16) Packed {
  unsigned words[kBytes / 4];
  JAXOPS_INLINE unsigned bits(int i) const {
    return sizeof(T) == 4 ? words[i] : i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xffffu;
  }
};
template <class T> struct Packed<T, 1, 2> {
  unsigned short half;
  JAXOPS_INLINE unsigned bits(int) const { return half; }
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

// The place of the highest bit that is set.
JAXOPS_INLINE int highest(unsigned bits) { return 31 - __clz(bits); }
