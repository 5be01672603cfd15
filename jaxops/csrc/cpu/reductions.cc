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

// The softmax of x or, given that softmax as `shares`, its Jacobian times x. It works in the
// result's own buffer, so it needs only one table of segments.
void softmax(const Call& call) {
  const Array x = call.operand("x"), shares = call.operand("shares"), rows = call.result(0);
  Scratch scratch;
  Work w;
  w.edges = rows.rows, w.width = rows.columns, w.type = w.out_type = rows.type;
  const UsedSegments used(scratch, call.operand("ids"), call.number("segments"));
  const Table table{scratch.take<char>(used.count, w.width * size_of(w.type)), used.count,
                    used.ids};
  auto into_table = [&, w](Op op, const Array& from) mutable {
    constexpr int64_t kLowest32 = 0xff800000, kLowest64 = -(int64_t{1} << 52);  // -inf
    w.op = op, w.in = from.by({}), w.out = table;
    w.fill = op == Op::kSum ? 0 : w.type == Type::kF64 ? kLowest64 : kLowest32;
    over_segments(call, w);
  };
  const SoftmaxLoops passes = loops(w.type).softmax;
  w.in = table, w.out = rows.by({}), w.other = x.by({}), w.shares = shares.data;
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

const Handler kHandlers[] = {{"reduce", reduce},
                             {"broadcast", broadcast},
                             {"dot", dot},
                             {"softmax", softmax},
                             {"variance", variance}};

}  // namespace
}  // namespace jaxops
