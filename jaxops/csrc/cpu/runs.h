// Reduces sorted edges run by run, with a tile of a run's result in registers.
#pragma once

#include "short_runs.h"

namespace jaxops {
namespace {

// Calls body(edge, its tile of `in`) for those of edges [begin, end) whose index is in range.
template <class T, class Tile, class Body>
JAXOPS_INLINE inline void for_gathered(const Work& w, int64_t begin, int64_t end, int64_t column,
                                       Body body, int64_t ahead = kAhead) {
  const T* in = static_cast<T*>(w.in.data) + column;
  const int32_t *index = w.in.index, *later = index + lesser(ahead, w.edges - end);
  const int64_t width = w.width;
  const uint64_t rows = w.in.rows;
  prefetch<128>(index + begin, kIndexAhead);
  for (int64_t e = begin; e < end; ++e) {
    prefetch<Tile::columns * sizeof(T)>(in, later[e] * width * int64_t{sizeof(T)});
    if (static_cast<uint64_t>(int64_t{index[e]}) < rows) body(e, in + index[e] * width);
  }
}

// Calls body(tile, head, column) for tiles that cover a row and do not cross from head to head.
template <class T, int kCount, class Body>
JAXOPS_INLINE inline void for_head_tiles(const Work& w, int64_t columns_per_head, Body body) {
  for (int64_t head = 0; head < w.heads; ++head) {
    for_tiles<T, kCount>(head * columns_per_head, (head + 1) * columns_per_head,
                         [&](auto tile, int64_t column)
                             JAXOPS_INLINE { body(tile, head, column); });
  }
}

// Sums the gathered rows of a window's runs straight into the results. No row is prefetched between
// two runs, and `Cursor` would spend so long there that memory stood idle for a fifth of the time.
template <class T, int kTile>
JAXOPS_APART void sum_wide_window(const Work& work, const Window& window) {
  const Work w = work;
  const int32_t* ids = w.out.index;
  // Looking further ahead gains a tenth on a table beyond the cache, and loses as much on others.
  const int64_t ahead =
      w.width <= 64 && w.in.rows * w.width * sizeof(T) > 16 << 20 ? 2 * kAhead : kAhead;
  for (int64_t run = 0, start = window.begin, stop; run < window.runs; ++run, start = stop) {
    stop = window.begin + window.ends[run];
    T* out = cell<T>(w, w.out, start, 0);
    const int64_t until_next = (ids[stop] - ids[start]) * w.width;
    prefetch<128>(ids + start, kWindowEdges * sizeof *ids);
    for_tiles<T, kTile>(0, w.width, [&](auto tile, int64_t column) JAXOPS_INLINE {
      constexpr int kValid = tile.valid, kCount = tile.count;
      Vec<T> sums[kCount] = {};
      auto add = [&](auto scale) JAXOPS_INLINE {
        for_gathered<T, decltype(tile)>(
            w, start, stop, column,
            [&](int64_t e, const T* in) JAXOPS_INLINE {
              const Vec<T> factor = scale(e);
              unrolled<kCount>(
                  [&](int i) JAXOPS_INLINE { sums[i] += load<kValid>(in + i * kValid) * factor; });
            },
            ahead);
      };
      if (w.weights) add([&](int64_t e) JAXOPS_INLINE { return weight<T>(w, w.weights, e, 0); });
      else add([](int64_t) JAXOPS_INLINE { return splat<Vec<T>>(1); });
      unrolled<kCount>([&](int i)
                           JAXOPS_INLINE { store<kValid>(out + column + i * kValid, sums[i]); });
      for (int64_t empty = w.width; empty < until_next; empty += w.width)
        unrolled<kCount>([&](int i) JAXOPS_INLINE {
          store<kValid>(out + empty + column + i * kValid, Vec<T>{});
        });
    });
  }
}

template <class T, Op kOp>
bool runs(const Work& work, const Chunk* chunk) {
  using S = State<T, kOp>;
  // A float32 sum adds straight from memory, so all 16 registers can hold a row of 128.
  constexpr int kTile =
      kOp == Op::kSum && std::is_same_v<T, float> && S::kTile == 8 ? 16 : S::kTile;
  // Beside the work of a max, or of widening, a multiplication by 1 costs nothing.
  constexpr bool kSkipsUnitWeights = kOp == Op::kSum && std::is_same_v<T, float>;
  constexpr bool kHasWindows = sizeof(Acc<T>) == 4;
  const Work w = work;
  const auto flip = S::flip_of(w);
  const int64_t block = edges_per_block<T>(w), columns_per_head = w.width / w.heads;
  constexpr bool kHasWideWindows = kOp == Op::kSum && std::is_same_v<T, float>;
  const bool is_wide = kHasWideWindows && w.in.index && w.width > kNarrow && w.width <= kWide &&
                       !w.counted && w.out_type == w.type;
  // The edge from which to look for a window of short runs again.
  int64_t look = (is_wide || (w.width > 0 && w.width <= kNarrow)) && w.heads == 1 ? 0 : w.edges;

  Cursor<Acc<T>> c(work, *chunk);
  while (c.next(block)) {
    const int64_t begin = c.begin, end = c.end;
    if (begin >= look && c.edges == 0 && c.segment != chunk->first) {
      if constexpr (kHasWindows) {
        if (Window window; window.find(work, *chunk, begin)) {
          if (!is_wide) reduce_window<T, kOp>(work, window);
          else if constexpr (kHasWideWindows) sum_wide_window<T, kTile>(work, window);
          c.end = window.end, c.open(w.out.index[window.end]);
          continue;
        }
      }
      look = begin + kWindowEdges;
    }
    auto put = [&](auto tile, S state, int64_t column) JAXOPS_INLINE {
      const int64_t at = c.row * w.width + column;
      if (c.edges == 0) state.template store_to<tile.valid>(c.partials, at, flip);
      else state.template add_to<tile.valid>(c.partials, at, flip);
    };
    int64_t taken = end - begin;
    auto reduce_tile = [&](auto tile, int64_t head, int64_t column) JAXOPS_INLINE {
      constexpr int kValid = tile.valid, kCount = tile.count;
      S states[kCount];
      unrolled<kCount>([&](int i) JAXOPS_INLINE { states[i] = S::identity(); });
      auto add = [&](int64_t e, const T* in, auto scale) JAXOPS_INLINE {
        unrolled<kCount>([&](int i) JAXOPS_INLINE {
          states[i].add(S::of_edge(scale(load<kValid>(in + i * kValid)), splat<Mask<T>>(e), flip));
        });
      };
      auto plain = [](Vec<T> v) JAXOPS_INLINE { return v; };
      if (!w.in.index) {
        const T* in = cell<T>(w, w.in, begin, column);
        for (int64_t e = begin; e < end; ++e, in += w.width) {
          // This gains a tenth on narrow rows. On an AMD EPYC it slows wider ones by up to a fifth.
          if constexpr (kCount == 1) prefetch<1>(in, 4096);
          add(e, in, plain);
        }
      } else if (kSkipsUnitWeights && !w.weights) {
        if constexpr (kSkipsUnitWeights) {
          for_gathered<T, decltype(tile)>(w, begin, end, column,
                                          [&](int64_t e, const T* in)
                                              JAXOPS_INLINE { add(e, in, plain); });
        }
      } else {
        for_gathered<T, decltype(tile)>(
            w, begin, end, column, [&](int64_t e, const T* in) JAXOPS_INLINE {
              const Vec<T> scale = weight<T>(w, w.weights, e, head);
              add(e, in, [&](Vec<T> v) JAXOPS_INLINE { return v * scale; });
            });
      }
      unrolled<kCount>([&](int i) JAXOPS_INLINE { put(tile, states[i], column + i * kValid); });
    };
    if (w.width == 1 && !w.in.index && end + kLanes<T> <= w.edges) {
      put(Tile<1, 1>{}, reduce_column<T, kOp>(static_cast<T*>(w.in.data), begin, end, flip), 0);
    } else {
      for_head_tiles<T, kTile>(w, columns_per_head, reduce_tile);
    }
    if (w.in.index && w.counted) {
      for (int64_t e = begin; e < end; ++e) taken -= !has_row(w.in, e);
    }
    c.edges += taken;
  }
  return c.sorted;
}

}  // namespace
}  // namespace jaxops
