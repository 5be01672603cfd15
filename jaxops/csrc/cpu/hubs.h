// Keeps a floating-point scatter-add accurate for hubs: segments with thousands of edges.
//
// Adding n float32 terms in turn can be off by n * 3e-8. So whenever a segment has gained some
// 1,500 edges, its partial sum is flushed: added to a spare row, and restarted from zero. A sample
// of the ids says when, so the scatter loops do no work for it.
#pragma once

#include <cstdint>
#include <vector>

namespace jaxops {

// Before `edge`, the partial sum of `segment` moves into row `spare` of the spare rows.
struct Flush {
  int64_t edge;
  int32_t segment, spare;
};

struct Hubs {
  // One id in kStride is sampled, and a segment is flushed at every kHits-th of its samples. The
  // chance that 10,000 of its edges go by without a flush is under 1e-6.
  static constexpr int64_t kStride = 512, kHits = 3;

  Hubs() = default;

  // Plans the flushes for edges [begin, end). They depend on nothing but the ids.
  Hubs(const int32_t* ids, int64_t begin, int64_t end, int64_t num_segments) {
    const int64_t samples = (end - begin) / kStride;
    if (samples < 2 * kHits) return;
    struct Entry {
      int32_t segment = -1, hits = 0, spare = -1;
    };
    const int bits = 64 - __builtin_clzll(samples) + 1;
    std::vector<Entry> table(size_t{1} << bits);  // open addressing, at most half full
    // Each stride is sampled at a pseudo-random place, so that periodic ids cannot hide a hub.
    auto sampled = [&](uint64_t i) { return begin + i * kStride + mix(mix(i)) % kStride; };
    for (int64_t i = 0; i < samples; ++i) {
      if (i + 16 < samples) __builtin_prefetch(ids + sampled(i + 16));
      const int32_t id = ids[sampled(i)];
      if (id < 0 || id >= num_segments) continue;
      size_t at = mix(id) & (table.size() - 1);
      while (table[at].segment >= 0 && table[at].segment != id) at = (at + 1) & (table.size() - 1);
      Entry& entry = table[at];
      entry.segment = id;
      if (++entry.hits % kHits != 0) continue;
      if (entry.spare < 0) entry.spare = segments.size(), segments.push_back(id);
      flushes.push_back({static_cast<int64_t>(sampled(i)), id, entry.spare});
    }
  }

  std::vector<Flush> flushes;     // in the order of their edges
  std::vector<int32_t> segments;  // the one that each spare row belongs to

 private:
  static uint64_t mix(uint64_t value) {
    value = (value + 1) * 0x9e3779b97f4a7c15;
    return value ^ value >> 32;
  }
};

}  // namespace jaxops
