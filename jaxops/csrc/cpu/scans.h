// Running sums, with and without decay.
#pragma once

#include "edges.h"

namespace jaxops {
namespace {

// Totals are kept wider than float32, which would drift over a long segment.
template <class T> using Total = std::conditional_t<std::is_integral_v<T>, T, double>;

template <class T>
JAXOPS_INLINE inline bool is_finite(T value) {
  return value - value == 0;
}

// One row's step of the kernel Cumsum or, with a decay, of Carry. Returns the row's result.
template <bool kDecays, class T>
JAXOPS_INLINE inline T advance(Total<T>& total, T x, T decay) {
  if (!kDecays) return total += x;
  const Total<T> before = total;
  // As `decayed` in carry.py.
  if (decay != 0 && (is_finite(decay) || before != 0)) total = x + decay * before;
  else total = x;
  return before;
}

// Takes a single column's run a vector at a time from `row` on, and returns where it stopped.
// Within a vector the rows are joined in steps that double the reach, so that only one addition,
// and one product with decay, has to wait for the vector before.
template <class T, bool kDecays, int kStep>
JAXOPS_APART int64_t advance_run(const Work& w, int64_t row, int64_t end, Total<T>* total) {
  using V = Vec<Total<T>>;
  constexpr int kRows = kLanes<Total<T>>, kLast = kStep > 0 ? kRows - 1 : 0;
  constexpr int kBlock = 2 * kLanes<int32_t>;
  using Rows = typename VectorOf<T, kRows>::type;
  const int32_t *ids = w.other.index, id = ids[row];
  const T *x = static_cast<T*>(w.in.data), *decays = static_cast<const T*>(w.weights);
  T* out = static_cast<T*>(w.out.data);
  auto earlier = [](V v, int by, V fill) JAXOPS_INLINE {
    return build<V>([&](int i) JAXOPS_INLINE {
      const unsigned from = i - by * kStep;
      return from < kRows ? v[from] : fill[i];
    });
  };
  auto widened = [](const T* from) JAXOPS_INLINE {
    const Rows rows = read<Rows, kRows>(from);
    return build<V>([&](int i) JAXOPS_INLINE { return rows[i]; });
  };
  V carried = splat<V>(*total);
  for (; (end - row) * kStep >= kBlock; row += kStep * kBlock) {
    const int32_t* block = ids + (kStep > 0 ? row : row + 1 - kBlock);
    if (movemask((load<kBlock / 2>(block) != id) | (load<kBlock / 2>(block + kBlock / 2) != id)))
      break;
    prefetch<1>(ids + row, kStep * kNearAhead), prefetch<1>(x + row, kStep * kNearAhead),
        prefetch<1>(out + row, kStep * kNearAhead);
    if (kDecays) prefetch<1>(decays + row, kStep * kNearAhead);
    V next = carried;
    unrolled<kBlock / kRows>([&](int i) JAXOPS_INLINE {
      const int64_t at = row + kStep * i * kRows - (kStep > 0 ? 0 : kRows - 1);
      V sums = widened(x + at), kept = kDecays ? widened(decays + at) : splat<V>(1);
      unrolled<__builtin_ctz(kRows)>([&](int step) JAXOPS_INLINE {
        sums += kept * earlier(sums, 1 << step, V{});
        if (kDecays) kept *= earlier(kept, 1 << step, splat<V>(1));
      });
      const V all = sums + kept * next;
      write<kRows>(out + at, __builtin_convertvector(kDecays ? earlier(all, 1, next) : all, Rows));
      next = splat<V>(sums[kLast]) + splat<V>(kept[kLast]) * next;
    });
    // Whatever is not finite reaches the total. `advance` then redoes the block by its rule for 0.
    if (kDecays && !is_finite(next[0])) break;
    carried = next;
  }
  *total = carried[0];
  return row;
}

template <class T, bool kDecays, int kStep>
void scan_rows(const Work& work) {
  // A product of four float32 decays neither overflows nor underflows in float64.
  constexpr bool kHasVectors = !kDecays || std::is_same_v<T, float>;
  constexpr int64_t kLongRun = 16;
  const Work w = work;
  const int64_t width = w.width, span = width / w.heads, end = kStep < 0 ? -1 : w.edges;
  const int32_t* ids = w.other.index;
  const T *x = static_cast<T*>(w.in.data), *decays = static_cast<const T*>(w.weights);
  T* out = static_cast<T*>(w.out.data);
  for (int64_t row = kStep < 0 ? w.edges - 1 : 0; row != end;) {
    if (!has_row(w.other, row)) {
      const int64_t start = row;
      while ((row += kStep) != end && ids[row] == ids[start]) continue;
      __builtin_memset(out + lesser(start, row - kStep) * width, 0,
                       (row - start) * kStep * width * sizeof(T));
      continue;
    }
    const int32_t id = ids[row];
    Total<T>* totals = static_cast<Total<T>*>(w.other.data) + id * width;
    if (width == 1) {  // a run's total stays in a register
      if constexpr (kHasVectors) {
        if ((end - row) * kStep > kLongRun && ids[row + kStep * kLongRun] == id)
          row = advance_run<T, kDecays, kStep>(work, row, end, totals);
      }
      Total<T> total = *totals;
      for (; row != end && ids[row] == id; row += kStep)
        out[row] = advance<kDecays>(total, x[row], kDecays ? decays[row] : T{});
      *totals = total;
    } else {
      for (int64_t head = 0, at = row * width; head < w.heads; ++head) {
        const T decay = kDecays ? decays[row * w.heads + head] : T{};
        for (int64_t j = 0; j < span; ++j, ++at)
          out[at] = advance<kDecays>(*totals++, x[at], decay);
      }
      row += kStep;
    }
  }
}

template <class T>
void scan(const Work& w, bool reverse) {
  if (w.weights) (reverse ? scan_rows<T, true, -1> : scan_rows<T, true, 1>)(w);
  else (reverse ? scan_rows<T, false, -1> : scan_rows<T, false, 1>)(w);
}

}  // namespace
}  // namespace jaxops
