// Walks the runs of equal ids in a chunk, checks their order, and finishes the segments behind it.
#pragma once

#include "states.h"

namespace jaxops {
namespace {

// The end of the run of equal ids that starts at `edge`, or `limit` if that comes first.
JAXOPS_INLINE inline int64_t run_end(const int32_t* ids, int64_t edge, int64_t limit) {
  const int32_t id = ids[edge];
#if defined(__AVX2__)
  for (; edge + 16 <= limit; edge += 16) {
    prefetch<1>(ids + edge, kIndexAhead);
    auto same = [&](int64_t at) JAXOPS_INLINE { return movemask(load<8>(ids + at) == id); };
    const int both = same(edge) | same(edge + 8) << 8;
    if (both != 0xffff) return edge + __builtin_ctz(~both);
  }
#endif
  while (edge < limit && ids[edge] == id) ++edge;
  return edge;
}

// A is the accumulator's type. After reducing a piece, the caller adds its edges to `edges`.
template <class A>
struct Cursor {
  static constexpr int64_t kMostPieces = 4096;

  JAXOPS_INLINE Cursor(const Work& work, const Chunk& of)
      : w(work), chunk(of), begin(of.begin), end(of.begin), segment(of.first), partials(of.rows) {}

  // Moves to the next piece of a run. Returns false at the chunk's end, or if it is not `sorted`.
  // Summing a long run in pieces of at most `block` edges keeps its rounding error small.
  JAXOPS_INLINE bool next(int64_t block) {
    while ((begin = end) < stop) {
      end = run_end(ids, begin, lesser(begin + block, stop));
      const int64_t id = ids[begin];
      if (id < 0 || id >= segments) continue;
      // Padding between a segment's edges can cut it into so many pieces that their sum would
      // drift. The scatter, which flushes long sums, then takes over.
      if (id == segment) return ++pieces < kMostPieces || !w.rounds() || (sorted = false);
      // Edges without a source are padding, whatever their id.
      while (gathers && begin < end && !has_row(w.in, begin)) ++begin;
      if (begin == end) continue;
      if (id < segment || id > last) return sorted = false;
      close(id);
      open(id);
      return true;
    }
    close(last);
    return false;
  }

  JAXOPS_INLINE void open(int64_t id) {
    segment = id, edges = pieces = 0;
    if (id == last) partials = chunk.rows, row = Chunk::kLast;
    else if (in_place) partials = results, row = id;
    else partials = chunk.rows, row = Chunk::kBetween;
  }

  // Finishes this segment, and the empty ones before `next`.
  JAXOPS_INLINE void close(int64_t next) {
    if (segment == first || segment == last) chunk.rows.counts[row] = edges;
    else if (edges == 0) finish_empty<A>(w, segment, 1);
    else if (mean || !in_place) finish_filled<A>(w, segment, partials, row, 1, edges);
    if (next > segment + 1) finish_empty<A>(w, segment + 1, next - segment - 1);
  }

  const Work& w;
  const Chunk& chunk;
  // Copies, which can stay in registers.
  const int32_t* const ids = w.out.index;
  const int64_t segments = w.out.rows, stop = chunk.end, first = chunk.first, last = chunk.last;
  const bool gathers = w.in.index, mean = w.mean;
  const bool in_place = w.out_type != Type::kF16 && w.out_type != Type::kBF16;
  const Partials results{w.out.data, w.tallies, w.counts};

  int64_t begin, end;  // the piece
  // The segment being reduced, how many edges it has so far, and where its partial result is.
  int64_t segment, edges = 0, pieces = 0, row = Chunk::kFirst;
  Partials partials;
  bool sorted = true;
};

}  // namespace
}  // namespace jaxops
