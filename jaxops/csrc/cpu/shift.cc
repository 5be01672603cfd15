// The handler of the kernel Shift.
#include "used_segments.h"

namespace jaxops {
namespace {

// The last `count` rows that a segment has had, linked from the oldest to the newest.
struct Queue {
  int32_t length, oldest, newest;
};

// T is an integer as wide as the values, whose bits it keeps.
template <class T>
void move_rows(const Call& call) {
  const Array rows = call.operand("x");
  const int64_t width = rows.columns, count = call.number("count");
  const int64_t step = call.number("reverse") ? -1 : 1, end = step < 0 ? -1 : rows.rows;
  T* out = call.result(0).as<T>();
  Scratch scratch;
  const UsedSegments groups(scratch, call.operand("ids"), call.number("segments"));
  int32_t* next = scratch.take<int32_t>(rows.rows);
  Queue* queues = scratch.take<Queue>(groups.count);
  std::fill_n(queues, groups.count, Queue{});
  for (int64_t row = step < 0 ? rows.rows - 1 : 0; row != end; row += step) {
    int64_t source = -1;
    if (const int64_t id = groups.ids[row]; id >= 0 && id < groups.count) {
      Queue& queue = queues[id];
      (queue.length ? next[queue.newest] : queue.oldest) = row;
      queue.newest = row;
      if (queue.length < count) ++queue.length;
      else source = queue.oldest, queue.oldest = next[source];
    }
    if (width == 1) out[row] = source < 0 ? 0 : rows.as<T>()[source];
    else if (source < 0) std::fill_n(out + row * width, width, 0);
    else std::copy_n(rows.as<T>() + source * width, width, out + row * width);
  }
}

void shift(const Call& call) {
  const int64_t bytes = size_of(call.operand("x").type);
  if (bytes == 2) move_rows<int16_t>(call);
  else if (bytes == 4) move_rows<int32_t>(call);
  else move_rows<int64_t>(call);
}

const Handler kShift("shift", shift);

}  // namespace
}  // namespace jaxops
