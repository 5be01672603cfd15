// What passes between order.cc, which splits a call into tasks, and the loops of sorter.h.
#pragma once

#include "work.h"

namespace jaxops {

// Up to this many values, sorting them all costs less than finding some places.
constexpr int64_t kHandful = 32;
// Up to this many first places are found block by block, in buffers of two blocks.
constexpr int64_t kMostFirst = 64;
constexpr int64_t kBlock = 2048;  // keys that stay in the L1 cache
// The loops may read and write this many entries beyond the end of a buffer.
constexpr int64_t kSlack = 16;

// The rows of a segment: [first, first + size) of the rows themselves, or of `Sort::list`.
struct Span {
  int32_t first, size;
};

// One feature of one segment, to be put in order as far as some places need it.
struct Sort {
  const void* x;        // the feature in row 0
  int64_t rows, width;  // of x
  const int32_t* list;  // what `span` refers to; null: the rows themselves
  Span span;
  bool descending;

  // The places that are wanted, rising, or without `places` the first `count`.
  const int32_t* places;
  int64_t count;

  // Each holds the span, or those two blocks, and kSlack more. A key is as wide as a value.
  void* keys[2];
  int32_t* members[2];
  int32_t* sorted;  // the result: which of the span's members stands at each wanted place
};

using SortLoop = void (*)(const Sort&);

// The loops compiled for one instruction set.
struct OrderLoops {
  // Notes each segment's run of rows in `spans`, which start empty. False if one has two runs.
  bool (*find_runs)(const int32_t* ids, int64_t rows, Span* spans, int64_t segments);
  SortLoop (*sort)(Type);
};

namespace baseline {
extern const OrderLoops kOrderLoops;
}
namespace avx2 {
extern const OrderLoops kOrderLoops;
}

}  // namespace jaxops
