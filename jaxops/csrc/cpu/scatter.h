// Reduces edges whose ids are in no order, by combining each into its segment's row in memory.
#pragma once

#include "lane_sets.h"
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

constexpr auto kUnchanged = [](auto v, int) JAXOPS_INLINE { return v; };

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
  const bool prefetches = bytes > 64 || w.out.rows * bytes > 1 << 20;
  constexpr int64_t kEdgesAhead = kWidth > 0 ? 2 * kAhead : kAhead;  // narrow rows go by faster
  const int64_t prefetch_until = prefetches ? w.edges - kEdgesAhead : 0;
  const T* in = static_cast<T*>(w.in.data);
  auto add_row = [&](int64_t e, int64_t id, bool looks_ahead) JAXOPS_INLINE {
    if (__builtin_expect(static_cast<uint64_t>(id) >= segments, false)) return;
    auto add = [&](auto tile, int64_t column) JAXOPS_INLINE {
      const T* from = in + e * width + column;
      if (looks_ahead && e < prefetch_until) {
        prefetch_tile<T, kOp, decltype(tile)>(partials, ids[e + kEdgesAhead] * width + column);
        if (kWidth == 0) prefetch<tile.columns * sizeof(T)>(from, kRowsAhead);
      }
      add_tile<T, kOp, decltype(tile)>(partials, id * width + column, from, e, flip, kUnchanged);
    };
    if constexpr (kWidth > 0) add(Tile<kWidth, 1>{}, 0);
    else for_tiles<T, S::kTile>(0, width, add);
  };
  if constexpr (kWidth > 0 && kIsTuned<T>) {
    constexpr int kRows = 4;
    // For a single column even the question whether to prefetch the table would cost a fifth.
    for (; (kWidth > 1 || !prefetches) && begin + kRows <= end; begin += kRows) {
      prefetch<1>(ids + begin, kNearAhead);
      prefetch<kRows * kWidth * sizeof(T)>(in + begin * kWidth, kNearAhead);
      int64_t own[kRows];  // read before any store, which for all the compiler knows may hit them
      unrolled<kRows>([&](int i) JAXOPS_INLINE { own[i] = ids[begin + i]; });
      unrolled<kRows>([&](int i) JAXOPS_INLINE { add_row(begin + i, own[i], kWidth > 1); });
    }
  }
  for (; begin < end; ++begin) add_row(begin, ids[begin], true);
}

// For a max of a single column. Once a segment has had a few edges, most are below its max so far.
// So this compares a vector of them at a time, and scatters only the rest. Where those turn out to
// be many, it scatters the next blocks whole. Returns where it stopped.
template <class T, Op kOp>
JAXOPS_APART int64_t scatter_contenders(const Work& work, Partials partials, int64_t begin,
                                        int64_t end) {
  using S = State<T, kOp>;
  constexpr int64_t kBlock = 512, kRows = kLanes<T>;
  const Work w = work;
  const auto flip = S::flip_of(w);
  const int32_t* ids = w.out.index;
  const T* in = static_cast<T*>(w.in.data);
  const auto* best = static_cast<Acc<T>*>(partials.values);
  uint16_t contenders[kBlock + 8];
  while (begin + kBlock <= end) {
    int64_t count = 0;
    for (int64_t i = 0, e = begin; i < kBlock; i += kRows, e += kRows) {
      prefetch<1>(ids + e, kNearAhead), prefetch<1>(in + e, kNearAhead);
      Mask<T> loses{};
      if (has_rows<T>(w.out, e))
        loses = S::flipped(load<kRows>(in + e), flip) < S::flipped(gathered(best, ids + e), flip);
      count += list_lanes(contenders + count, movemask(~loses), i);
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t e = begin + contenders[i];
      if (has_row(w.out, e))
        add_tile<T, kOp, Tile<1, 1>>(partials, ids[e], in + e, e, flip, kUnchanged);
    }
    begin += kBlock;
    if (count > kBlock / (S::kTallies ? 2 : 4)) {
      const int64_t stop = lesser(begin + 32 * kBlock, end);
      scatter_rows<T, kOp>(work, partials, begin, stop);
      begin = stop;
    }
  }
  return begin;
}

template <class T, Op kOp>
void scatter(const Work& w, Partials partials, int64_t begin, int64_t end, int64_t low,
             int64_t high) {
  const int32_t* ids = w.out.index;
  if (!w.in.index && !w.winner.data && high - low == w.out.rows) {
    int64_t done = begin;
    if constexpr (State<T, kOp>::kIsMax && kIsTuned<T>) {
      if (w.width == 1) done = scatter_contenders<T, kOp>(w, partials, begin, end);
    }
    scatter_rows<T, kOp>(w, partials, done, end);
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
