// Reduces narrow sorted rows a window of short runs at a time, since finding, checking and
// finishing each run on its own would cost more than adding its rows.
#pragma once

#include "cursor.h"
#include "lane_sets.h"

namespace jaxops {
namespace {

// A window is up to this many edges, whose segments have up to this many results.
constexpr int64_t kWindowEdges = 1024, kWindowCells = 4096;
// Rows are narrow up to kNarrow columns. Gathered sums of up to kWide use windows too, in runs.h.
constexpr int64_t kNarrow = 16, kWide = 256;
// A window is used where runs average under kShortRun edges. Under kTinyRun, the mispredicted
// branch at each run's end dominates, so the window goes edge by edge with no branch. Rows that are
// gathered or take several vectors gain only from that second way, and use it under kTinyOtherwise.
constexpr int64_t kShortRun = 64, kTinyRun = 4, kTinyOtherwise = 8;

// Reduces edges [begin, end) of a single column, with consecutive edges in a vector's lanes. It
// reads up to a vector beyond `end`.
template <class T, Op kOp>
JAXOPS_INLINE inline State<T, kOp> reduce_column(const T* in, int64_t begin, int64_t end,
                                                 Mask<T> flip) {
  using S = State<T, kOp>;
  const Mask<T> lane = build<Mask<T>>([](int i) JAXOPS_INLINE { return i; });
  auto from = [&](int64_t e) JAXOPS_INLINE {
    return S::of_edge(load<kLanes<T>>(in + e), lane + splat<Mask<T>>(e), flip);
  };
  const int64_t whole = (end - begin) & -kLanes<T>;
  const Mask<T> inside = lane < splat<Mask<T>>(end - begin - whole);
  S state = from(begin + whole);
  state = {inside ? state.value : S::identity().value, inside ? state.tally : S::identity().tally};
  for (int64_t e = begin; e < begin + whole; e += kLanes<T>) state.add(from(e));
  state.fold();
  return state;
}

// Lists each `end` in [1, count] at which ids[end] starts a run, and returns how many there are.
// `count` is a multiple of the lanes, and `ends` has room for 8 more. Sets `falls` where ids do.
JAXOPS_INLINE inline int64_t list_run_ends(const int32_t* ids, int64_t count, uint16_t* ends,
                                           Vec<int32_t>& falls) {
  constexpr int kIds = kLanes<int32_t>;
  int64_t found = 0;
  for (int64_t e = 0; e < count; e += kIds) {
    const Vec<int32_t> here = load<kIds>(ids + e), after = load<kIds>(ids + e + 1);
    found += list_lanes(ends + found, movemask(after != here), e + 1);
    falls |= after < here;
  }
  return found;
}

// Whole runs, in order, with no padding, that stop before the chunk's last segment.
struct Window {
  // Looks for one from `from`, which starts a run.
  JAXOPS_APART bool find(const Work& w, const Chunk& chunk, int64_t from) {
    using Ids = Vec<int32_t>;
    constexpr int kIds = kLanes<int32_t>;
    // Wide rows need no buffer for their results, and their loop checks the sources itself.
    const bool is_wide = w.width > kNarrow;
    const int32_t *ids = w.out.index + from, *sources = is_wide ? nullptr : w.in.index;
    const int64_t limit =
        is_wide ? chunk.last : lesser(chunk.last, ids[0] + kWindowCells / w.width);
    const bool by_edge = !is_wide && (sources || (w.width > 4 && w.width != 8));
    const int64_t longest = by_edge ? kTinyOtherwise : kShortRun;
    int64_t count = lesser(kWindowEdges, lesser(chunk.end - 1, w.edges - kIds) - from) & -kIds;
    while (count > 0 && ids[count] > limit) count = count / 2 & -kIds;
    if (count <= 0 || (int64_t{ids[count]} - ids[0]) * longest < count) return false;

    Ids faults{};
    const int64_t found = list_run_ends(ids, count, ends, faults);
    for (int64_t e = from + 1; sources && e <= from + count; e += kIds) {
      const Ids rows = load<kIds>(sources + e);
      faults |= (rows < 0) | (rows >= static_cast<int32_t>(w.in.rows));
    }
    if (movemask(faults) != 0 || found * longest < count) return false;
    begin = from, end = from + ends[found - 1], runs = found;
    is_tiny = by_edge || found * kTinyRun > count;
    return true;
  }

  int64_t begin, end, runs;
  bool is_tiny;
  uint16_t ends[kWindowEdges + 8];  // of the runs, counted from `begin`
};

// Writes one tile of the results of a window's segments to `out`.
template <class T, Op kOp, int kValid>
JAXOPS_APART void window_tile(const Work& work, const Window& window, int64_t column, Acc<T>* out) {
  using S = State<T, kOp>;
  using M = Mask<T>;
  const Work w = work;
  const M flip = S::flip_of(w);
  const int32_t* ids = w.out.index;
  const int64_t begin = window.begin, end = window.end, first = ids[begin];
  const T* in = static_cast<T*>(w.in.data) + column;
  auto own_row = [&](int64_t e) JAXOPS_INLINE {
    // A row follows the window's last, so three columns can be read as four.
    return S::of_edge(load<kValid == 3 ? 4 : kValid>(in + e * w.width), splat<M>(e), flip);
  };
  auto gathered_row = [&](int64_t e) JAXOPS_INLINE {
    const Vec<T> row = load<kValid>(in + w.in.index[e] * w.width);
    return S::of_edge(row * weight<T>(w, w.weights, e, 0), splat<M>(e), flip);
  };
  auto put = [&](int64_t id, S state, M edges) JAXOPS_INLINE {
    Vec<T> result = S::flipped(state.value, flip);
    if constexpr (kOp == Op::kSum && kHasGradient<T>) {
      if (w.mean) result /= __builtin_convertvector(edges, Vec<T>);
      if (w.counts) w.counts[id] = edges[0];
    }
    store<kValid>(out + (id - first) * w.width + column, result);
    if constexpr (S::kTallies)
      store_tally<T, kValid>(w.tallies + id * w.width + column, state.tally);
  };

  // With no branch: each segment's result so far is written at every edge, and the last one stays.
  auto edge_by_edge = [&](auto row) JAXOPS_INLINE {
    if (!S::kTallies && !w.counted) {  // then `out` starts as the identity
      for (int64_t e = begin; e < end; ++e)
        row(e).template add_to<kValid>({out}, (ids[e] - first) * w.width + column, flip);
      return;
    }
    const S empty = S::identity();
    S state = empty;
    M edges{}, before = splat<M>(-1);
    for (int64_t e = begin; e < end; ++e) {
      const M now = splat<M>(ids[e]), goes_on = now == before;
      state = {goes_on ? state.value : empty.value, goes_on ? state.tally : empty.tally};
      state.add(row(e));
      edges = (edges & goes_on) + 1, before = now;
      put(ids[e], state, edges);
    }
  };
  if (w.in.index) return edge_by_edge(gathered_row);
  if (window.is_tiny) return edge_by_edge(own_row);

  for (int64_t run = 0, start = begin, stop; run < window.runs; ++run, start = stop) {
    stop = begin + window.ends[run];
    S state = S::identity();
    // Reading a window's ids and then its rows in bursts would leave memory idle half the time.
    prefetch<kValid == 1 ? 192 : 128>(ids + start, kWindowEdges * sizeof *ids);
    if constexpr (kValid <= 4) prefetch<kValid == 1 ? 192 : 256>(in + start * w.width, 4096);
    if (kValid == 1 && w.width == 1) {
      state = reduce_column<T, kOp>(in, start, stop, flip);
    } else {
      for (int64_t e = start; e < stop; ++e) {
        if constexpr (kValid > 4) prefetch<1>(in + e * w.width, 4096);
        state.add(own_row(e));
      }
    }
    put(ids[start], state, splat<M>(stop - start));
  }
}

// Finishes the segments from the window's first up to the one that follows it.
template <class T, Op kOp>
JAXOPS_APART void reduce_window(const Work& w, const Window& window) {
  using A = Acc<T>;
  const int64_t first = w.out.index[window.begin], count = w.out.index[window.end] - first,
                cells = count * w.width;
  A results[kWindowCells + kLanes<T>];
  const Vec<A> fill = fill_of<A>(w);
  for (int64_t i = 0; i < cells; i += kLanes<T>) store<kLanes<T>>(results + i, fill);
  if (w.tallies || w.counts) finish_empty<A>(w, first, count);
  for_tiles<T, 1, true>(0, w.width, [&](auto tile, int64_t column) JAXOPS_INLINE {
    window_tile<T, kOp, tile.valid>(w, window, column, results);
  });
  write_results<A>(w, first * w.width, cells, [&](auto tile, int64_t i) JAXOPS_INLINE {
    return load<tile.valid>(results + i);
  });
}

}  // namespace
}  // namespace jaxops
