// Reduces edges whose ids are in no order, by combining each into its segment's row in memory.
#pragma once

#include "states.h"

namespace jaxops {
namespace {

// The edges of a stretch that fall to one task, each with the row that it reads.
struct Batch {
  static constexpr int64_t kSize = 1024;
  int64_t count;
  int32_t edges[kSize + kAhead], rows[kSize + kAhead];
};

template <class T, Op kOp, class Tile>
JAXOPS_INLINE inline void prefetch_tile(Partials partials, int64_t at) {
  prefetch<Tile::columns * sizeof(Acc<T>)>(partials.values, at * int64_t{sizeof(Acc<T>)});
  if constexpr (State<T, kOp>::kTallies) prefetch<Tile::columns * 4>(partials.tallies, at * 4);
}

// Combines a tile of edge `e`'s row into the results from `to` on, each vector through `adjust`.
template <class T, Op kOp, class Tile, class Adjust>
JAXOPS_INLINE inline void add_tile(Partials partials, int64_t to, const T* from, int64_t e,
                                   Mask<T> flip, Adjust adjust) {
  constexpr int kValid = Tile::valid;
  unrolled<Tile::count>([&](int i) JAXOPS_INLINE {
    const Vec<T> v = adjust(load<kValid>(from + i * kValid), i * kValid);
    State<T, kOp>::of_edge(v, splat<Mask<T>>(e), flip)
        .template add_to<kValid>(partials, to + i * kValid, flip);
  });
}

// Scatters the same tile of every head.
template <class T, Op kOp, class Tile>
JAXOPS_APART void scatter_tile(const Work& work, Partials partials, const Batch& batch,
                               int64_t column) {
  using S = State<T, kOp>;
  constexpr int kValid = Tile::valid, kColumns = Tile::columns;
  const Work w = work;
  const auto flip = S::flip_of(w);
  const int32_t* ids = w.out.index;
  const int64_t width = w.width, stride = width / w.heads;
  const T* in = static_cast<T*>(w.in.data);

  auto add = [&](int64_t e, int64_t row, int64_t at, auto adjust) JAXOPS_INLINE {
    add_tile<T, kOp, Tile>(partials, ids[e] * width + at, in + row * width + at, e, flip, adjust);
  };
  auto for_batch = [&](auto step) JAXOPS_INLINE {
    for (int64_t i = 0, count = batch.count; i < count; ++i) {
      const int64_t later = batch.edges[i + kAhead], next = batch.rows[i + kAhead] * width;
      int64_t head = 0, at = column;
      do {
        prefetch_tile<T, kOp, Tile>(partials, ids[later] * width + at);
        prefetch<kColumns * sizeof(T)>(in, (next + at) * int64_t{sizeof(T)});
        step(batch.edges[i], batch.rows[i], later, head, at);
      } while (at += stride, ++head < w.heads);
    }
  };

  if (!w.winner.data) {
    for_batch([&](int64_t e, int64_t row, int64_t, int64_t head, int64_t at) JAXOPS_INLINE {
      const Vec<T> scale = weight<T>(w, w.weights, e, head);
      add(e, row, at, [&](Vec<T> v, int) JAXOPS_INLINE { return v * scale; });
    });
  } else if constexpr (kOp == Op::kSum && kHasGradient<T>) {
    for_batch([&](int64_t e, int64_t row, int64_t later, int64_t head, int64_t at) JAXOPS_INLINE {
      const int64_t key = row_of(w.winner_x, later) * width + at;
      if (w.winner_x.data)
        prefetch<kColumns * sizeof(T)>(w.winner_x.data, key * int64_t{sizeof(T)});
      const Vec<T> scale = weight<T>(w, w.weights, e, head);
      with_winner_mask<T, kValid>(w, e, head, at, [&](auto open) JAXOPS_INLINE {
        add(e, row, at, [&](Vec<T> v, int i) JAXOPS_INLINE { return keep(open(i), v * scale); });
      });
    });
  }
}

// Picks the edges of [begin, end) whose segment is in [low, high), with no branch to mispredict.
JAXOPS_APART void pick(const Work& w, int64_t begin, int64_t end, int64_t low, int64_t high,
                       Batch& batch) {
  const Table in = w.in;
  const int32_t* ids = w.out.index;
  int64_t count = 0;
  for (int64_t e = begin; e < end; ++e) {
    const bool mine = static_cast<uint64_t>(ids[e] - low) < static_cast<uint64_t>(high - low);
    const bool taken = mine & has_row(in, e);
    batch.rows[count] = row_of(in, e), batch.edges[count] = e;
    count += taken;
  }
  for (int64_t i = count; i < count + kAhead; ++i) batch.edges[i] = begin, batch.rows[i] = 0;
  batch.count = count;
}

// Scatters edges [begin, end), which read their own rows, a whole row at a time. Widths that fill
// one vector or less in one load have a loop of their own, and kWidth 0 takes the rest.
template <class T, Op kOp, int kWidth = kIsTuned<T> ? kLanes<T> : 1>
JAXOPS_APART void scatter_rows(const Work& work, Partials partials, int64_t begin, int64_t end) {
  if constexpr (kWidth > 0) {
    if (work.width != kWidth)
      return scatter_rows<T, kOp, (kWidth > 4 ? 4 : kWidth - 1)>(work, partials, begin, end);
  }
  using S = State<T, kOp>;
  const Work w = work;
  const auto flip = S::flip_of(w);
  const int32_t* ids = w.out.index;
  const int64_t width = kWidth ? kWidth : w.width, bytes = width * sizeof(Acc<T>);
  const uint64_t segments = w.out.rows;
  // For narrow rows, prefetching a table that is in the cache would double the work.
  const bool prefetches = bytes > 64 || (kWidth != 1 && w.out.rows * bytes > 1 << 20);
  const int64_t prefetch_until = prefetches ? w.edges - kAhead : 0;
  const T* in = static_cast<T*>(w.in.data) + begin * width;
  for (int64_t e = begin; e < end; ++e, in += width) {
    const int64_t id = ids[e];
    if (static_cast<uint64_t>(id) >= segments) continue;
    auto add = [&](auto tile, int64_t column) JAXOPS_INLINE {
      if (e < prefetch_until) {
        prefetch_tile<T, kOp, decltype(tile)>(partials, ids[e + kAhead] * width + column);
        if (column == 0) prefetch<1>(in, 2048);
      }
      add_tile<T, kOp, decltype(tile)>(partials, id * width + column, in + column, e, flip,
                                       [](Vec<T> v, int) JAXOPS_INLINE { return v; });
    };
    for_tiles<T, kWidth ? 1 : S::kTile, kWidth == 3>(0, width, add);
  }
}

template <class T, Op kOp>
void scatter(const Work& w, Partials partials, int64_t begin, int64_t end, int64_t low,
             int64_t high) {
  const int32_t* ids = w.out.index;
  if (!w.in.index && !w.winner.data && high - low == w.out.rows) {
    scatter_rows<T, kOp>(w, partials, begin, end);
    for (int64_t e = begin; w.counted && e < end; ++e)
      if (has_row(w.out, e)) ++partials.counts[ids[e]];
    return;
  }
  Batch batch;
  for (; begin < end; begin += Batch::kSize) {
    pick(w, begin, lesser(begin + Batch::kSize, end), low, high, batch);
    for_tiles<T, State<T, kOp>::kTile>(
        0, w.width / w.heads, [&](auto tile, int64_t column) JAXOPS_INLINE {
          scatter_tile<T, kOp, decltype(tile)>(w, partials, batch, column);
        });
    for (int64_t i = 0; w.counted && i < batch.count; ++i) ++partials.counts[ids[batch.edges[i]]];
  }
}

}  // namespace
}  // namespace jaxops
