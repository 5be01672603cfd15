// The handlers that run the vector loops of loops.cc. Each turns its call into a Work.
#include "instruction_sets.h"
#include "reduce.h"
#include "used_segments.h"

namespace jaxops {
namespace {

const Loops& loops(Type type) {
  switch (type) {
    case Type::kF16: return JAXOPS_FOR_THIS_CPU(kLoopsF16);
    case Type::kBF16: return JAXOPS_FOR_THIS_CPU(kLoopsBF16);
    case Type::kF32: return JAXOPS_FOR_THIS_CPU(kLoopsF32);
    case Type::kF64: return JAXOPS_FOR_THIS_CPU(kLoopsF64);
    case Type::kI32: return JAXOPS_FOR_THIS_CPU(kLoopsI32);
    default: return JAXOPS_FOR_THIS_CPU(kLoopsI64);
  }
}

// An EdgeContraction that writes `out`. It reads x by source if it has x, and else y by id.
Work contraction(const Call& call, const Array& out) {
  const Array ids = call.operand("ids"), sources = call.operand("sources"), x = call.operand("x");
  const Array in = x.data ? x : call.operand("y");
  const Array weights = call.operand("weights"), winner_weights = call.operand("winner_weights");
  Work w;
  w.edges = ids.rows, w.width = in.columns, w.type = in.type, w.out_type = out.type;
  w.in = in.by(x.data ? sources : ids);
  w.out = out.by(x.data ? ids : sources);
  w.heads = std::max<int64_t>({1, weights.columns, winner_weights.columns});
  w.weights = weights.data, w.winner_weights = winner_weights.data;
  w.winner_x = call.operand("winner_x").by(sources);
  w.winner = call.operand(w.winner_x.data ? "winner_value" : "winner_edge").by(ids);
  return w;
}

void over_edges(const Call& call, const Work& w, EdgeLoop loop) {
  const int64_t tasks = task_count(w.edges * (w.width * size_of(w.type) + 4), w.edges);
  Workers(call).run(tasks, [&](int64_t i) {
    loop(w, part_start(w.edges, tasks, i), part_start(w.edges, tasks, i + 1));
  });
}

void over_segments(const Call& call, const Work& w) {
  Reducer reducer = loops(w.type).reducer(w.op);
  if (w.op == Op::kSum && w.weighs_columns() && loops(w.type).scatter_weighted) {
    reducer.runs = nullptr, reducer.scatter = loops(w.type).scatter_weighted;
  }
  if (w.out.rows > 0) Reduction(w, reducer, Workers(call)).run();
}

Op op_named(std::string_view name) {
  if (name == "sum") return Op::kSum;
  if (name == "prod") return Op::kProd;
  return name == "max_count" ? Op::kMaxCount : name == "max_first" ? Op::kMaxFirst : Op::kMax;
}

void reduce(const Call& call) {
  Work w = contraction(call, call.result(0));
  w.op = op_named(call.text("op")), w.mean = call.number("mean"), w.min = call.number("min");
  w.counted = call.number("counted"), w.fill = call.number("fill");
  (w.mean ? w.counts : w.tallies) = call.result(1).as<int32_t>();
  over_segments(call, w);
}

void broadcast(const Call& call) {
  const Work w = contraction(call, call.result(0));
  over_edges(call, w, loops(w.type).broadcast);
}

void dot(const Call& call) {
  const Array products = call.result(0);
  Work w = contraction(call, products);
  w.other = call.operand("y").by(call.operand("ids")), w.heads = products.columns;
  const Loops& own = loops(w.type);
  const bool by_column = w.weighs_columns() && own.multiply_rows;
  if (w.heads > 0) over_edges(call, w, by_column ? own.multiply_rows : own.dot);
}

// Gives each task whole runs, so that it finishes a segment while its rows are in the cache.
// Returns false if the ids are not sorted, or if one run is so long that the other threads would be
// idle.
bool softmax_by_runs(const Call& call, const Work& w) {
  const auto runs = loops(w.type).softmax.runs;
  if (!runs || w.width > SoftmaxLoops::kWidestRun) return false;
  const int32_t* ids = w.in.index;
  const int64_t tasks = task_count(w.edges * (w.width * size_of(w.type) + 4), w.edges);
  const int64_t most = std::max(w.edges / 8, 2 * w.edges / tasks);
  std::vector<int64_t> starts(tasks + 1, w.edges);
  starts[0] = 0;
  for (int64_t i = 1; i < tasks; ++i) {
    int64_t start = std::max(part_start(w.edges, tasks, i), starts[i - 1]);
    if (const int32_t id = ids[start - 1]; id >= 0 && id < w.in.rows) {  // padding may be cut
      // A search may pass over ids that are out of order. The tasks then find them.
      for (int64_t step = 1 << 30; step > 0; step /= 2) {
        if (start + step <= w.edges && ids[start + step - 1] == id) start += step;
      }
    }
    starts[i] = start;
  }
  for (int64_t i = 0; i < tasks; ++i) {
    if (starts[i + 1] - starts[i] > most) return false;
  }

  std::vector<Extent> extents(tasks);
  std::atomic<bool> sorted = true;
  Workers(call).run(tasks, [&](int64_t i) {
    if (sorted && !runs(w, starts[i], starts[i + 1], &extents[i])) sorted = false;
  });
  for (int64_t i = 0, last = -1; i < tasks; last = std::max(last, extents[i++].last)) {
    if (extents[i].first <= last) return false;
  }
  return sorted;
}

// The softmax of x or, given that softmax as `shares`, its Jacobian times x. For ids in any order
// it takes four passes, in the result's own buffer, so it needs only one table of segments.
void softmax(const Call& call) {
  const Array x = call.operand("x"), shares = call.operand("shares"), rows = call.result(0);
  const Array ids = call.operand("ids");
  Work w;
  w.edges = rows.rows, w.width = rows.columns, w.type = w.out_type = rows.type;
  w.in = {nullptr, call.number("segments"), ids.as<int32_t>()};
  w.out = rows.by({}), w.other = x.by({}), w.shares = shares.data;
  if (softmax_by_runs(call, w)) return;

  Scratch scratch;
  const UsedSegments used(scratch, ids, w.in.rows);
  const Table table{scratch.take<char>(used.count, w.width * size_of(w.type)), used.count,
                    used.ids};
  auto into_table = [&, w](Op op, const Array& from) mutable {
    constexpr int64_t kLowest32 = 0xff800000, kLowest64 = -(int64_t{1} << 52);  // -inf
    w.op = op, w.in = from.by({}), w.out = table;
    w.fill = op == Op::kSum ? 0 : w.type == Type::kF64 ? kLowest64 : kLowest32;
    over_segments(call, w);
  };
  const SoftmaxLoops passes = loops(w.type).softmax;
  w.in = table;
  if (!shares.data) into_table(Op::kMax, x);
  over_edges(call, w, shares.data ? passes.weigh : passes.exponentiate);
  into_table(Op::kSum, rows);
  over_edges(call, w, shares.data ? passes.centre : passes.normalise);
}

// Each thread takes a range of segments, so a segment's rows are always added in row order.
void variance(const Call& call) {
  const Array out = call.result(0), centres = call.result(1), rests = call.result(2);
  const Work w = contraction(call, out);
  Scratch scratch;
  const int64_t segments = w.out.rows;
  const int64_t tasks = task_count(w.edges * w.width * 4, std::min(call.threads(), segments));
  const int64_t most = std::min(w.edges, segments / tasks + 1);  // segments that one task can meet
  int32_t *slots = scratch.take<int32_t>(segments), *counts = call.result(3).as<int32_t>();
  if (!counts) counts = scratch.take<int32_t>(segments);
  std::vector<Moments> own;
  for (int64_t i = 0; i < tasks; ++i) {
    own.push_back({call.number("ddof"), call.number("root") != 0, out.as<float>(),
                   centres.as<float>(), rests.as<float>(), counts, slots,
                   scratch.take<int32_t>(most), scratch.take<float>(most, w.width),
                   scratch.take<double>(most, w.width), scratch.take<double>(most, w.width)});
  }
  Workers(call).run(tasks, [&](int64_t i) {
    loops(w.type).moments(w, own[i], part_start(segments, tasks, i),
                          part_start(segments, tasks, i + 1));
  });
}

// Operands come in their own shapes, since XLA's loop for whatever makes one is several times
// slower with a reshape fused into it. The entries of a batch are independent, so threads share
// them out.
void cumsum(const Call& call) {
  const Array ids = call.operand("ids"), x = call.operand("x"), weights = call.operand("weights");
  if (x.size() == 0) return;
  char* const out = call.result(0).as<char>();
  const int64_t segments = call.number("segments"), reverse = call.number("reverse");
  Work each;
  each.edges = ids.last_axis, each.width = x.size() / ids.size();
  each.heads = weights.data ? weights.size() / ids.size() : 1;
  const int64_t entries = ids.size() / each.edges, bytes = size_of(x.type);
  const int64_t total_bytes = each.width * (x.type == Type::kI32 ? 4 : 8);
  const int64_t tasks = task_count(x.size() * bytes, entries);
  Workers(call).run_allocating(tasks, [&](int64_t task) {
    Work w = each;
    Scratch scratch;
    char* totals = scratch.take<char>(UsedSegments::most(w.edges, segments), total_bytes);
    for (int64_t i = part_start(entries, tasks, task), end = part_start(entries, tasks, task + 1);
         i < end; ++i) {
      const int64_t row = i * w.edges;
      Scratch ranks;
      const UsedSegments used(ranks, {ids.as<int32_t>() + row, w.edges}, segments);
      w.other = {std::memset(totals, 0, used.count * total_bytes), used.count, used.ids};
      w.in.data = x.as<char>() + row * w.width * bytes, w.out.data = out + row * w.width * bytes;
      if (weights.data) w.weights = weights.as<char>() + row * w.heads * bytes;
      loops(x.type).scan(w, reverse);
    }
  });
}

const Handler kHandlers[] = {{"reduce", reduce},   {"broadcast", broadcast}, {"dot", dot},
                             {"softmax", softmax}, {"variance", variance},   {"cumsum", cumsum}};

}  // namespace
}  // namespace jaxops
