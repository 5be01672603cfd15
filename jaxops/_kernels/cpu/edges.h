// How an edge reads its rows, and the loops that give one result per edge.
#pragma once

#include "vectors.h"
#include "work.h"

namespace jaxops {
namespace {

// How many edges ahead a row is prefetched.
constexpr int64_t kAhead = 16;

JAXOPS_INLINE inline int64_t row_of(const Table& table, int64_t edge) {
  return table.index ? table.index[edge] : edge;
}

JAXOPS_INLINE inline bool has_row(const Table& table, int64_t edge) {
  return static_cast<uint64_t>(row_of(table, edge)) < static_cast<uint64_t>(table.rows);
}

template <class T>
JAXOPS_INLINE inline T* cell(const Work& w, const Table& table, int64_t edge, int64_t column) {
  return static_cast<T*>(table.data) + row_of(table, edge) * w.width + column;
}

template <class T, class Tile>
JAXOPS_INLINE inline void prefetch_cell(const Work& w, const Table& table, int64_t edge,
                                        int64_t column) {
  const int64_t offset = row_of(table, edge) * w.width + column;
  prefetch<Tile::columns * sizeof(T)>(table.data, offset * int64_t{sizeof(T)});
}

template <class T>
JAXOPS_INLINE inline Vec<T> weight(const Work& w, const void* weights, int64_t edge, int64_t head) {
  return splat<Vec<T>>(static_cast<const Acc<T>*>(weights)[edge * w.heads + head]);
}

// The lanes in which an edge takes part. The work must have a gate.
template <class T, int kValid>
JAXOPS_INLINE inline Mask<T> gate(const Work& w, int64_t edge, int64_t head, int64_t column) {
  if (!w.key.data) {
    return load_tally<T, kValid>(cell<int32_t>(w, w.best, edge, column)) == splat<Mask<T>>(edge);
  }
  Vec<T> key = load<kValid>(cell<T>(w, w.key, edge, column));
  if (w.key_weights) key *= weight<T>(w, w.key_weights, edge, head);
  return (key == load<kValid>(cell<T>(w, w.best, edge, column))) | (key != key);
}

template <class V, class M>
JAXOPS_INLINE inline V keep(M mask, V v) {
  return (V)((M)v & mask);
}

// Calls body(tile, head, column) for tiles that cover a row and do not cross from head to head.
template <class T, int kCount, class Body>
JAXOPS_INLINE inline void for_head_tiles(const Work& w, int64_t columns_per_head, Body body) {
  for (int64_t head = 0; head < w.heads; ++head) {
    for_tiles<T, kCount>(head * columns_per_head, (head + 1) * columns_per_head,
                         [&](auto tile, int64_t column) JAXOPS_INLINE { body(tile, head, column); });
  }
}

// How many edges to take through one tile before the next, so that their rows stay in the cache.
template <class T>
JAXOPS_INLINE inline int64_t edges_per_block(const Work& w) {
  const int64_t fitting = 16384 / (w.width * int64_t{sizeof(T)} + 1);
  return fitting < 8 ? 8 : lesser(fitting, 256);
}

// out[e] = in[index[e]], through the gate.
template <class T>
void broadcast(const Work& work, int64_t begin, int64_t end) {
  const Work w = work;  // a copy that no store can alias
  const int64_t block = edges_per_block<T>(w);
  for (; begin < end; begin += block) {
    for_tiles<T, 8>(0, w.width, [&](auto tile, int64_t column) JAXOPS_INLINE {
      constexpr int kValid = tile.valid;
      for (int64_t e = begin, stop = lesser(begin + block, end); e < stop; ++e) {
        T* out = static_cast<T*>(w.out.data) + e * w.width + column;
        auto put = [&](auto value) JAXOPS_INLINE {
          unrolled<tile.count>([&](int i) JAXOPS_INLINE { value(i * kValid); });
        };
        if (!has_row(w.in, e)) {
          __builtin_memset(out, 0, tile.columns * sizeof(T));
          continue;
        }
        const T* in = cell<T>(w, w.in, e, column);
        if (w.best.data) {
          put([&](int i) JAXOPS_INLINE {
            store<kValid>(out + i, keep(gate<T, kValid>(w, e, 0, column + i), load<kValid>(in + i)));
          });
        } else {
          put([&](int i) JAXOPS_INLINE { __builtin_memcpy(out + i, in + i, kValid * sizeof(T)); });
        }
      }
    });
  }
}

template <class V, int kBy = Lanes<V>::size() / 2>
JAXOPS_INLINE inline auto sum_lanes(V v) {
  if constexpr (kBy == 0) return v[0];
  else return sum_lanes<V, kBy / 2>(v + rotate<kBy>(v));
}

// out[e, head] = the sum over the head's columns of in[e] * other[e], through the gate.
template <class T>
void dot(const Work& work, int64_t begin, int64_t end) {
  const Work w = work;
  const int64_t block = edges_per_block<T>(w), columns_per_head = w.width / w.heads;
  Acc<T>* out = static_cast<Acc<T>*>(w.out.data);
  for (; begin < end; begin += block) {
    const int64_t stop = lesser(begin + block, end);
    __builtin_memset(out + begin * w.heads, 0, (stop - begin) * w.heads * sizeof *out);
    auto add_tile = [&](auto tile, int64_t head, int64_t column) JAXOPS_INLINE {
      constexpr int kValid = tile.valid;
      for (int64_t e = begin; e < stop; ++e) {
        prefetch_cell<T, decltype(tile)>(w, w.in, lesser(e + kAhead, end - 1), column);
        if (!has_row(w.in, e) || !has_row(w.other, e)) continue;
        const T *a = cell<T>(w, w.in, e, column), *b = cell<T>(w, w.other, e, column);
        Vec<T> sum{};
        unrolled<tile.count>([&](int i) JAXOPS_INLINE {
          const Vec<T> term = load<kValid>(a + i * kValid) * load<kValid>(b + i * kValid);
          sum += w.best.data ? keep(gate<T, kValid>(w, e, head, column + i * kValid), term) : term;
        });
        out[e * w.heads + head] += sum_lanes(sum);
      }
    };
    for_head_tiles<T, 4>(w, columns_per_head, add_tile);
  }
}

}  // namespace
}  // namespace jaxops
