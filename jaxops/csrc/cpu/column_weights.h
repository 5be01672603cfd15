// The loops for a weight on every column, which read the weights as one more row for each edge.
#pragma once

#include "scatter.h"

namespace jaxops {
namespace {

// As `scatter`, for a sum. Reading the weights is most of its time, so sorted ids need no loop of
// their own.
template <class T>
void scatter_weighted(const Work& work, Partials partials, int64_t begin, int64_t end, int64_t low,
                      int64_t high) {
  const Work w = work;
  Batch batch;
  for (; begin < end; begin += Batch::kSize) {
    pick(w, begin, lesser(begin + Batch::kSize, end), low, high, batch);
    for (int64_t i = 0; i < batch.count; ++i) {
      const int64_t e = batch.edges[i], later = batch.edges[i + kAhead], id = w.out.index[e];
      const T* row = static_cast<T*>(w.in.data) + batch.rows[i] * w.width;
      const Acc<T>* weights = static_cast<const Acc<T>*>(w.weights) + e * w.width;
      Acc<T>* sums = static_cast<Acc<T>*>(partials.values) + id * w.width;
      const int64_t next_row = batch.rows[i + kAhead] * w.width;
      const int64_t next_sums = w.out.index[later] * w.width;
      for_tiles<T, 2>(0, w.width, [&](auto tile, int64_t at) JAXOPS_INLINE {
        constexpr int kValid = tile.valid;
        prefetch<1>(w.in.data, (next_row + at) * int64_t{sizeof(T)});
        prefetch<1>(w.weights, (later * w.width + at) * int64_t{sizeof(Acc<T>)});
        prefetch<1>(partials.values, (next_sums + at) * int64_t{sizeof(Acc<T>)});
        unrolled<tile.count>([&](int k) JAXOPS_INLINE {
          const int64_t j = at + k * kValid;
          const Vec<T> term = load<kValid>(row + j) * load<kValid>(weights + j);
          store<kValid>(sums + j, load<kValid>(sums + j) + term);
        });
      });
      if (w.counted) ++partials.counts[id];
    }
  }
}

// As `dot` with one column a head: out[e] = in[e] * other[e], the gradient of those weights.
template <class T>
void multiply_rows(const Work& work, int64_t begin, int64_t end) {
  const Work w = work;
  for (int64_t e = begin; e < end; ++e) {
    Acc<T>* out = static_cast<Acc<T>*>(w.out.data) + e * w.width;
    if (!has_row(w.in, e) || !has_row(w.other, e)) {
      __builtin_memset(out, 0, w.width * sizeof *out);
      continue;
    }
    const T *a = cell<T>(w, w.in, e, 0), *b = cell<T>(w, w.other, e, 0);
    const int64_t later = lesser(e + kAhead, w.edges - 1);
    const int64_t next_a = w.in.index[later] * w.width, next_b = w.other.index[later] * w.width;
    for_tiles<T, 2>(0, w.width, [&](auto tile, int64_t at) JAXOPS_INLINE {
      constexpr int kValid = tile.valid;
      prefetch<1>(w.in.data, (next_a + at) * int64_t{sizeof(T)});
      prefetch<1>(w.other.data, (next_b + at) * int64_t{sizeof(T)});
      unrolled<tile.count>([&](int k) JAXOPS_INLINE {
        const int64_t j = at + k * kValid;
        store<kValid>(out + j, load<kValid>(a + j) * load<kValid>(b + j));
      });
    });
  }
}

}  // namespace
}  // namespace jaxops
