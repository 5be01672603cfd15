// The handler that sorts rows by id: a stable counting sort.
#include <utility>

#include "used_segments.h"

namespace jaxops {
namespace {

// Padding comes last, and gets the id `segments`.
void counting_sort(const Array& ids, int64_t segments, int32_t* order, int32_t* sorted) {
  Scratch scratch;
  const UsedSegments groups(scratch, ids, segments);
  const uint32_t padding = groups.count;
  auto bucket = [&](int64_t row) { return std::min<uint32_t>(groups.ids[row], padding); };
  int32_t* next = scratch.take<int32_t>(groups.count + 1);
  std::fill_n(next, groups.count + 1, 0);
  for (int64_t row = 0; row < ids.rows; ++row) ++next[bucket(row)];
  for (int64_t i = 0, start = 0; i <= padding; ++i) start += std::exchange(next[i], start);
  for (int64_t row = 0; row < ids.rows; ++row) order[next[bucket(row)]++] = row;
  // Each bucket's entry of `next` is now its end.
  for (int64_t i = 0, start = 0; i <= padding; start = next[i++]) {
    if (start == next[i]) continue;
    const int32_t id = i == padding ? segments : ids.as<int32_t>()[order[start]];
    std::fill(sorted + start, sorted + next[i], id);
  }
}

// Each row of "ids" is an entry of a batch, and is sorted on its own.
void argsort(const Call& call) {
  const Array ids = call.operand("ids"), order = call.result(0), sorted = call.result(1);
  const int64_t segments = call.number("segments");
  Workers(call).run_allocating(ids.rows, [&](int64_t entry) {
    const int64_t start = entry * ids.columns;
    counting_sort({ids.as<int32_t>() + start, ids.columns}, segments, order.as<int32_t>() + start,
                  sorted.as<int32_t>() + start);
  });
}

const Handler kArgsort("argsort", argsort);

}  // namespace
}  // namespace jaxops
