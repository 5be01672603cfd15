// The entry points that XLA calls. Each turns its buffers into a Work and hands it to a driver.
#include "handlers.h"

#include <cstring>
#include <string>

#include "reduce.h"

namespace jaxops {
namespace {

const Loops& loops() {
#if defined(__x86_64__)
  if (uses_avx2()) return kAvx2Loops;
#endif
  return kBaselineLoops;
}

// The operands as calls.py orders them. Bit i of `present` says whether field i was passed.
struct Operands {
  Operands(ffi::RemainingArgs args, int64_t present) {
    size_t next = 0;
    for (Array* field : {&ids, &sources, &x, &y, &weights, &gate_x, &gate_weights, &gate_best}) {
      if (present & 1) *field = Array(*args.get<ffi::AnyBuffer>(next++));
      present >>= 1;
    }
  }

  Work work(const Array& out) const {
    const Array& in = x.data ? x : y;
    Work w;
    w.edges = ids.rows, w.width = in.columns, w.type = in.type, w.out_type = out.type;
    w.in = x.data ? x.by(sources) : y.by(ids);
    w.out = out.by(x.data ? ids : sources);
    w.heads = std::max<int64_t>({1, weights.columns, gate_weights.columns});
    w.weights = weights.data, w.key_weights = gate_weights.data;
    w.key = gate_x.by(sources), w.best = gate_best.by(ids);
    return w;
  }

  Array ids, sources, x, y, weights, gate_x, gate_weights, gate_best;
};

void over_edges(ffi::ThreadPool pool, const Work& w, EdgeLoop loop) {
  const int64_t tasks = task_count(w.edges * (w.width * size_of(w.type) + 4), w.edges);
  Workers(pool).run(tasks, [&](int64_t i) {
    loop(w, part_start(w.edges, tasks, i), part_start(w.edges, tasks, i + 1));
  });
}

void over_segments(ffi::ThreadPool pool, const Work& w) {
  if (w.out.rows > 0) Reduction(w, loops().reducer(w.type, w.op), Workers(pool)).run();
}

ffi::Error reduce(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                  int64_t present, int64_t op, int64_t mean, int64_t min, int64_t counted,
                  int64_t fill) {
  Work w = Operands(args, present).work(result(**results.get<ffi::AnyBuffer>(0)));
  w.op = static_cast<Op>(op), w.mean = mean, w.min = min, w.counted = counted, w.fill = fill;
  if (results.size() > 1) {
    (mean ? w.counts : w.tallies) = result(**results.get<ffi::AnyBuffer>(1)).as<int32_t>();
  }
  return guarded([&] { over_segments(pool, w); });
}

ffi::Error broadcast(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                     int64_t present) {
  const Work w = Operands(args, present).work(result(*out));
  return guarded([&] { over_edges(pool, w, loops().broadcast(w.type)); });
}

ffi::Error dot(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
               int64_t present) {
  const Operands operands(args, present);
  const Array products = result(*out);
  Work w = operands.work(products);
  w.other = operands.y.by(operands.ids), w.heads = products.columns;
  return guarded([&] {
    if (w.heads > 0) over_edges(pool, w, loops().dot(w.type));
  });
}

// The softmax of x or, given that softmax as `weights`, its derivative applied to x. Working in the
// result's own buffer, it needs only one table of segments.
ffi::Error softmax(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                   int64_t present, int64_t segments) {
  const Operands o(args, present);
  const Array rows = result(*out);
  return guarded([&] {
    Scratch scratch;
    Work w;
    w.edges = rows.rows, w.width = rows.columns, w.type = w.out_type = rows.type;
    const Groups groups(scratch, o.ids, segments);
    const Table table{scratch.take<char>(groups.count, w.width * size_of(w.type)), groups.count,
                      groups.ids};
    auto collect = [&, w](Op op, const Array& from) mutable {
      constexpr int64_t kLowest32 = 0xff800000, kLowest64 = -(int64_t{1} << 52);  // -inf
      w.op = op, w.in = from.by({}), w.out = table;
      w.fill = op == Op::kSum ? 0 : w.type == Type::kF64 ? kLowest64 : kLowest32;
      over_segments(pool, w);
    };
    const SoftmaxLoops passes = loops().softmax(w.type);
    w.in = table, w.out = rows.by({}), w.other = o.x.by({});
    w.key = (o.weights.data ? o.weights : o.x).by({});
    if (!o.weights.data) collect(Op::kMax, o.x);
    over_edges(pool, w, o.weights.data ? passes.weigh : passes.exponentiate);
    collect(Op::kSum, rows);
    over_edges(pool, w, o.weights.data ? passes.centre : passes.normalise);
  });
}

// Each thread takes a range of segments, and so each segment's rows in their order.
ffi::Error spread(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                  int64_t present, int64_t ddof, int64_t root) {
  auto nth = [&](size_t i) {
    return i < results.size() ? result(**results.get<ffi::AnyBuffer>(i)) : Array();
  };
  const Array spreads = nth(0), centres = nth(1), rests = nth(2), counts = nth(3);
  const Work w = Operands(args, present).work(spreads);
  return guarded([&] {
    Scratch scratch;
    Workers workers(pool);
    const int64_t segments = w.out.rows;
    const int64_t tasks = task_count(w.edges * w.width * 4, std::min(workers.threads(), segments));
    const int64_t most = std::min(w.edges, segments / tasks + 1);  // that one task can meet
    int32_t* slots = scratch.take<int32_t>(segments);
    int32_t* rows = counts.data ? counts.as<int32_t>() : scratch.take<int32_t>(segments);
    std::vector<Moments> own;
    for (int64_t i = 0; i < tasks; ++i) {
      own.push_back({ddof, root != 0, spreads.as<float>(), centres.as<float>(), rests.as<float>(),
                     rows, slots, scratch.take<int32_t>(most), scratch.take<float>(most, w.width),
                     scratch.take<double>(most, w.width), scratch.take<double>(most, w.width)});
    }
    workers.run(tasks, [&](int64_t i) {
      loops().moments(w.type)(w, own[i], part_start(segments, tasks, i),
                              part_start(segments, tasks, i + 1));
    });
  });
}

// Running totals are kept wider than float32, which would drift over a long segment.
template <class T, class Total>
void running_sum(const Array& ids, const Array& x, T* out, int64_t segments, bool reverse) {
  const int64_t width = x.columns;
  Scratch scratch;
  const Groups groups(scratch, ids, segments);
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

ffi::Error cumsum(ffi::ThreadPool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
                  int64_t present, int64_t segments, int64_t reverse) {
  const Operands o(args, present);
  const Array &ids = o.ids, &x = o.x, sums = result(*out);
  return guarded([&] {
    auto run = [&](auto* to, auto total) {
      running_sum<std::decay_t<decltype(*to)>, decltype(total)>(ids, x, to, segments, reverse);
    };
    if (x.type == Type::kF32) run(sums.as<float>(), double{});
    else if (x.type == Type::kF64) run(sums.as<double>(), double{});
    else if (x.type == Type::kI32) run(sums.as<int32_t>(), int32_t{});
    else run(sums.as<int64_t>(), int64_t{});
  });
}

ffi::Error check(ffi::BufferR0<ffi::S32> needed, ffi::ResultBufferR0<ffi::S32> zero, int64_t limit,
                 std::string_view message) {
  const int32_t count = *needed.typed_data();
  *zero->typed_data() = 0;
  if (count <= limit) return ffi::Error::Success();
  std::string text(message);
  for (size_t at; (at = text.find("{}")) != text.npos;) text.replace(at, 2, std::to_string(count));
  return {ffi::ErrorCode::kOutOfRange, text};
}

auto with_operands() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs(); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" int jaxops_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }
extern "C" int64_t jaxops_take_scratch_peak() { return Scratch::take_peak(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_reduce, reduce,
                              with_operands()
                                  .RemainingRets()
                                  .Attr<int64_t>("present")
                                  .Attr<int64_t>("op")
                                  .Attr<int64_t>("mean")
                                  .Attr<int64_t>("min")
                                  .Attr<int64_t>("counted")
                                  .Attr<int64_t>("fill"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_broadcast, broadcast,
                              with_operands().Ret<ffi::AnyBuffer>().Attr<int64_t>("present"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_dot, dot,
                              with_operands().Ret<ffi::AnyBuffer>().Attr<int64_t>("present"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_softmax, softmax,
    with_operands().Ret<ffi::AnyBuffer>().Attr<int64_t>("present").Attr<int64_t>("segments"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_spread, spread,
    with_operands().RemainingRets().Attr<int64_t>("present").Attr<int64_t>("ddof").Attr<int64_t>(
        "root"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_cumsum, cumsum,
                              with_operands()
                                  .Ret<ffi::AnyBuffer>()
                                  .Attr<int64_t>("present")
                                  .Attr<int64_t>("segments")
                                  .Attr<int64_t>("reverse"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_check, check,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::BufferR0<ffi::S32>>()
                                  .Ret<ffi::BufferR0<ffi::S32>>()
                                  .Attr<int64_t>("limit")
                                  .Attr<std::string_view>("message"));

#pragma GCC visibility pop

}  // namespace jaxops
