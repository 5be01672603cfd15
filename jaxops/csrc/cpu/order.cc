// The handlers that order rows within their segments. Each feature of each segment is a job of
// its own with an exact answer, so results cannot depend on how jobs are shared among threads.
#include "order.h"

#include <utility>

#include "instruction_sets.h"
#include "used_segments.h"

namespace jaxops {
namespace {

const OrderLoops& loops() { return JAXOPS_FOR_THIS_CPU(kOrderLoops); }

// The rows of each segment, in row order. They are listed only if some segment is not one run.
struct Members {
  Members(Workers workers, Scratch& scratch, const int32_t* ids, int64_t rows, int64_t segments)
      : spans(scratch.take<Span>(segments)), segments(segments) {
    std::fill_n(spans, segments, Span{});
    if (loops().find_runs(ids, rows, spans, segments)) return;

    // A counting sort, in which each part of the rows has its own place in every segment.
    const int64_t parts = task_count(rows * 4, std::min(workers.threads(), rows / (4 * segments)));
    int32_t* const tables = scratch.take<int32_t>(parts, segments);
    auto for_rows = [&](auto visit) {
      workers.run(parts, [=](int64_t part) {
        int32_t* const own = tables + part * segments;
        const int64_t end = part_start(rows, parts, part + 1);
        for (int64_t row = part_start(rows, parts, part); row < end; ++row) {
          if (ids[row] >= 0 && ids[row] < segments) visit(own[ids[row]], row);
        }
      });
    };
    std::fill_n(tables, parts * segments, 0);
    for_rows([](int32_t& count, int64_t) { ++count; });
    int32_t listed = 0;
    for (int64_t segment = 0; segment < segments; ++segment) {
      const int32_t first = listed;
      for (int64_t part = 0; part < parts; ++part) {
        const int32_t count = std::exchange(tables[part * segments + segment], listed);
        listed += count;
      }
      spans[segment] = {first, listed - first};
    }
    int32_t* const out = list = scratch.take<int32_t>(listed);
    for_rows([=](int32_t& next, int64_t row) { out[next++] = row; });
  }

  Span* spans;
  int64_t segments;
  int32_t* list = nullptr;
};

// The row at a place that was wanted.
int32_t row_at(const Sort& sort, int64_t place) {
  const int32_t member = sort.span.first + sort.sorted[place];
  return sort.list ? sort.list[member] : member;
}

// A job is numbered segment * width + feature. Its cost is its rows, and `extra` rows more.
// Returns where each task's jobs start, and where the last task's end.
std::vector<int64_t> cut_into_tasks(const Members& m, const Array& x, int64_t extra) {
  const int64_t width = x.columns, jobs = m.segments * width;
  const int64_t cost = x.rows * width + jobs * extra, tasks = task_count(cost * 8, jobs);
  std::vector<int64_t> starts{0};
  int64_t spent = 0, goal = part_start(cost, tasks, 1);
  for (int64_t segment = 0; segment < m.segments; ++segment) {
    const int64_t each = m.spans[segment].size + extra;
    for (; goal < spent + each * width; goal = part_start(cost, tasks, starts.size())) {
      starts.push_back(segment * width + (goal - spent) / each);
    }
    spent += each * width;
  }
  starts.push_back(jobs);
  return starts;
}

// What each segment is asked for: `count` places, which are the first ones unless they are given.
struct Wanted {
  int64_t count;
  const int32_t* places =
      nullptr;  // segments x count, in any order. Nothing about them is trusted.
};

// Sorts each job as far as it is wanted, and hands it to `finish(sort, segment, feature)`.
template <class Finish>
void for_each_job(const Members& m, const Array& x, bool descending, Wanted wanted, int64_t begin,
                  int64_t end, Finish finish) {
  const int64_t width = x.columns, first = begin / width, last = (end - 1) / width;
  int64_t room = 0;
  for (int64_t s = first; s <= last; ++s) room = std::max<int64_t>(room, m.spans[s].size);
  if (!wanted.places && wanted.count <= kMostFirst) room = std::min(room, 2 * kBlock);
  room += kSlack;
  Scratch scratch;
  char* keys = scratch.take<char>(2 * room, size_of(x.type));
  int32_t* members = scratch.take<int32_t>(3 * room + (wanted.places ? wanted.count : 0));
  int32_t* const rising = members + 3 * room;
  Sort sort{};
  sort.rows = x.rows, sort.width = width, sort.list = m.list, sort.descending = descending;
  sort.keys[0] = keys, sort.keys[1] = keys + room * size_of(x.type);
  sort.members[0] = members, sort.members[1] = members + room, sort.sorted = members + 2 * room;

  const SortLoop loop = loops().sort(x.type);
  for (int64_t segment = first; segment <= last; ++segment) {
    const int64_t size = (sort.span = m.spans[segment]).size;
    sort.places = nullptr, sort.count = wanted.places ? size : std::min(wanted.count, size);
    if (wanted.places && size > kHandful) {
      const int32_t* own = wanted.places + segment * wanted.count;
      auto exists = [&](int32_t place) { return place >= 0 && place < size; };
      sort.places = rising,
      sort.count = std::copy_if(own, own + wanted.count, rising, exists) - rising;
      std::sort(rising, rising + sort.count);
    }
    const int64_t stop = std::min(end - segment * width, width);
    for (int64_t feature = segment == first ? begin % width : 0; feature < stop; ++feature) {
      sort.x = x.as<char>() + feature * size_of(x.type);
      if (size == 1) sort.sorted[0] = 0;
      else if (sort.count > 0) loop(sort);
      finish(sort, segment, feature);
    }
  }
}

template <class Finish>
void order(const Call& call, const int32_t* ids, int64_t segments, const Array& x, bool descending,
           Wanted wanted, int64_t extra, Finish finish) {
  if (segments == 0 || x.columns == 0) return;
  Scratch scratch;
  const Members members(Workers(call), scratch, ids, x.rows, segments);
  const std::vector<int64_t> starts = cut_into_tasks(members, x, extra + 4);
  Workers(call).run_allocating(starts.size() - 1, [&](int64_t i) {
    if (starts[i] < starts[i + 1]) {
      for_each_job(members, x, descending, wanted, starts[i], starts[i + 1], finish);
    }
  });
}

void rank(const Call& call) {
  const Array x = call.operand("x");
  int32_t* const ranks = call.result(0).as<int32_t>();
  Scratch scratch;
  const UsedSegments used(scratch, call.operand("ids"), call.number("segments"));
  for (int64_t row = 0; row < x.rows; ++row) {
    if (used.ids[row] < 0 || used.ids[row] >= used.count) {
      std::fill_n(ranks + row * x.columns, x.columns, -1);
    }
  }
  order(call, used.ids, used.count, x, call.number("descending"), {x.rows}, 0,
        [=](const Sort& sort, int64_t, int64_t feature) {
          for (int64_t place = 0; place < sort.span.size; ++place) {
            ranks[row_at(sort, place) * sort.width + feature] = place;
          }
        });
}

// The rows at `count` places of each segment and feature: the first ones, or those of the operand
// `places`. A place that the segment does not have gives -1.
void select_rows(const Call& call) {
  const Array x = call.operand("x"), table = call.result(0);
  const int32_t *ids = call.operand("ids").as<int32_t>(),
                *places = call.operand("places").as<int32_t>();
  const int64_t count = call.number("count");
  order(call, ids, table.rows, x, call.number("descending"), {count, places}, count,
        [=](const Sort& sort, int64_t segment, int64_t feature) {
          int32_t* rows = table.as<int32_t>() + (segment * sort.width + feature) * count;
          if (sort.count == 0) return void(std::fill_n(rows, count, -1));
          if (!places && sort.count == count) {
            for (int64_t i = 0; i < count; ++i) rows[i] = row_at(sort, i);
            return;
          }
          const int64_t found = sort.places ? sort.places[0] : 0;
          for (int64_t i = 0; i < count; ++i) {
            const int64_t place = places ? places[segment * count + i] : i;
            // A branch on `exists` would be mispredicted, so read a valid place and mask it.
            const bool exists = uint64_t(place) < uint64_t(sort.span.size);
            rows[i] = row_at(sort, found + exists * (place - found)) | (exists - 1);
          }
        });
}

const Handler kHandlers[] = {{"rank", rank}, {"select", select_rows}};

}  // namespace
}  // namespace jaxops
