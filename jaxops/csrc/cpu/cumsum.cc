// The handler of running sums.
#include "used_segments.h"

namespace jaxops {
namespace {

// Running totals are kept wider than float32, which would drift over a long segment.
template <class T, class Total>
void running_sum(const Array& ids, const Array& x, T* out, int64_t segments, bool reverse) {
  const int64_t width = x.columns;
  Scratch scratch;
  const UsedSegments groups(scratch, ids, segments);
  Total* totals = scratch.take<Total>(groups.count, width);
  std::fill_n(totals, groups.count * width, 0);
  for (int64_t i = 0; i < x.rows; ++i) {
    const int64_t row = reverse ? x.rows - 1 - i : i, id = groups.ids[row];
    const T* in = x.as<T>() + row * width;
    T* sums = out + row * width;
    if (id < 0 || id >= groups.count) std::fill_n(sums, width, T{});
    else
      for (int64_t j = 0; j < width; ++j) sums[j] = totals[id * width + j] += in[j];
  }
}

void cumsum(const Call& call) {
  const Array ids = call.operand("ids"), x = call.operand("x"), sums = call.result(0);
  auto run = [&](auto* to, auto total) {
    running_sum<std::decay_t<decltype(*to)>, decltype(total)>(ids, x, to, call.number("segments"),
                                                              call.number("reverse"));
  };
  if (x.type == Type::kF32) run(sums.as<float>(), double{});
  else if (x.type == Type::kF64) run(sums.as<double>(), double{});
  else if (x.type == Type::kI32) run(sums.as<int32_t>(), int32_t{});
  else run(sums.as<int64_t>(), int64_t{});
}

const Handler kCumsum("cumsum", cumsum);

}  // namespace
}  // namespace jaxops
