// Reduces wide sorted rows whole, from several distant places at once.
//
// Walking a block of rows once for each tile of columns defeats the processor's prefetching, and
// one stream of reads does not fill the memory bus.
#pragma once

#include "cursor.h"

namespace jaxops {
namespace {

// A piece of a run, and the row in which it is combined.
struct Stream {
  int64_t edge, end, row;
  Partials partials;
};

// Combines the next `rows` rows of each stream, taking turns a vector at a time.
template <class T, Op kOp, int kCount>
JAXOPS_APART void add_rows(const Work& w, Stream* streams, int64_t rows) {
  using S = State<T, kOp>;
  const auto flip = S::flip_of(w);
  const int64_t width = w.width;
  const T* in[kCount];
  Partials out[kCount];
  Mask<T> edge[kCount];
  unrolled<kCount>([&](int i) JAXOPS_INLINE {
    Stream& s = streams[i];
    in[i] = cell<T>(w, w.in, s.edge, 0), edge[i] = splat<Mask<T>>(s.edge);
    out[i].values = static_cast<Acc<T>*>(s.partials.values) + s.row * width;
    if constexpr (S::kTallies) out[i].tallies = s.partials.tallies + s.row * width;
    s.edge += rows;
  });
  for (; rows > 0; --rows) {
    for_tiles<T, 1>(0, width, [&](auto tile, int64_t at) JAXOPS_INLINE {
      unrolled<kCount>([&](int i) JAXOPS_INLINE {
        const S state = S::of_edge(load<tile.valid>(in[i] + at), edge[i], flip);
        state.template add_to<tile.valid>(out[i], at, flip);
      });
    });
    unrolled<kCount>([&](int i) JAXOPS_INLINE { in[i] += width, edge[i] += 1; });
  }
}

// Ends a stream's piece and starts its next. A piece that continues a segment is combined apart.
template <class A, Op kOp>
JAXOPS_APART bool advance(const Work& w, Cursor<A>& c, Stream& s) {
  if (c.edges > 0)
    merge<A, kOp>(w, c.partials, c.row, {s.partials.values, s.partials.tallies}, s.row, 1);
  c.edges += c.end - c.begin;
  if (!c.next(256)) return false;
  s = {c.begin, c.end, c.edges ? Chunk::kPiece : c.row, c.edges ? c.chunk.rows : c.partials};
  clear<A, kOp>(w, {s.partials.values, s.partials.tallies}, s.row, 1);
  return true;
}

template <class T, Op kOp>
bool streams(const Work& w, const Chunk* chunks) {
  static_assert(kStreams == 4);
  Cursor<Acc<T>> cursors[] = {{w, chunks[0]}, {w, chunks[1]}, {w, chunks[2]}, {w, chunks[3]}};
  Stream streams[kStreams] = {};
  bool live[kStreams];
  auto has_rows = [&](int i) JAXOPS_INLINE {
    return live[i] =
               streams[i].edge < streams[i].end || advance<Acc<T>, kOp>(w, cursors[i], streams[i]);
  };

  for (;;) {
    int64_t rows = INT64_MAX;
    for (int i = 0; i < kStreams; ++i) {
      rows = lesser(rows, has_rows(i) ? streams[i].end - streams[i].edge : 0);
    }
    if (rows == 0) break;
    add_rows<T, kOp, kStreams>(w, streams, rows);
  }
  for (int i = 0; i < kStreams; ++i) {
    for (; live[i]; has_rows(i))
      add_rows<T, kOp, 1>(w, streams + i, streams[i].end - streams[i].edge);
    if (!cursors[i].sorted) return false;
  }
  return true;
}

}  // namespace
}  // namespace jaxops
