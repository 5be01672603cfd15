// The handler of running sums.
#include "used_segments.h"

namespace jaxops {
namespace {

// Calls step(row, its segment's totals) for each real row in turn, and zeroes the padding in `out`.
// Totals are kept wider than float32, which would drift over a long segment.
template <class Total, class T, class Step>
void scan(const Call& call, int64_t width, T* out, Step step) {
  const Array ids = call.operand("ids");
  const bool reverse = call.number("reverse");
  Scratch scratch;
  const UsedSegments groups(scratch, ids, call.number("segments"));
  Total* totals = scratch.take<Total>(groups.count, width);
  std::fill_n(totals, groups.count * width, 0);
  for (int64_t i = 0; i < ids.rows; ++i) {
    const int64_t row = reverse ? ids.rows - 1 - i : i, id = groups.ids[row];
    if (id < 0 || id >= groups.count) std::fill_n(out + row * width, width, T{});
    else step(row, totals + id * width);
  }
}

// Runs the kernel Cumsum or, given "weights", Carry. Each weight covers as many columns.
template <class T, class Total>
void running_sum(const Call& call) {
  const Array rows = call.operand("x"), weights = call.operand("weights");
  const int64_t width = rows.columns, heads = weights.columns;
  const T *x = rows.as<T>(), *decays = weights.as<T>();
  T* out = call.result(0).as<T>();
  if (width == 0) return;
  if (!decays) {
    return scan<Total>(call, width, out, [&](int64_t row, Total* totals) {
      for (int64_t j = 0, at = row * width; j < width; ++j, ++at) out[at] = totals[j] += x[at];
    });
  }
  scan<Total>(call, width, out, [&, span = width / heads](int64_t row, Total* totals) {
    for (int64_t head = 0, at = row * width; head < heads; ++head) {
      const Total decay = decays[row * heads + head];
      for (int64_t j = 0; j < span; ++j, ++at, ++totals) {
        out[at] = *totals;
        *totals = *totals == 0 ? x[at] : x[at] + decay * *totals;  // as `decayed` in carry.py
      }
    }
  });
}

void cumsum(const Call& call) {
  const Type type = call.operand("x").type;
  if (type == Type::kF32) running_sum<float, double>(call);
  else if (type == Type::kF64) running_sum<double, double>(call);
  else if (type == Type::kI32) running_sum<int32_t, int32_t>(call);
  else running_sum<int64_t, int64_t>(call);
}

const Handler kCumsum("cumsum", cumsum);

}  // namespace
}  // namespace jaxops
