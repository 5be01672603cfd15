// Orders one feature of one segment, stably, in time that is linear in its rows for any values.
//
// Values become integer keys. A few keys are ranked by counting the lower ones. Of more, those far
// from any wanted place are dropped, and the rest are dealt into buckets by their leading bits.
#pragma once

#include "lane_sets.h"
#include "order.h"

namespace jaxops {
namespace {

bool find_runs(const int32_t* ids, int64_t rows, Span* spans, int64_t segments) {
  using V = Vec<int32_t>;
  constexpr int kStep = kLanes<int32_t>;
  int64_t first = 0;
  bool once = true;
  auto end_run = [&](int64_t end) JAXOPS_INLINE {
    if (const int32_t id = ids[first]; id >= 0 && id < segments) {
      once &= spans[id].size == 0;
      spans[id] = {int32_t(first), int32_t(end - first)};
    }
    first = end;
  };
  auto differs = [&](int64_t i)
                     JAXOPS_INLINE { return vector_at<V>(ids + i) != vector_at<V>(ids + i - 1); };
  int64_t row = 1;
  for (; row + 256 <= rows && once; row += 256)
    for_each_set<kStep>(row, row + 256, differs, end_run);
  for (; row <= rows && once; ++row) {
    if (row == rows || ids[row] != ids[row - 1]) end_run(row);
  }
  return once;
}

template <class T>
class Sorter {
 public:
  static void run(const Sort& sort) { Sorter(sort).run(); }

 private:
  using V = Mask<T>;
  using Key = Lane<V>;
  using Offset = std::make_unsigned_t<Key>;
  static constexpr int kStep = kLanes<T>;
  static constexpr Key kHighest = Offset(-1) >> 1, kLowest = ~kHighest;
  static constexpr int64_t kFewValues = 128;  // up to which comparing all pairs beats buckets
  static constexpr int kMostBits = 11;        // so that the buckets' counts stay in the first cache

  // Keys that take the places from `place` on, and lie at `at` in buffer `side`.
  struct Part {
    int64_t at, size, place;
    int side;
    bool whole;  // whether key i is member i, which then is not stored
  };

  explicit Sorter(const Sort& sort) : s_(sort) {}

  JAXOPS_INLINE void run() {
    const int64_t size = s_.span.size, groups = (2 * s_.count + 7) / 8 * 8;
    Part p{0, size, 0, 0, true};
    if (size > kStep / 2 && size <= 2 * kStep) {  // Loops of a fixed length are never mispredicted.
      make_keys(0, size, keys(0), 2 * kStep);
      return order_few(p, 2 * kStep);
    }
    if (!s_.places && s_.count <= kMostFirst && groups + 16 <= size) {
      p.size = keep_lowest(groups), p.whole = false;
    } else {
      make_keys(0, size, keys(0), size);
    }
    if (p.size <= kHandful) order_few(p, p.size);
    else order(p);
  }

  Key* keys(int side) const { return static_cast<Key*>(s_.keys[side]); }
  static V lanes() {
    return build<V>([](int i) JAXOPS_INLINE { return i; });
  }

  // The keys from i on, and beyond the last the highest.
  JAXOPS_INLINE static V padded(const Key* keys, int64_t i, int64_t size) {
    return lanes() < splat<V>(size - i) ? vector_at<V>(keys + i) : splat<V>(kHighest);
  }

  // Keys rise in the order asked for. NaN has the lowest, and both zeros have the same.
  JAXOPS_INLINE static V keys_of(V bits, V flip) {
    if constexpr (std::is_integral_v<T>) return bits ^ flip;
    const V size = bits & kHighest, sign = (bits < 0) ^ flip;
    const V infinity = (V)splat<Vec<T>>(__builtin_inff());
    return size > infinity ? splat<V>(kLowest) : (size ^ sign) - sign;
  }

  // Here and below, vector loops cover `length` keys, of which only `size` count.
  JAXOPS_INLINE void make_keys(int64_t begin, int64_t size, Key* out, int64_t length) const {
    const int64_t first = s_.span.first + begin, width = s_.width;
    const T* in = static_cast<const T*>(s_.x);
    const void* bits = out;
    if (const int32_t* list = s_.list) {
      for (int64_t i = 0; i < size; ++i) {
        __builtin_memcpy(out + i, in + list[first + i] * width, sizeof(T));
      }
    } else if (width > 1 || first + length + kStep > s_.rows) {
      for (int64_t i = 0; i < size; ++i)
        __builtin_memcpy(out + i, in + (first + i) * width, sizeof(T));
    } else {
      bits = in + first;
    }
    const V flip = splat<V>(-Key{s_.descending});
    for (int64_t i = 0; i < length; i += kStep) {
      write<kStep>(out + i, keys_of(vector_at<V>(static_cast<const Key*>(bits) + i), flip));
    }
  }

  // Counts, for each of a few keys, those that come before it.
  JAXOPS_INLINE static void rank(const Key* given, int64_t size, int64_t length, Key* ranks) {
    alignas(64) Key keys[kFewValues];
    for (int64_t i = 0; i < length; i += kStep) write<kStep>(keys + i, padded(given, i, size));
    for (int64_t i = 0; i < length; i += kStep) {
      const V own = vector_at<V>(keys + i);
      // Every earlier key counts unless it is higher, and a later one only if it is lower.
      V before = splat<V>(i), after{};
      for (int64_t j = 0; j < i; j += kStep) {
#pragma GCC unroll 8
        for (int k = 0; k < kStep; ++k) before += splat<V>(keys[j + k]) > own;
      }
#pragma GCC unroll 8
      for (int k = 0; k < kStep; ++k) {
        const V other = splat<V>(keys[i + k]);
        before -= (own > other) | ((own == other) & (lanes() > k));
      }
      for (int64_t j = i + kStep; j < length; j += kStep) {
#pragma GCC unroll 8
        for (int k = 0; k < kStep; ++k) after += own > splat<V>(keys[j + k]);
      }
      write<kStep>(ranks + i, before - after);
    }
  }

  JAXOPS_INLINE void order_few(Part p, int64_t length) const {
    alignas(64) Key ranks[kFewValues];
    rank(keys(p.side) + p.at, p.size, length, ranks);
    const int32_t* members = s_.members[p.side] + p.at;
    int32_t* sorted = s_.sorted + p.place;
    // Writing whole vectors avoids a mispredicted branch. Later parts overwrite the excess.
    for (int64_t i = 0; i < length; i += kStep) {
#pragma GCC unroll 8
      for (int k = 0; k < kStep; ++k) sorted[ranks[i + k]] = p.whole ? i + k : members[i + k];
    }
  }

  // Copies the keys that pass, and their members, which if not given count from `first`. Returns
  // how many. It may write a vector beyond those. `often` says that many keys pass, so that
  // packing whole vectors is faster than a branch for each.
  template <class Test>
  JAXOPS_INLINE static int64_t filter(const Key* keys, const int32_t* members, int64_t first,
                                      int64_t size, Test passes, [[maybe_unused]] bool often,
                                      Key* kept, int32_t* kept_members) {
    int64_t count = 0;
#if defined(__AVX2__)
    if constexpr (kStep == 8) {
      if (often) {
        V numbers = lanes() + Key(first);
        auto pack = [&](int64_t i, uint64_t inside) JAXOPS_INLINE {
          const V next = vector_at<V>(keys + i),
                  own = members ? vector_at<V>(members + i) : numbers;
          const uint64_t set = movemask(passes(next)) & inside;
          const __m256i from = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kPackings.lanes[set]));
          write<8>(kept + count, (V)_mm256_permutevar8x32_epi32((__m256i)next, from));
          write<8>(kept_members + count, (V)_mm256_permutevar8x32_epi32((__m256i)own, from));
          count += __builtin_popcountll(set), numbers += 8;
        };
        int64_t i = 0;
        for (; i + 8 < size; i += 8) pack(i, 255);
        pack(i, 255 >> (i + 8 - size));
        return count;
      }
    }
#endif
    auto test = [&](int64_t i) JAXOPS_INLINE { return passes(vector_at<V>(keys + i)); };
    for_each_set<kStep>(0, size, test, [&](int64_t i) JAXOPS_INLINE {
      kept[count] = keys[i], kept_members[count++] = members ? members[i] : first + i;
    });
    return count;
  }

  // The n-th lowest key, where n = 1 is the minimum. `size` is a whole number of vectors.
  JAXOPS_INLINE static Key nth_lowest(const Key* keys, int64_t size, int64_t n) {
    V found = splat<V>(kLowest);
    for (int64_t i = 0; i < size; i += kStep) {
      const V own = vector_at<V>(keys + i);
      V below{};
      for (int64_t j = 0; j < size; j += kStep) {
#pragma GCC unroll 8
        for (int k = 0; k < kStep; ++k) below -= own > splat<V>(keys[j + k]);
      }
      found = higher(found, below < Key(n) ? own : found);
    }
    return fold(found, higher);
  }

  // Keeps little more than the first `count` keys, in one pass, and returns how many.
  //
  // The keys are dealt in turn to `groups` groups. `count` keys are no higher than the count-th
  // lowest of the groups' minima, so no higher key is wanted.
  int64_t keep_lowest(int64_t groups) const {
    alignas(64) Key block[kBlock + 2 * kMostFirst], minima[2 * kMostFirst];
    Key *kept = keys(0), bound = kHighest;
    int32_t* members = s_.members[0];
    int64_t count = 0;
    for (int64_t begin = 0; begin < s_.span.size; begin += kBlock) {
      if (count > kBlock) {  // Ties, or a period in the keys, can make the bound a poor one.
        Part all{0, count, 0, 0, false};
        order(all);
        for (count = 0; count < s_.count; ++count) {
          make_keys(members[count] = s_.sorted[count], 1, kept + count, 1);
        }
      }
      const int64_t size = lesser(kBlock, s_.span.size - begin), last = (size - 1) / kStep * kStep;
      make_keys(begin, size, block, size);
      write<kStep>(block + last, padded(block, last, size));
      for (int64_t g = kStep; g < groups; g += kStep)
        write<kStep>(block + last + g, splat<V>(kHighest));
      for (int64_t g = 0; g < groups; g += kStep) {
        V lowest = begin ? vector_at<V>(minima + g) : splat<V>(kHighest);
        for (int64_t i = 0; i < size; i += groups)
          lowest = lower(lowest, vector_at<V>(block + i + g));
        write<kStep>(minima + g, lowest);
      }
      const Key before = bound;
      bound = nth_lowest(minima, groups, s_.count);
      // If the bound is unchanged, earlier keys set it, and a stable sort puts later equals last.
      const bool stands = begin > 0 && bound == before;
      if (stands && bound == kLowest) break;
      const V limit = splat<V>(bound - stands);
      auto is_low = [=](V next) JAXOPS_INLINE { return next <= limit; };
      count +=
          filter(block, nullptr, begin, size, is_low, begin == 0, kept + count, members + count);
    }
    return count;
  }

  // The first wanted place from `place` on, or one beyond all.
  int64_t next_wanted(int64_t place) const {
    if (!s_.places) return place < s_.count ? place : s_.span.size;
    const int64_t at = wanted_below(place);
    return at < s_.count ? s_.places[at] : s_.span.size;
  }

  // The last wanted place before `place`. There must be one.
  int64_t last_wanted(int64_t place) const {
    return s_.places ? s_.places[wanted_below(place) - 1] : lesser(place, s_.count) - 1;
  }

  int64_t wanted_below(int64_t place) const {
    int64_t low = 0;
    for (int64_t high = s_.count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (s_.places[middle] < place) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  // Orders a part that holds a wanted place. Each turn of the loop drops a quarter of it or more.
  void order(Part& p) const {
    while (p.size > kHandful) {
      const int64_t from = next_wanted(p.place) - p.place;
      const int64_t to = last_wanted(p.place + p.size) - p.place;
      if (2 * (to - from) < p.size && narrow_by_samples(p, from, to)) continue;
      if (p.size <= kFewValues) break;
      if (!narrow_by_buckets(p, from, to)) return;
    }
    order_few(p, p.size);
  }

  // Keeps the keys from `least` to `most`, which have `before` lower ones. At least a vector
  // of keys must go, so that `filter` stays within the part.
  JAXOPS_INLINE void narrow(Part& p, Key least, Key most, int64_t before) const {
    Key* const own = keys(p.side) + p.at;
    int32_t* const members = s_.members[p.side] + p.at;
    auto is_inside = [=](V next) JAXOPS_INLINE { return (next >= least) & (next <= most); };
    const int64_t kept = p.whole ? filter(own, nullptr, 0, p.size, is_inside, true, own, members)
                                 : filter(own, members, 0, p.size, is_inside, true, own, members);
    p = {p.at, kept, p.place + before, p.side, false};
  }

  // Finds the places of some of the keys, and keeps what lies between the two that enclose places
  // `from` to `to`. Returns false, having changed nothing, if that would gain little.
  JAXOPS_INLINE bool narrow_by_samples(Part& p, int64_t from, int64_t to) const {
    const Key* own = keys(p.side) + p.at;
    const int64_t gap = p.size / (2 * kStep);
    const V samples[2] = {build<V>([&](int i) JAXOPS_INLINE { return own[i * gap]; }),
                          build<V>([&](int i) JAXOPS_INLINE { return own[(kStep + i) * gap]; })};
    V below[2] = {};
#pragma GCC unroll 4
    for (int64_t i = 0; i < p.size; ++i) {
      const V key = splat<V>(own[i]);
      below[0] -= samples[0] > key, below[1] -= samples[1] > key;
    }
    V least = splat<V>(kLowest), most = splat<V>(kHighest), begin{}, end = splat<V>(p.size);
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const V is_low = below[i] <= Key(from), is_high = below[i] > Key(to);
      least = higher(least, is_low ? samples[i] : least);
      begin = higher(begin, is_low & below[i]);
      most = lower(most, is_high ? samples[i] - 1 : most);
      end = lower(end, is_high ? below[i] : end);
    }
    const int64_t before = fold(begin, higher);
    if (4 * (fold(end, lower) - before) > 3 * p.size) return false;
    narrow(p, fold(least, higher), fold(most, lower), before);
    return true;
  }

  // As narrow_by_samples, but by a histogram, which takes linear time on any input. Returns false
  // if it ordered the whole part instead. Each level of calls uses up at least 4 bits of the keys.
  JAXOPS_APART bool narrow_by_buckets(Part& p, int64_t from, int64_t to) const {
    const Key* own = keys(p.side) + p.at;
    const int64_t size = p.size;
    V lows = vector_at<V>(own + size - kStep), highs = lows;
    for (int64_t i = 0; i + kStep <= size; i += kStep) {
      lows = lower(lows, vector_at<V>(own + i)), highs = higher(highs, vector_at<V>(own + i));
    }
    const Offset lowest = fold(lows, lower), range = fold(highs, higher) - lowest;
    if (range == 0) {
      const int32_t* members = s_.members[p.side] + p.at;
      for (int64_t i = 0; i < size; ++i) s_.sorted[p.place + i] = p.whole ? i : members[i];
      return false;
    }

    const int bits = lesser(higher(width_of(size) - 3, 4), kMostBits);
    const int shift = higher(width_of(range) - bits, 0), buckets = (range >> shift) + 1;
    auto bucket = [=](Key key) JAXOPS_INLINE { return (Offset(key) - lowest) >> shift; };
    int32_t starts[(1 << kMostBits) + 1];
    __builtin_memset(starts, 0, (buckets + 1) * sizeof *starts);
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; ++i) ++starts[bucket(own[i]) + 1];
    int low = 0, high = 0;
    for (int b = 0, total = 0; b < buckets; ++b) {
      starts[b + 1] = total += starts[b + 1];
      low += total <= from, high += total <= to;
    }
    if (2 * int64_t{starts[high + 1] - starts[low]} > size) {
      deal(p, bucket, starts, buckets);
      return false;
    }
    const Offset reach = (Offset(high) << shift) | ((Offset{1} << shift) - 1);
    narrow(p, lowest + (Offset(low) << shift), lowest + (reach < range ? reach : range),
           starts[low]);
    return true;
  }

  // Moves the keys to their buckets in the other buffer, and orders those that are wanted.
  template <class Bucket>
  JAXOPS_INLINE void deal(Part p, Bucket bucket, int32_t* starts, int buckets) const {
    const Key* own = keys(p.side) + p.at;
    const int32_t* members = s_.members[p.side] + p.at;
    Key* dealt = keys(!p.side) + p.at;
    int32_t* dealt_members = s_.members[!p.side] + p.at;
    for (int64_t i = 0; i < p.size; ++i) {
      const Key key = own[i];
      const int32_t to = starts[bucket(key)]++;
      dealt[to] = key, dealt_members[to] = p.whole ? i : members[i];
    }
    const int32_t* ends = starts;
    int64_t begin = 0;
    for (int b = 0; b < buckets; begin = ends[b++]) {
      while (b + 1 < buckets && ends[b + 1] - begin <= 2 * kStep) ++b;  // one call for small ones
      if (ends[b] > begin && next_wanted(p.place + begin) < p.place + ends[b]) {
        Part part{p.at + begin, ends[b] - begin, p.place + begin, !p.side, false};
        order(part);
      }
    }
  }

  static int width_of(uint64_t number) { return 64 - __builtin_clzll(number); }

  const Sort& s_;
};

SortLoop sort_for(Type type) {
  switch (type) {
    case Type::kF32: return Sorter<float>::run;
    case Type::kF64: return Sorter<double>::run;
    case Type::kI32: return Sorter<int32_t>::run;
    default: return Sorter<int64_t>::run;
  }
}

}  // namespace
}  // namespace jaxops
