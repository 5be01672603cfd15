// Reduces sorted edges run by run, with a tile of a run's result in registers.
#pragma once

#include "short_runs.h"

namespace jaxops {
namespace {

// Calls body(edge, its tile of `in`) for those of edges [begin, end) whose index is in range.
template <class T, class Tile, class Body>
JAXOPS_INLINE inline void for_gathered(const Work& w, int64_t begin, int64_t end, int64_t column,
                                       Body body) {
  const T* in = static_cast<T*>(w.in.data) + column;
  const int32_t *index = w.in.index, *later = index + lesser(kAhead, w.edges - end);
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
  // The edge from which to look for a window of short runs again.
  int64_t look = w.width > 0 && w.width <= kNarrow && w.heads == 1 ? 0 : w.edges;

  Cursor<Acc<T>> c(work, *chunk);
  while (c.next(block)) {
    const int64_t begin = c.begin, end = c.end;
    if (begin >= look && c.edges == 0 && c.segment != chunk->first) {
      if constexpr (kHasWindows) {
        if (Window window; window.find(work, *chunk, begin)) {
          reduce_window<T, kOp>(work, window);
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
