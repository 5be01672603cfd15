// What passes between the handlers, which split a call into tasks, and the vector loops.
#pragma once

#include <cstdint>

namespace jaxops {

enum class Type { kF16, kBF16, kF32, kF64, kI32, kI64 };

// kMaxCount also counts the tied edges, and kMaxFirst finds the first of them.
enum class Op { kSum, kProd, kMax, kMaxCount, kMaxFirst };

// A row-major array that edges read or write. Nothing about `index` is trusted.
struct Table {
  void* data = nullptr;
  int64_t rows = 0;
  const int32_t* index = nullptr;  // each edge's row; null: edge e has row e
};

// One kernel call. Every table has `width` columns.
struct Work {
  int64_t edges = 0, width = 0;
  Type type = Type::kF32;  // of the tables that are read
  Table in, other;         // a dot product reads both
  Table out;
  Type out_type = Type::kF32;  // `type`, or half precision where that is float32, or the reverse

  int64_t heads = 1;              // each weight covers width / heads columns
  const void* weights = nullptr;  // edges x heads, in the accumulator's type

  // The winner mask, if `winner` has data. An edge then takes part where winner_x * winner_weights
  // is NaN or equals `winner`. Without `winner_x`, `winner` holds the int32 numbers of those edges.
  Table winner_x, winner;
  const void* winner_weights = nullptr;

  const void* shares = nullptr;  // of the softmax whose Jacobian is applied to `other`

  // Reductions only. Unless `counted`, `fill` must be the identity of `op`.
  Op op = Op::kSum;
  bool mean = false, min = false;
  bool counted = false;        // whether the number of edges in a segment affects the result
  int64_t fill = 0;            // the bits of an empty segment's result, in the accumulator's type
  int32_t* tallies = nullptr;  // the second result of kMaxCount and kMaxFirst
  int32_t* counts = nullptr;   // the second result of a mean

  __attribute__((always_inline)) bool weighs_columns() const {
    return heads == width && width > 1 && !winner.data;
  }

  // Whether a reduction's error grows with the number of terms that are added in turn.
  __attribute__((always_inline)) bool rounds() const {
    return op == Op::kSum && type != Type::kI32 && type != Type::kI64;
  }
};

// Consecutive rows of partial results. `tallies` and `counts` are null where unused.
struct Partials {
  void* values = nullptr;  // in the accumulator's type
  int32_t* tallies = nullptr;
  int32_t* counts = nullptr;
};

// A stretch of edges that, if the ids are sorted, holds only segments `first` to `last`. Those two
// may go on in neighbouring chunks, so they are left in `rows`; the ones between are finished.
struct Chunk {
  // Its rows: for segment `first`, for `last`, for one between, and for a piece of a long run.
  enum : int64_t { kFirst, kLast, kBetween, kPiece, kRows };

  int64_t begin, end, first, last;
  Partials rows;
};

// How many chunks of wide rows a thread reads side by side.
constexpr int kStreams = 4;

// The loops for one reduction and type. Rows are given as a start and an offset from it.
struct Reducer {
  // Returns false, having written only to the chunk's own segments, if the ids are not sorted.
  bool (*runs)(const Work&, const Chunk*);
  // The same for kStreams chunks, whose edges read their own rows. Either may be null.
  bool (*streams)(const Work&, const Chunk*);
  // Combines those of edges [begin, end) whose segment is in [low, high) into the segment's row.
  void (*scatter)(const Work&, Partials, int64_t begin, int64_t end, int64_t low, int64_t high);
  void (*clear)(const Work&, Partials, int64_t row, int64_t count);
  void (*merge)(const Work&, Partials into, int64_t to, Partials, int64_t row, int64_t count);
  // Writes the results of `count` segments from `segment` on. The rows may be the results' own.
  void (*finish)(const Work&, int64_t segment, Partials, int64_t row, int64_t count);
};

// The results of a variance, and scratch for the segments that have rows: each gets a slot.
struct Moments {
  int64_t ddof;
  bool root;  // whether `variances` takes standard deviations, which float32 holds for any rows
  float *variances, *centres, *rests;  // the last two may be null
  int32_t *counts, *slots;             // by segment
  int32_t* owners;                     // by slot, like the rest
  float* firsts;
  double *sums, *squares;
};

using MomentsLoop = void (*)(const Work&, const Moments&, int64_t low, int64_t high);
using EdgeLoop = void (*)(const Work&, int64_t begin, int64_t end);

// The lowest and the highest segment that a stretch of edges holds. With none, `first` > `last`.
struct Extent {
  int64_t first = INT64_MAX, last = -1;
};

struct SoftmaxLoops {
  static constexpr int64_t kWidestRun =
      128;  // the most columns for `runs`, which strides over them

  // Does all the work for whole runs. Returns false, having written only to their rows, unless each
  // segment is one run and they are in order.
  bool (*runs)(const Work&, int64_t begin, int64_t end, Extent*);
  EdgeLoop exponentiate, normalise, weigh, centre;
};

// The loops for one type and instruction set. Those that the type never needs are null.
struct Loops {
  Reducer (*reducer)(Op);
  EdgeLoop broadcast, dot;
  decltype(Reducer::scatter) scatter_weighted;  // these two take a weight for every column
  EdgeLoop multiply_rows;
  SoftmaxLoops softmax;
  MomentsLoop moments;
  // Running sums of `in`, with `weights` as decays. `other` holds each segment's total, from 0.
  void (*scan)(const Work&, bool reverse);
};

namespace baseline {
extern const Loops kLoopsF16, kLoopsBF16, kLoopsF32, kLoopsF64, kLoopsI32, kLoopsI64;
}
namespace avx2 {
extern const Loops kLoopsF16, kLoopsBF16, kLoopsF32, kLoopsF64, kLoopsI32, kLoopsI64;
}

}  // namespace jaxops
