// Renumbers sparse ids, so that scratch tables need no rows for empty segments.
#pragma once

#include "tasks.h"

namespace jaxops {

// The ids or, with over twice as many segments as rows, their ranks among the ids that occur.
struct UsedSegments {
  UsedSegments(Scratch& scratch, const Array& given, int64_t segments)
      : ids(given.as<int32_t>()), count(segments) {
    if (most(given.rows, segments) == segments) return;
    int32_t *found = scratch.take<int32_t>(given.rows), *ranks = scratch.take<int32_t>(given.rows);
    auto is_segment = [&](int32_t id) { return id >= 0 && id < segments; };
    int32_t* end = std::copy_if(ids, ids + given.rows, found, is_segment);
    std::sort(found, end);
    end = std::unique(found, end);
    std::transform(ids, ids + given.rows, ranks, [&](int32_t id) {
      return is_segment(id) ? std::lower_bound(found, end, id) - found : -1;
    });
    ids = ranks, count = end - found;
  }

  // A bound on `count`.
  static int64_t most(int64_t rows, int64_t segments) {
    return segments <= 2 * rows ? segments : rows;
  }

  const int32_t* ids;
  int64_t count;
};

}  // namespace jaxops
