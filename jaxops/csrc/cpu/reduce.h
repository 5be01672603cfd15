// Splits a reduction into tasks. Which edges are combined in which order depends on the shapes and
// the ids alone, never on the number of threads.
#pragma once

#include "hubs.h"
#include "tasks.h"

namespace jaxops {

class Reduction {
 public:
  Reduction(const Work& work, Reducer loops, Workers workers)
      : w_(work),
        loops_(loops),
        workers_(workers),
        value_bytes_(std::max<int64_t>(4, size_of(work.type))),
        row_bytes_(work.width * value_bytes_ + 4) {}

  // Tries the ids as sorted runs, and scatters if they turn out not to be. No hint is trusted.
  void run() {
    if (w_.winner.data || !loops_.runs || !by_runs()) by_scatter();
  }

 private:
  static constexpr int64_t kFewestEdges = 32;  // of a chunk

  // streams.h gains up to a third on rows of 200 or more columns that come from memory. Its work
  // for each run makes it slower on short runs, and half as fast on rows that stay in the cache.
  bool suits_streams() const {
    const int64_t bytes = w_.edges * w_.width * size_of(w_.type);
    return loops_.streams && !w_.in.index && w_.width >= 64 &&
           w_.edges >= 2 * kStreams * kFewestEdges && bytes >= (24 << 20) &&
           bytes / w_.out.rows >= 4096;
  }

  // Cuts the edges, not the segments, into equal chunks, so that one giant segment uses every core.
  bool by_runs() {
    const bool streams = suits_streams();
    const int64_t each = streams ? kStreams : 1;
    const int64_t tasks =
        task_count((w_.edges + w_.out.rows) * row_bytes_, w_.edges / (each * kFewestEdges));
    const int64_t count = each * tasks;
    // A chunk's rows, and enough more to keep the next chunk's off their cache lines.
    const int64_t pitch = Chunk::kRows + (count > 1 ? 128 / row_bytes_ : 0);
    Scratch scratch;
    const Partials rows = allocate(scratch, count * pitch, true);
    Chunk* chunks = scratch.take<Chunk>(count);
    for (int64_t i = count - 1, next = w_.out.rows; i >= 0; next = chunks[i--].first) {
      const int64_t begin = part_start(w_.edges, count, i),
                    end = part_start(w_.edges, count, i + 1);
      chunks[i] = {begin, end, i == 0 ? 0 : first_segment(begin, end, next), next,
                   from(rows, i * pitch)};
      if (chunks[i].first > next) return false;
    }

    std::atomic<bool> sorted = true;
    workers_.run(tasks, [&](int64_t task) {
      if (!sorted) return;
      const Chunk* own = chunks + task * each;
      for (int64_t i = 0; i < each; ++i) loops_.clear(w_, own[i].rows, Chunk::kFirst, 2);
      if (!(streams ? loops_.streams : loops_.runs)(w_, own)) sorted = false;
    });
    if (!sorted) return false;

    // A segment that spans chunks is the last of one, then the first of one or more.
    for (int64_t i = 0, open = 0; i < count && chunks[i].first < w_.out.rows; ++i) {
      if (i > 0) loops_.merge(w_, rows, open, rows, i * pitch, 1);
      if (chunks[i].last == chunks[i].first) continue;
      loops_.finish(w_, chunks[i].first, rows, open, 1);
      open = i * pitch + Chunk::kLast;
    }
    return true;
  }

  // Where segments are few, slabs of edges each get a table of their own, and the tables are merged
  // in order. Threads beyond that share a slab, each taking the edges of one range of segments.
  void by_scatter() {
    const int64_t segments = w_.out.rows, table_bytes = segments * row_bytes_;
    const int64_t tasks = task_count(w_.edges * row_bytes_, w_.edges);
    // A scatter is slow for its bytes, so a second thread gains from 8,192 edges on.
    const int64_t wanted = std::max<int64_t>(tasks, w_.edges >= 8192 ? 2 : 1);
    // A slab must have enough edges to repay clearing and merging its table. The second repays
    // most.
    const int64_t repaid =
        std::max<int64_t>(w_.edges / (4 * segments), w_.edges >= 2 * segments ? 2 : 1);
    // Where the order of the edges cannot change a bit, one slab for each thread is enough.
    const bool is_exact = !w_.rounds() && w_.op != Op::kProd;
    const int64_t most = std::min({wanted, repaid, is_exact ? 2 * workers_.threads() - 1 : wanted});
    int64_t slabs = 1;
    while (table_bytes <= 4 << 20 && 2 * slabs <= most) slabs *= 2;
    const int64_t sharing = (std::min(workers_.threads(), tasks) + slabs - 1) / slabs;
    // Sharing a slab makes each thread filter all its edges, and fetch the rows beside its own.
    // That costs more than adding a narrow row to a table in the cache, so one thread takes those
    // slabs.
    const bool has_few = sharing < 4;
    const bool is_light = !w_.in.index && !w_.winner.data && w_.width <= (has_few ? 32 : 16) &&
                          table_bytes <= (!has_few         ? 4
                                          : w_.width <= 16 ? 12
                                                           : 24)
                                             << 20;
    const std::vector<int64_t> bounds = balanced_ranges(is_light ? 1 : sharing);
    const int64_t ranges = bounds.size() - 1;

    Scratch scratch;
    std::vector<Partials> tables(slabs);
    const bool in_place = size_of(w_.out_type) == value_bytes_;
    for (int64_t i = in_place; i < slabs; ++i) tables[i] = allocate(scratch, segments, w_.counted);
    if (in_place) {
      tables[0] = {w_.out.data, w_.tallies, w_.counted ? scratch.take<int32_t>(segments) : nullptr};
    }

    auto start = [&](int64_t slab) { return part_start(w_.edges, slabs, slab); };
    std::vector<Hubs> hubs(slabs);
    std::vector<Partials> spares(slabs);
    auto find_hubs = [&](int64_t i) {
      hubs[i] = Hubs(w_.out.index, start(i), start(i + 1), segments);
    };
    if (w_.rounds() && w_.edges >= 1 << 19) workers_.run_allocating(slabs, find_hubs);
    else if (w_.rounds())
      for (int64_t i = 0; i < slabs; ++i) find_hubs(i);  // too little to share
    for (int64_t i = 0; i < slabs; ++i) {
      if (const int64_t rows = hubs[i].segments.size()) spares[i] = allocate(scratch, rows, false);
    }

    workers_.run(slabs * ranges, [&](int64_t task) {
      const int64_t slab = task / ranges, range = task % ranges;
      scatter(tables[slab], hubs[slab], spares[slab], start(slab), start(slab + 1), bounds[range],
              bounds[range + 1]);
    });
    if (in_place && slabs == 1 && !w_.counted) return;
    const int64_t parts = task_count(slabs * table_bytes, segments);
    workers_.run(parts, [&](int64_t part) {
      const int64_t low = part_start(segments, parts, part);
      const int64_t count = part_start(segments, parts, part + 1) - low;
      for (int64_t i = 1; i < slabs; ++i) loops_.merge(w_, tables[0], low, tables[i], low, count);
      loops_.finish(w_, low, tables[0], low, count);
    });
  }

  // Reduces those of edges [begin, end) whose segment is in [low, high) into `table`.
  void scatter(Partials table, const Hubs& hubs, Partials spares, int64_t begin, int64_t end,
               int64_t low, int64_t high) const {
    auto is_mine = [&](int64_t segment) { return low <= segment && segment < high; };
    const Partials sums{table.values};  // counts are exact, and stay where they are
    loops_.clear(w_, table, low, high - low);
    for (size_t i = 0; i < hubs.segments.size(); ++i) {
      if (is_mine(hubs.segments[i])) loops_.clear(w_, spares, i, 1);
    }
    for (const Flush& flush : hubs.flushes) {
      if (!is_mine(flush.segment)) continue;
      loops_.scatter(w_, table, begin, flush.edge, low, high);
      loops_.merge(w_, spares, flush.spare, sums, flush.segment, 1);
      loops_.clear(w_, sums, flush.segment, 1);
      begin = flush.edge;
    }
    loops_.scatter(w_, table, begin, end, low, high);
    for (size_t i = 0; i < hubs.segments.size(); ++i) {
      if (is_mine(hubs.segments[i])) loops_.merge(w_, sums, hubs.segments[i], spares, i, 1);
    }
  }

  // Bounds of ranges of segments that hold about equally many edges, judging by a sample.
  std::vector<int64_t> balanced_ranges(int64_t count) const {
    std::vector<int64_t> sample, bounds{0};
    for (int64_t i = 0, size = 256 * (count - 1); i < size; ++i) {
      const int64_t id = w_.out.index[part_start(w_.edges, size, i)];
      if (is_segment(id)) sample.push_back(id);
    }
    std::sort(sample.begin(), sample.end());
    for (int64_t i = 1; i < count && !sample.empty(); ++i) {
      bounds.push_back(sample[part_start(sample.size(), count, i)]);
    }
    bounds.push_back(w_.out.rows);
    return bounds;
  }

  bool is_segment(int64_t id) const { return id >= 0 && id < w_.out.rows; }

  int64_t first_segment(int64_t begin, int64_t end, int64_t otherwise) const {
    for (int64_t e = begin; e < end; ++e) {
      const bool has_source = !w_.in.index || (w_.in.index[e] >= 0 && w_.in.index[e] < w_.in.rows);
      if (has_source && is_segment(w_.out.index[e])) return w_.out.index[e];
    }
    return otherwise;
  }

  Partials allocate(Scratch& scratch, int64_t rows, bool counted) const {
    return {scratch.take<char>(rows, w_.width * value_bytes_),
            w_.tallies ? scratch.take<int32_t>(rows, w_.width) : nullptr,
            counted ? scratch.take<int32_t>(rows) : nullptr};
  }

  Partials from(Partials p, int64_t row) const {
    return {static_cast<char*>(p.values) + row * w_.width * value_bytes_,
            p.tallies ? p.tallies + row * w_.width : nullptr, p.counts + row};
  }

  const Work& w_;
  const Reducer loops_;
  Workers workers_;
  const int64_t value_bytes_, row_bytes_;
};

}  // namespace jaxops
