// Softmax and its derivative for sorted ids, a run at a time: memory is then read and written once.
#pragma once

#include "short_runs.h"
#include "softmax.h"

namespace jaxops {
namespace {

// The vectors that cover one tile of a run's rows, with kValid lanes in use. Where a vector holds
// several rows, of kWidth columns each, the last may overlap the one before it or overhang the run.
template <class T, int kValid, int kWidth = kLanes<T>>
struct RunVectors {
  static constexpr int valid = kValid;

  // Calls body(offset) for all but the last.
  template <class Body>
  JAXOPS_INLINE void for_others(Body body) const {
    for (int64_t at = first; at < last; at += stride) body(at);
  }

  // Gives each lane the sum of its column of term(offset). Pieces keep the rounding error small.
  template <class Term>
  JAXOPS_INLINE Vec<T> sum(Vec<T> last_term, Term term) const {
    Vec<T> total = kWidth < kLanes<T> ? keep(counts, last_term) : last_term;
    for (int64_t at = first; at < last;) {
      Vec<T> piece{};
      for (const int64_t stop = lesser(at + 256 * stride, last); at < stop; at += stride)
        piece += term(at);
      total += piece;
    }
    return over_rows(total, [](Vec<T> a, Vec<T> b) JAXOPS_INLINE { return a + b; });
  }

  // Combines the rows within a vector, and gives each of them the result.
  template <int kBy = kWidth, class Pair>
  JAXOPS_INLINE static Vec<T> over_rows(Vec<T> v, Pair pair) {
    if constexpr (kBy < kLanes<T>) {
      const Vec<T> swapped = build<Vec<T>>([&](int i) JAXOPS_INLINE { return v[i ^ kBy]; });
      return over_rows<2 * kBy>(pair(v, swapped), pair);
    } else {
      return v;
    }
  }

  int64_t first, last, stride;
  Mask<T> counts;  // the lanes of the last that belong to the run and to no other vector
};

// A NaN may be lost in the peak, but it reaches every row through the total.
template <class T, class Run>
JAXOPS_INLINE inline void softmax_of(Run run, const T* x, T* out) {
  using V = Vec<T>;
  constexpr int kValid = Run::valid;
  const V largest = splat<V>(std::numeric_limits<T>::max());
  V peak = run.counts ? load<kValid>(x + run.last) : -largest;
  run.for_others([&](int64_t at) JAXOPS_INLINE { peak = higher(load<kValid>(x + at), peak); });
  peak = finite_part<T>(run.over_rows(peak, higher));
  auto power = [&](int64_t at) JAXOPS_INLINE {
    prefetch<1>(x + at, kRowsAhead), prefetch<1>(out + at, kRowsAhead);
    return power_of<T>(load<kValid>(x + at), peak);
  };
  const V last = power(run.last);
  const V total = run.sum(last, [&](int64_t at) JAXOPS_INLINE {
    const V v = power(at);
    store<kValid>(out + at, v);
    return v;
  });
  const V scale = 1 / higher(splat<V>(1), total);
  run.for_others([&](int64_t at)
                     JAXOPS_INLINE { store<kValid>(out + at, load<kValid>(out + at) * scale); });
  store<kValid>(out + run.last, last * scale);
}

template <class T, class Run>
JAXOPS_INLINE inline void jacobian_of(Run run, const T* x, const T* shares, T* out) {
  constexpr int kValid = Run::valid;
  auto term = [&](int64_t at) JAXOPS_INLINE {
    return weighted(load<kValid>(shares + at), load<kValid>(x + at));
  };
  const Vec<T> total = run.sum(term(run.last), term);
  auto put = [&](int64_t at) JAXOPS_INLINE {
    prefetch<1>(x + at, kRowsAhead), prefetch<1>(shares + at, kRowsAhead);
    prefetch<1>(out + at, kRowsAhead);
    store<kValid>(out + at, term(at) - load<kValid>(shares + at) * total);
  };
  run.for_others(put);
  put(run.last);
}

// Reduces the runs of a single column with no branch, and hands every edge its run's result:
// calls put(edge, results) for each vector of edges [begin, end), after all calls of term(edge).
// The edges are whole runs in order. It reads ids up to two vectors beyond either end.
template <class T, bool kSum, class Term, class Put>
JAXOPS_INLINE inline void over_short_runs(const int32_t* ids, int64_t begin, int64_t end, Term term,
                                          Put put) {
  using V = Vec<T>;
  constexpr int kRows = kLanes<T>, kSteps = __builtin_ctz(kRows);
  auto ids_at = [&](int64_t e) JAXOPS_INLINE { return load_tally<T, kRows>(ids + e); };
  auto add_where = [](Mask<T> open, V v, V other) JAXOPS_INLINE {
    return kSum ? v + keep(open, other) : higher(open ? other : v, v);
  };
  V running[kWindowEdges / kRows], carried{};
  int64_t count = 0, e = begin;
  for (; e < end; e += kRows) {  // a running result, in steps that double the reach
    V v = term(e);
    unrolled<kSteps>([&](int step) JAXOPS_INLINE {
      const int by = 1 << step;
      const Mask<T> reaches =
          build<Mask<T>>([&](int i) JAXOPS_INLINE { return -(!kSum || i >= by); });
      const V earlier = build<V>([&](int i) JAXOPS_INLINE { return v[i < by ? 0 : i - by]; });
      v = add_where((ids_at(e) == ids_at(e - by)) & reaches, v, earlier);
    });
    running[count++] = add_where(ids_at(e) == ids[e - 1], v, carried);
    // Reading the next carry off `running` would make each vector wait for a shuffle as well.
    const Mask<T> spans = splat<Mask<T>>(ids[e + kRows - 1]) == ids[e - 1];
    carried = add_where(spans, splat<V>(v[kRows - 1]), carried);
  }
  while (count > 0) {  // then the last of each run is copied back over it
    V v = running[--count];
    e -= kRows;
    unrolled<kSteps>([&](int step) JAXOPS_INLINE {
      const int by = 1 << step;
      const V later = build<V>([&](int i) JAXOPS_INLINE { return v[lesser(i + by, kRows - 1)]; });
      v = ids_at(e) == ids_at(e + by) ? later : v;
    });
    v = ids_at(e) == ids[e + kRows] ? carried : v;
    carried = splat<V>(v[0]);
    put(e, v);
  }
}

// Finishes a window of short runs of a single column. It writes up to a vector beyond `end`.
template <class T, bool kJacobian>
JAXOPS_APART void finish_short_runs(const Work& w, int64_t begin, int64_t end) {
  using V = Vec<T>;
  constexpr int kRows = kLanes<T>;
  const T *x = static_cast<T*>(w.other.data), *shares = static_cast<const T*>(w.shares);
  T* out = static_cast<T*>(w.out.data);
  auto at = [](const T* column, int64_t e) JAXOPS_INLINE {
    prefetch<1>(column + e, kRowsAhead);
    return load<kRows>(column + e);
  };
  if constexpr (kJacobian) {
    auto term = [&](int64_t e) JAXOPS_INLINE { return weighted(at(shares, e), at(x, e)); };
    over_short_runs<T, true>(w.in.index, begin, end, term, [&](int64_t e, V total) JAXOPS_INLINE {
      prefetch<1>(out + e, kRowsAhead), prefetch<1>(w.in.index + e, kRowsAhead);
      store<kRows>(out + e, term(e) - load<kRows>(shares + e) * total);
    });
  } else {
    over_short_runs<T, false>(
        w.in.index, begin, end, [&](int64_t e) JAXOPS_INLINE { return at(x, e); },
        [&](int64_t e, V peak) JAXOPS_INLINE {
          prefetch<1>(w.in.index + e, kRowsAhead);
          store<kRows>(out + e, finite_part<T>(peak));
        });
    // In one loop with a scan, the wait for each exp would be too long for the processor to
    // overlap.
    for (int64_t e = begin; e < end; e += kRows)
      store<kRows>(out + e, power_of<T>(load<kRows>(x + e), at(out, e)));
    over_short_runs<T, true>(
        w.in.index, begin, end, [&](int64_t e) JAXOPS_INLINE { return load<kRows>(out + e); },
        [&](int64_t e, V total) JAXOPS_INLINE {
          store<kRows>(out + e, load<kRows>(out + e) / higher(splat<V>(1), total));
        });
  }
}

// The end of a window of short runs from `start`, in order and with no padding, or else `start`.
template <class T>
JAXOPS_INLINE inline int64_t short_runs_end(const Table& segments, int64_t start, int64_t end) {
  constexpr int kIds = kLanes<int32_t>;
  const int32_t* ids = segments.index;
  int64_t stop = start + kWindowEdges;
  if (start < kLanes<T> || stop + 2 * kLanes<T> > end) return start;
  if (!has_row(segments, start) || !has_row(segments, stop)) return start;
  if (ids[stop] - ids[start] < kWindowEdges / (4 * kLanes<T>)) return start;
  Vec<int32_t> falls{};
  for (int64_t e = start; e < stop; e += kIds)
    falls |= load<kIds>(ids + e + 1) < load<kIds>(ids + e);
  if (movemask(falls)) return start;
  for (int64_t step = kWindowEdges / 2; step > 0; step /= 2)  // back to where the last run starts
    stop -= stop - step > start && ids[stop - step] == ids[stop] ? step : 0;
  return stop;
}

// Calls body(start, stop) for the runs of [begin, end) in order, and zeroes the rows of padding.
// Listing the ends first lets the processor work on several short runs at once.
template <class T, bool kJacobian, int kWidth, class Body>
JAXOPS_INLINE inline bool for_runs(const Work& w, int64_t begin, int64_t end, Extent* extent,
                                   Body body) {
  constexpr int64_t kLongestRun = 1 << 20;  // beyond which even a sum in pieces would drift
  const int32_t* ids = w.in.index;
  uint16_t ends[kWindowEdges + 8];
  Extent seen;
  auto comes_next = [&](int64_t start, int64_t stop) JAXOPS_INLINE {
    const bool rises = ids[start] > seen.last;
    seen = {lesser(seen.first, ids[start]), ids[stop - 1]};
    return rises && stop - start <= kLongestRun;
  };
  for (int64_t from = begin, start = begin, stop; from < end; from += kWindowEdges) {
    if constexpr (kWidth == 1) {
      for (; (stop = short_runs_end<T>(w.in, start, end)) > start; from = start = stop) {
        if (!comes_next(start, stop)) return false;
        finish_short_runs<T, kJacobian>(w, start, stop);
      }
    }
    const int64_t count = lesser(kWindowEdges, end - from);
    const int64_t listed = lesser(count, end - 1 - from) & -kLanes<int32_t>;
    Vec<int32_t> falls{};
    int64_t found = list_run_ends(ids + from, listed, ends, falls);
    for (int64_t e = listed + 1; e <= count; ++e) {
      if (from + e == end || ids[from + e] != ids[from + e - 1]) ends[found++] = e;
    }
    for (int64_t i = 0; i < found; ++i, start = stop) {
      stop = from + ends[i];
      prefetch<1>(ids + start, kWindowEdges * sizeof *ids);
      if (!has_row(w.in, start))
        __builtin_memset(cell<T>(w, w.out, start, 0), 0, (stop - start) * w.width * sizeof(T));
      else if (comes_next(start, stop)) body(start, stop);
      else return false;
    }
  }
  *extent = seen;
  return true;
}

template <class T, bool kJacobian, class Run>
JAXOPS_INLINE inline void finish_run(const Work& w, Run run) {
  const T* x = static_cast<T*>(w.other.data);
  T* out = static_cast<T*>(w.out.data);
  if constexpr (kJacobian) jacobian_of<T>(run, x, static_cast<const T*>(w.shares), out);
  else softmax_of<T>(run, x, out);
}

template <class T, bool kJacobian>
JAXOPS_APART void run_by_tiles(const Work& work, int64_t start, int64_t stop) {
  const Work w = work;
  for_tiles<T, 1, true>(0, w.width, [&](auto tile, int64_t column) JAXOPS_INLINE {
    const int64_t first = start * w.width + column, last = (stop - 1) * w.width + column;
    finish_run<T, kJacobian>(w, RunVectors<T, tile.valid>{first, last, w.width, ~Mask<T>{}});
  });
}

// Widths that divide a vector have a loop of their own, and kWidth 0 takes the rest.
template <class T, bool kJacobian, int kWidth = kLanes<T>>
JAXOPS_APART bool runs_of_width(const Work& work, int64_t begin, int64_t end, Extent* extent) {
  constexpr int kCells = kLanes<T>;
  if constexpr (kWidth > 0) {
    if (work.width != kWidth)
      return runs_of_width<T, kJacobian, kWidth / 2>(work, begin, end, extent);
  }
  const Work w = work;
  return for_runs<T, kJacobian, kWidth>(
      w, begin, end, extent, [&](int64_t start, int64_t stop) JAXOPS_INLINE {
        // Later runs write over what a short one leaves beyond its end, but only this task's may.
        if constexpr (kWidth > 0) {
          if (const int64_t first = start * kWidth; first + kCells <= end * kWidth) {
            const int64_t cells = (stop - start) * kWidth, filled = lesser(cells, kCells);
            const Mask<T> lane = build<Mask<T>>([](int i) JAXOPS_INLINE { return i; });
            const int64_t own = ((cells - 1) & (kCells - 1)) + 1;  // the last vector's share
            const Mask<T> counts = kWidth == kCells ? ~Mask<T>{}
                                                    : (lane < splat<Mask<T>>(filled)) &
                                                          (lane > splat<Mask<T>>(filled - own - 1));
            return finish_run<T, kJacobian>(
                w, RunVectors<T, kCells, kWidth>{first, first + cells - filled, kCells, counts});
          }
        }
        run_by_tiles<T, kJacobian>(work, start, stop);
      });
}

template <class T>
bool softmax_runs(const Work& w, int64_t begin, int64_t end, Extent* extent) {
  return (w.shares ? runs_of_width<T, true> : runs_of_width<T, false>)(w, begin, end, extent);
}

template <class T>
constexpr SoftmaxLoops kSoftmax{softmax_runs<T>, exponentiate<T>, apply_totals<T, false>, weigh<T>,
                                apply_totals<T, true>};

}  // namespace
}  // namespace jaxops
