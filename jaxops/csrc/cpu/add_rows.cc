// The handler that adds a chunk's rows into a table, in place.
//
// Rows with the same id are summed first, so a hub takes one addition for each chunk.
#include "tasks.h"
#include "vectors.h"

namespace jaxops {
namespace {

constexpr int32_t kEnd = -1;

// The edges with each id, as linked lists. `directory` has kEnd for each row of the table, before
// and after. In between it holds the last edge so far with that id.
struct Chains {
  Chains(const int32_t* ids, int32_t edges, const Array& directory, Scratch& scratch)
      : next(scratch.take<int32_t>(edges)), heads(scratch.take<int32_t>(edges)) {
    int32_t* lasts = directory.as<int32_t>();
    const int64_t segments = directory.rows;
    for (int32_t edge = 0; edge < edges; ++edge) {
      prefetch<4>(lasts, int64_t{4} * ids[lesser(edge + int64_t{16}, edges - 1)]);
      const int32_t id = ids[edge];
      if (id < 0 || id >= segments) continue;
      const int32_t last = std::exchange(lasts[id], edge);
      const bool is_head = last < 0 || last >= edge;
      *(is_head ? heads + count : next + last) = edge;
      count += is_head;
      next[edge] = kEnd;
    }
    for (int64_t i = 0; i < count; ++i) lasts[ids[heads[i]]] = kEnd;
  }

  int32_t *next, *heads;
  int64_t count = 0;
};

// Adds the rows of the chain that starts at `head` to `out`, in pieces that bound the rounding.
template <class T>
void add_chain(T* out, const T* rows, int64_t width, int32_t head, const int32_t* next) {
  constexpr int kPiece = 256;
  for_tiles<T, 4, true>(0, width, [&](auto tile, int64_t column) JAXOPS_INLINE {
    constexpr int kValid = tile.valid, kCount = tile.count;
    Vec<T> sums[kCount] = {};
    for (int32_t edge = head; edge != kEnd;) {
      Vec<T> piece[kCount] = {};
      for (int taken = 0; taken < kPiece && edge != kEnd; ++taken, edge = next[edge]) {
        const T* row = rows + edge * width + column;
        unrolled<kCount>([&](int i) JAXOPS_INLINE { piece[i] += load<kValid>(row + i * kValid); });
      }
      unrolled<kCount>([&](int i) JAXOPS_INLINE { sums[i] += piece[i]; });
    }
    unrolled<kCount>([&](int i) JAXOPS_INLINE {
      T* to = out + column + i * kValid;
      store<kValid>(to, load<kValid>(to) + sums[i]);
    });
  });
}

template <class T>
void add_all(const Call& call, const Array& table, const Array& rows, const int32_t* ids) {
  constexpr int64_t kAhead = 16;
  const int64_t width = rows.columns, bytes = width * sizeof(T);
  Scratch scratch;
  const Chains chains(ids, rows.rows, call.result(1), scratch);
  const int64_t tasks = task_count(rows.rows * bytes, chains.count);
  Workers(call).run(tasks, [&](int64_t task) {
    const int64_t end = part_start(chains.count, tasks, task + 1);
    for (int64_t i = part_start(chains.count, tasks, task); i < end; ++i) {
      const int64_t later = ids[chains.heads[lesser(i + kAhead, end - 1)]] * bytes;
      for (int64_t at = 0; at < lesser(bytes, 256); at += 64) prefetch<64>(table.data, later + at);
      const int32_t head = chains.heads[i];
      add_chain(table.as<T>() + ids[head] * width, rows.as<T>(), width, head, chains.next);
    }
  });
}

// The results are the buffers of the operands `table` and `directory`.
void add_rows(const Call& call) {
  const Array table = call.result(0), rows = call.operand("rows");
  if (rows.rows == 0) return;
  const auto add = table.type == Type::kF64 ? add_all<double> : add_all<float>;
  add(call, table, rows, call.operand("ids").as<int32_t>());
}

const Handler kAddRows("add_rows", add_rows);

}  // namespace
}  // namespace jaxops
