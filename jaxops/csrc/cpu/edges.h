// How an edge reads its rows, and the loops that give one result per edge.
#pragma once

#include "vectors.h"
#include "work.h"

namespace jaxops {
namespace {

// Only floating-point types have loops for winner masks and dot products.
template <class T> constexpr bool kHasGradient = !std::is_integral_v<T>;

// How many edges ahead a row is prefetched. On an AMD EPYC, 16 took up to a tenth longer.
constexpr int64_t kAhead = 32;
// How many bytes ahead indices are prefetched, since amid gathers the hardware does not do it.
constexpr int64_t kIndexAhead = 1024;
// The same for arrays that are taken in order, by a loop that would leave memory idle in between:
// for one or two of them, and for more, or beside a table that needs the cache.
constexpr int64_t kRowsAhead = 4096, kNearAhead = 2048;

JAXOPS_INLINE inline int64_t row_of(const Table& table, int64_t edge) {
  return table.index ? table.index[edge] : edge;
}

JAXOPS_INLINE inline bool has_row(const Table& table, int64_t edge) {
  return static_cast<uint64_t>(row_of(table, edge)) < static_cast<uint64_t>(table.rows);
}

// `has_row` for a whole vector of edges, of a table that has an index.
template <class T>
JAXOPS_INLINE inline bool has_rows(const Table& table, int64_t edge) {
  const Mask<T> rows = load_tally<T, kLanes<T>>(table.index + edge);
  return !movemask((rows < 0) | (rows >= static_cast<int32_t>(table.rows)));
}

// The vector of column[rows[i]].
template <class T>
JAXOPS_INLINE inline Vec<T> gathered(const T* column, const int32_t* rows) {
  if constexpr (kIsHalf<T>)
    return widen(build<Halves>([&](int i) JAXOPS_INLINE { return column[rows[i]]; }), T{});
  else return build<Vec<T>>([&](int i) JAXOPS_INLINE { return column[rows[i]]; });
}

template <class T>
JAXOPS_INLINE inline T* cell(const Work& w, const Table& table, int64_t edge, int64_t column) {
  return static_cast<T*>(table.data) + row_of(table, edge) * w.width + column;
}

template <class T>
JAXOPS_INLINE inline Vec<T> weight(const Work& w, const void* weights, int64_t edge, int64_t head) {
  return splat<Vec<T>>(weights ? static_cast<const Acc<T>*>(weights)[edge * w.heads + head] : 1);
}

template <class V>
JAXOPS_INLINE inline auto wins(V key, V best) {
  return (key == best) | (key != key);
}

template <class T, int kValid>
JAXOPS_INLINE inline Mask<T> is_edge(const int32_t* numbers, int64_t edge) {
  return load_tally<T, kValid>(numbers) == splat<Mask<T>>(edge);
}

// Calls body(open), where open(i) gives the lanes in which the edge takes part, from `column + i`.
template <class T, int kValid, class Body>
JAXOPS_INLINE inline void with_winner_mask(const Work& w, int64_t edge, int64_t head,
                                           int64_t column, Body body) {
  if (!w.winner_x.data) {
    const int32_t* first = cell<int32_t>(w, w.winner, edge, column);
    return body([&](int i) JAXOPS_INLINE { return is_edge<T, kValid>(first + i, edge); });
  }
  const T *key = cell<T>(w, w.winner_x, edge, column), *best = cell<T>(w, w.winner, edge, column);
  const Vec<T> scale = weight<T>(w, w.winner_weights, edge, head);
  body([&](int i)
           JAXOPS_INLINE { return wins(load<kValid>(key + i) * scale, load<kValid>(best + i)); });
}

template <class V, class M>
JAXOPS_INLINE inline V keep(M mask, V v) {
  return (V)((M)v & mask);
}

// How many edges to take through one tile before the next, so that their rows stay in the cache.
template <class T>
JAXOPS_INLINE inline int64_t edges_per_block(const Work& w) {
  const int64_t fitting = 16384 / (w.width * int64_t{sizeof(T)} + 1);
  return fitting < 8 ? 8 : lesser(fitting, 256);
}

// Goes through one tile of rows [begin, end) of `out`. Zeroes padding, and for the other vectors
// calls put(tile, edge, offset in the segments' tables, offset in the rows). kPrefetches is for ids
// in no order, whose rows the processor cannot foresee.
template <class T, class Tile, bool kPrefetches, class Put>
JAXOPS_APART void for_real_vectors(const Work& w, int64_t begin, int64_t end, int64_t column,
                                   Put put) {
  constexpr int kBytes = Tile::columns * sizeof(T);
  const int32_t* ids = w.in.index;
  const int64_t width = w.width, prefetch_until = w.edges - kAhead;
  const uint64_t segments = w.in.rows;
  const void *in = w.in.data, *best = w.winner.data;
  const T* key = static_cast<T*>(w.winner_x.data);
  T* out = static_cast<T*>(w.out.data);
  for (int64_t e = begin, to = e * width + column; e < end; ++e, to += width) {
    const int64_t id = ids[e], from = id * width + column;
    if (kPrefetches && e < prefetch_until) {
      const int64_t later = (ids[e + kAhead] * width + column) * int64_t{sizeof(T)};
      prefetch<kBytes>(in, later), prefetch<kBytes>(out + to, kNearAhead);
      if (key) prefetch<kBytes>(best, later), prefetch<kBytes>(key + to, kRowsAhead);
    }
    if (static_cast<uint64_t>(id) >= segments) {
      __builtin_memset(out + to, 0, kBytes);
      continue;
    }
    unrolled<Tile::count>(
        [&](int i) JAXOPS_INLINE { put(Tile{}, e, from + i * Tile::valid, to + i * Tile::valid); });
  }
}

// Whether a sample of edges [begin, end) shows that their rows of the table are in no order.
inline bool jumps_about(const Table& table, int64_t begin, int64_t end) {
  int falls = 0;
  for (int64_t e = begin + 1; e < lesser(begin + 32, end); ++e)
    falls += table.index[e] < table.index[e - 1];
  return falls > 4;
}

// Calls for_real_vectors on every tile.
template <class T, int kCount, class Put>
JAXOPS_INLINE inline void for_real_rows(const Work& w, int64_t begin, int64_t end, Put put) {
  // Rows of several tiles are taken whole, which the processor's prefetching needs.
  const int64_t block = w.width > 8 * kLanes<T> ? 1 : edges_per_block<T>(w);
  const bool is_large = w.in.rows * w.width * sizeof(T) > 1 << 20;
  const bool prefetches = (is_large || w.winner_x.data) && jumps_about(w.in, begin, end);
  for (; begin < end; begin += block) {
    for_tiles<T, kCount, kIsTuned<T>>(0, w.width, [&](auto tile, int64_t column) JAXOPS_INLINE {
      using Own = decltype(tile);
      constexpr bool kGains = Own::columns * sizeof(T) >= 32;
      const int64_t stop = lesser(begin + block, end);
      if (kGains && prefetches) for_real_vectors<T, Own, kGains>(w, begin, stop, column, put);
      else for_real_vectors<T, Own, false>(w, begin, stop, column, put);
    });
  }
}

template <class T>
void broadcast_rows(const Work& w, int64_t begin, int64_t end) {
  const T *in = static_cast<T*>(w.in.data), *key = static_cast<T*>(w.winner_x.data);
  const void* best = w.winner.data;
  T* out = static_cast<T*>(w.out.data);
  auto rows = [&](auto put)
                  JAXOPS_INLINE { for_real_rows<T, kMostVectors<T>>(w, begin, end, put); };
  if (!best) {
    rows([=](auto tile, int64_t, int64_t from, int64_t to)
             JAXOPS_INLINE { __builtin_memcpy(out + to, in + from, tile.valid * sizeof(T)); });
  } else if constexpr (kHasGradient<T>) {
    if (key) {
      rows([=](auto tile, int64_t, int64_t from, int64_t to) JAXOPS_INLINE {
        const auto open =
            wins(load<tile.valid>(key + to), load<tile.valid>(static_cast<const T*>(best) + from));
        store<tile.valid>(out + to, keep(open, load<tile.valid>(in + from)));
      });
    } else {
      rows([=](auto tile, int64_t e, int64_t from, int64_t to) JAXOPS_INLINE {
        const auto open = is_edge<T, tile.valid>(static_cast<const int32_t*>(best) + from, e);
        store<tile.valid>(out + to, keep(open, load<tile.valid>(in + from)));
      });
    }
  }
}

// Broadcasts a single column a vector of rows at a time, for as long as each vector holds at most
// two segments. Returns where it stopped.
template <class T>
int64_t broadcast_column(const Work& work, int64_t begin, int64_t end) {
  constexpr int kRows = kLanes<T>;
  const Work w = work;
  for (; begin + kRows <= end; begin += kRows) {
    const int64_t last = begin + kRows - 1;
    const Mask<T> ids = load_tally<T, kRows>(w.in.index + begin), early = ids == ids[0];
    const bool in_two = sum_lanes(early | (ids == w.in.index[last])) == -kRows;
    if (!in_two || !has_row(w.in, begin) || !has_row(w.in, last)) break;
    auto fetch = [&](const Table& table) JAXOPS_INLINE {
      const T* values = static_cast<T*>(table.data);
      return early ? splat<Vec<T>>(load<1>(values + w.in.index[begin])[0])
                   : splat<Vec<T>>(load<1>(values + w.in.index[last])[0]);
    };
    Vec<T> v = fetch(w.in);
    if (w.winner.data)
      v = keep(wins(load<kRows>(static_cast<T*>(w.winner_x.data) + begin), fetch(w.winner)), v);
    store<kRows>(static_cast<T*>(w.out.data) + begin, v);
  }
  return begin;
}

// The same for ids in any order, for as long as there is no padding. Most vectors hold no winner of
// a max, and need no value.
template <class T>
int64_t gather_column(const Work& work, int64_t begin, int64_t end) {
  constexpr int kRows = kLanes<T>;
  const Work w = work;
  for (; begin + kRows <= end; begin += kRows) {
    const int32_t* ids = w.in.index + begin;
    if (!has_rows<T>(w.in, begin)) break;
    auto fetch = [&](const Table& table)
                     JAXOPS_INLINE { return gathered(static_cast<T*>(table.data), ids); };
    T* out = static_cast<T*>(w.out.data) + begin;
    prefetch<1>(ids, kNearAhead), prefetch<1>(out, kNearAhead);
    if (w.winner.data) {
      const T* key = static_cast<T*>(w.winner_x.data) + begin;
      prefetch<1>(key, kNearAhead);
      const Mask<T> open = wins(load<kRows>(key), fetch(w.winner));
      store<kRows>(out, movemask(open) ? keep(open, fetch(w.in)) : Vec<T>{});
    } else {
      store<kRows>(out, fetch(w.in));
    }
  }
  return begin;
}

// out[e] = in[index[e]], times the winner mask.
template <class T>
void broadcast(const Work& w, int64_t begin, int64_t end) {
  if (w.width != 1 || (w.winner.data && !w.winner_x.data)) return broadcast_rows<T>(w, begin, end);
  for (int64_t stop; begin < end; begin = stop) {
    begin = broadcast_column<T>(w, begin, end);
    stop = lesser(begin + 128, end);
    broadcast_rows<T>(w, gather_column<T>(w, begin, stop), stop);
  }
}

// Takes the same tile of every head, so that an edge reads its rows in one visit.
template <class T, class Tile>
JAXOPS_APART void dot_tile(const Work& work, int64_t begin, int64_t end, int64_t column) {
  constexpr int kValid = Tile::valid;
  const Work w = work;
  const int64_t stride = w.width / w.heads;
  auto add_products = [&](auto through_mask) JAXOPS_INLINE {
    for (int64_t e = begin; e < end; ++e) {
      if (!has_row(w.in, e) || !has_row(w.other, e)) continue;
      const T *a = cell<T>(w, w.in, e, 0), *b = cell<T>(w, w.other, e, 0);
      const int64_t later = lesser(e + kAhead, w.edges - 1);
      const int64_t next_a = w.in.index[later] * w.width, next_b = w.other.index[later] * w.width;
      Acc<T>* out = static_cast<Acc<T>*>(w.out.data) + e * w.heads;
      for (int64_t head = 0, at = column; head < w.heads; ++head, at += stride) {
        prefetch<Tile::columns * sizeof(T)>(w.in.data, (next_a + at) * int64_t{sizeof(T)});
        prefetch<Tile::columns * sizeof(T)>(w.other.data, (next_b + at) * int64_t{sizeof(T)});
        Vec<T> sum{};
        through_mask(e, head, at, [&](auto open) JAXOPS_INLINE {
          unrolled<Tile::count>([&](int i) JAXOPS_INLINE {
            const int64_t j = at + i * kValid;
            sum += keep(open(i * kValid), load<kValid>(a + j) * load<kValid>(b + j));
          });
        });
        out[head] += sum_lanes(sum);
      }
    }
  };
  if (w.winner.data) {
    add_products([&](auto... place) JAXOPS_INLINE { with_winner_mask<T, kValid>(w, place...); });
  } else {
    add_products([](int64_t, int64_t, int64_t, auto add)
                     JAXOPS_INLINE { add([](int) JAXOPS_INLINE { return ~Mask<T>{}; }); });
  }
}

// out[e, head] = the sum over the head's columns of in[e] * other[e], times the winner mask.
template <class T>
void dot(const Work& w, int64_t begin, int64_t end) {
  Acc<T>* out = static_cast<Acc<T>*>(w.out.data);
  for (const int64_t block = edges_per_block<T>(w); begin < end; begin += block) {
    const int64_t stop = lesser(begin + block, end);
    __builtin_memset(out + begin * w.heads, 0, (stop - begin) * w.heads * sizeof *out);
    for_tiles<T, kMostVectors<T>>(0, w.width / w.heads,
                                  [&](auto tile, int64_t column) JAXOPS_INLINE {
                                    dot_tile<T, decltype(tile)>(w, begin, stop, column);
                                  });
  }
}

}  // namespace
}  // namespace jaxops
