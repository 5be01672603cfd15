// The handler of running sums.
#include <cmath>

#include "used_segments.h"

namespace jaxops {
namespace {

// One row's step of the kernel Cumsum or, with a decay, of Carry. Returns the row's result.
template <bool kDecays, class T, class Total>
T advance(Total& total, T x, T decay) {
  if (!kDecays) return total += x;
  const Total before = total;
  // As `decayed` in carry.py.
  if (decay != 0 && (std::isfinite(decay) || before != 0)) total = x + decay * before;
  else total = x;
  return before;
}

// Totals are kept wider than float32, which would drift over a long segment.
template <bool kDecays, class T, class Total>
void scan(const Call& call, const Array& weights) {
  const Array rows = call.operand("x");
  const int64_t count = rows.rows, width = rows.columns, heads = weights.columns;
  if (width == 0) return;
  const int64_t step = call.number("reverse") ? -1 : 1, end = step < 0 ? -1 : count;
  const T *x = rows.as<T>(), *decays = weights.as<T>();
  T* out = call.result(0).as<T>();
  Scratch scratch;
  const UsedSegments groups(scratch, call.operand("ids"), call.number("segments"));
  Total* totals = scratch.take<Total>(groups.count, width);
  std::fill_n(totals, groups.count * width, 0);
  for (int64_t row = step < 0 ? count - 1 : 0, span = width / heads; row != end;) {
    const int64_t id = groups.ids[row];
    if (id < 0 || id >= groups.count) {
      std::fill_n(out + row * width, width, T{});
      row += step;
    } else if (width == 1) {  // a run's total stays in a register
      Total total = totals[id];
      do out[row] = advance<kDecays>(total, x[row], kDecays ? decays[row] : T{});
      while ((row += step) != end && groups.ids[row] == id);
      totals[id] = total;
    } else {
      Total* total = totals + id * width;
      for (int64_t head = 0, at = row * width; head < heads; ++head) {
        const T decay = kDecays ? decays[row * heads + head] : T{};
        for (int64_t j = 0; j < span; ++j, ++at) out[at] = advance<kDecays>(*total++, x[at], decay);
      }
      row += step;
    }
  }
}

template <class T, class Total>
void running_sum(const Call& call) {
  const Array weights = call.operand("weights");
  weights.data ? scan<true, T, Total>(call, weights) : scan<false, T, Total>(call, weights);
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
