// The passes over the rows that softmax and its derivative need beside their reductions.
#pragma once

#include <limits>

#include "edges.h"

namespace jaxops {
namespace {

// exp(x) for x <= 0 or NaN, as 2^n * exp(r) with |r| <= ln(2) / 2. Subnormal results become 0.
template <class T>
JAXOPS_INLINE inline Vec<T> exp_of_nonpositive(Vec<T> x) {
  using Limits = std::numeric_limits<T>;
  constexpr int kFraction = Limits::digits - 1, kDegree = sizeof(T) == 4 ? 7 : 13;
  // ln(2) in two parts, the first short enough for n times it to be exact.
  constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723e-6;
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
  constexpr T kRounder = T(int64_t{3} << (kFraction - 1)) + (Limits::max_exponent - 1);
  const Vec<T> rounded = x * T(1.44269504088896341) + kRounder, n = rounded - kRounder;
  const Vec<T> r = x - n * kLn2High - n * kLn2Low;
  // The Taylor series as its even and its odd terms, which do not wait for each other.
  const Vec<T> square = r * r;
  double coefficient = 1;  // of r^k, for k from kDegree down
  unrolled<kDegree>([&](int i) JAXOPS_INLINE { coefficient /= i + 1; });
  Vec<T> halves[2];
  unrolled<kDegree + 1>([&](int i) JAXOPS_INLINE {
    const Vec<T> term = splat<Vec<T>>(i < kDegree - 1 ? coefficient : 1);
    halves[i % 2] = i < 2 ? term : halves[i % 2] * square + term;
    coefficient *= kDegree - i;
  });
  const Vec<T> series = halves[0] * r + halves[1];
  const Vec<T> power = (Vec<T>)((Mask<T>)rounded << kFraction);
  return keep(~(n < T{Limits::min_exponent}), series * power);
}

// The nearest finite number. NaN stays.
template <class T>
JAXOPS_INLINE inline Vec<T> finite_part(Vec<T> v) {
  const Vec<T> largest = splat<Vec<T>>(std::numeric_limits<T>::max());
  return higher(-largest, lower(largest, v));
}

// exp(x - peak) for a finite peak, where +inf counts as the largest finite number.
template <class T>
JAXOPS_INLINE inline Vec<T> power_of(Vec<T> x, Vec<T> peak) {
  return exp_of_nonpositive<T>(lower(peak, x) - peak);
}

// share * x, and 0 where the share is, whatever x holds.
template <class V>
JAXOPS_INLINE inline V weighted(V share, V x) {
  return keep(share != 0, share * x);
}

// out[at] = f(from[at], tile, at), for each vector of rows [begin, end) laid end to end.
template <class T, class F>
JAXOPS_INLINE inline void update_cells(const Work& w, int64_t begin, int64_t end, const void* from,
                                       F f) {
  T* out = static_cast<T*>(w.out.data);
  for_tiles<T, 1>(begin * w.width, end * w.width, [&](auto tile, int64_t at) JAXOPS_INLINE {
    store<tile.valid>(out + at, f(load<tile.valid>(static_cast<const T*>(from) + at), tile, at));
  });
}

// out = exp(other - the peak `in` of its segment).
template <class T>
void exponentiate(const Work& w, int64_t begin, int64_t end) {
  const T* peaks = static_cast<T*>(w.out.data);
  for (const int64_t block = edges_per_block<T>(w); begin < end; begin += block) {
    const int64_t stop = lesser(begin + block, end);
    broadcast<T>(w, begin, stop);
    update_cells<T>(w, begin, stop, w.other.data,
                    [&](Vec<T> x, auto tile, int64_t at) JAXOPS_INLINE {
                      return power_of<T>(x, finite_part<T>(load<tile.valid>(peaks + at)));
                    });
  }
}

// out = shares * other.
template <class T>
void weigh(const Work& w, int64_t begin, int64_t end) {
  const T* other = static_cast<T*>(w.other.data);
  update_cells<T>(w, begin, end, w.shares, [&](Vec<T> share, auto tile, int64_t at) JAXOPS_INLINE {
    return weighted(share, load<tile.valid>(other + at));
  });
}

// With the total `in` of each segment: out /= total, or with kCentre, out -= shares * total.
template <class T, bool kCentre>
void apply_totals(const Work& w, int64_t begin, int64_t end) {
  T* out = static_cast<T*>(w.out.data);
  const T *totals = static_cast<T*>(w.in.data), *shares = static_cast<const T*>(w.shares);
  for_real_rows<T, 2>(
      w, begin, end, [=](auto tile, int64_t, int64_t from, int64_t to) JAXOPS_INLINE {
        constexpr int kValid = tile.valid;
        const Vec<T> v = load<kValid>(out + to), total = load<kValid>(totals + from);
        if constexpr (kCentre) store<kValid>(out + to, v - load<kValid>(shares + to) * total);
        else store<kValid>(out + to, v / (total < 1 ? splat<Vec<T>>(1) : total));
      });
}

}  // namespace
}  // namespace jaxops
