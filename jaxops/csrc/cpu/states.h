// A reduction's partial result in registers, and in rows of memory.
#pragma once

#include <limits>

#include "edges.h"

namespace jaxops {
namespace {

template <class T, Op kOp>
struct State {
  using A = Acc<T>;
  using V = Vec<T>;
  using M = Mask<T>;
  static constexpr bool kIsMax = kOp != Op::kSum && kOp != Op::kProd;
  static constexpr bool kTallies = kOp == Op::kMaxCount || kOp == Op::kMaxFirst;
  // How many states a loop can hold in registers.
  static constexpr int kTile = lesser(kMostVectors<T>, kOp == Op::kProd ? 1 : kTallies ? 4 : 8);

  V value;
  M tally;

  // A min is a max of values with these bits inverted. In memory, values are as they came.
  JAXOPS_INLINE static M flip_of(const Work& w) {
    if (!w.min) return M{};
    return std::is_integral_v<A> ? ~M{} : (M)(-V{});
  }
  JAXOPS_INLINE static V flipped(V v, M flip) { return kIsMax ? (V)((M)v ^ flip) : v; }

  JAXOPS_INLINE static State identity() {
    using Limits = std::numeric_limits<A>;
    constexpr A kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
    return {splat<V>(kIsMax ? kLowest : A{kOp == Op::kProd}),
            splat<M>(kOp == Op::kMaxFirst ? INT32_MAX : 0)};
  }

  JAXOPS_INLINE static State of_edge(V value, M edge, M flip) {
    return {flipped(value, flip), kOp == Op::kMaxFirst ? edge : splat<M>(1)};
  }

  JAXOPS_INLINE void add(State other) {
    if constexpr (kOp == Op::kSum) {
      value += other.value;
    } else if constexpr (kOp == Op::kProd) {
      value *= other.value;
    } else {
      // The comparison keeps a NaN that is already here, and a lane of all ones is a NaN.
      const M arrives_nan = other.value != other.value;
      const V best = (V)((M)(other.value > value ? other.value : value) | arrives_nan);
      const M stays = (value == best) | (value != value);
      const M joins = (other.value == best) | arrives_nan;
      if constexpr (kOp == Op::kMaxCount) tally = (tally & stays) + (other.tally & joins);
      if constexpr (kOp == Op::kMaxFirst) {
        const M mine = (tally | ~stays) & INT32_MAX, theirs = (other.tally | ~joins) & INT32_MAX;
        tally = mine < theirs ? mine : theirs;
      }
      value = best;
    }
  }

  // Leaves the combination of all lanes in lane 0.
  template <int kBy = kLanes<T> / 2>
  JAXOPS_INLINE void fold() {
    add({rotate<kBy>(value), rotate<kBy>(tally)});
    if constexpr (kBy > 1) fold<kBy / 2>();
  }

  template <int kValid>
  JAXOPS_INLINE static State load_from(Partials p, int64_t at, M flip) {
    State state{flipped(load<kValid>(static_cast<A*>(p.values) + at), flip), M{}};
    if constexpr (kTallies) state.tally = load_tally<T, kValid>(p.tallies + at);
    return state;
  }

  template <int kValid>
  JAXOPS_INLINE void store_to(Partials p, int64_t at, M flip) const {
    store<kValid>(static_cast<A*>(p.values) + at, flipped(value, flip));
    if constexpr (kTallies) store_tally<T, kValid>(p.tallies + at, tally);
  }

  // Combines this, as the later of the two, into memory.
  template <int kValid>
  JAXOPS_INLINE void add_to(Partials p, int64_t at, M flip) const {
    State earlier = load_from<kValid>(p, at, flip);
    earlier.add(*this);
    earlier.template store_to<kValid>(p, at, flip);
  }
};

template <class A, Op kOp>
void clear(const Work& w, Partials p, int64_t row, int64_t count) {
  using S = State<A, kOp>;
  const auto flip = S::flip_of(w);
  for_tiles<A, 1>(row * w.width, (row + count) * w.width, [&](auto tile, int64_t at) JAXOPS_INLINE {
    S::identity().template store_to<tile.valid>(p, at, flip);
  });
  if (p.counts) __builtin_memset(p.counts + row, 0, count * sizeof *p.counts);
}

template <class A, Op kOp>
void merge(const Work& w, Partials into, int64_t to, Partials p, int64_t row, int64_t count) {
  using S = State<A, kOp>;
  const auto flip = S::flip_of(w);
  const int64_t source = row * w.width, target = to * w.width;
  for_tiles<A, 1>(0, count * w.width, [&](auto tile, int64_t at) JAXOPS_INLINE {
    const S later = S::template load_from<tile.valid>(p, source + at, flip);
    later.template add_to<tile.valid>(into, target + at, flip);
  });
  for (int64_t i = 0; p.counts && i < count; ++i) into.counts[to + i] += p.counts[row + i];
}

// Writes the `cells` results from `at` on, given by value(tile, offset), in the result's type.
template <class A, class Value>
JAXOPS_INLINE inline void write_results(const Work& w, int64_t at, int64_t cells, Value value) {
  auto as = [&](auto type) JAXOPS_INLINE {
    auto* out = static_cast<decltype(type)*>(w.out.data) + at;
    for_tiles<A, 1>(0, cells, [&](auto tile, int64_t i) JAXOPS_INLINE {
      store<tile.valid>(out + i, value(tile, i));
    });
  };
  if constexpr (std::is_same_v<A, float>) {
    if (w.out_type == Type::kF16) return as(F16{});
    if (w.out_type == Type::kBF16) return as(BF16{});
  }
  as(A{});
}

template <class A>
JAXOPS_INLINE inline Vec<A> fill_of(const Work& w) {
  A fill;
  __builtin_memcpy(&fill, &w.fill, sizeof fill);
  return splat<Vec<A>>(fill);
}

template <class A>
void finish_empty(const Work& w, int64_t segment, int64_t count) {
  const Vec<A> fill = fill_of<A>(w);
  const int64_t at = segment * w.width, cells = count * w.width;
  write_results<A>(w, at, cells, [&](auto, int64_t) JAXOPS_INLINE { return fill; });
  if (w.tallies) __builtin_memset(w.tallies + at, w.op == Op::kMaxFirst ? -1 : 0, cells * 4);
  if (w.counts) __builtin_memset(w.counts + segment, 0, count * 4);
}

// Writes the results of `count` segments that each have `edges` edges.
template <class A>
void finish_filled(const Work& w, int64_t segment, Partials p, int64_t row, int64_t count,
                   int64_t edges) {
  const int64_t at = segment * w.width, cells = count * w.width;
  const A* values = static_cast<A*>(p.values) + row * w.width;
  const bool in_place = p.values == w.out.data, mean = w.mean;
  if (mean || !in_place) {
    write_results<A>(w, at, cells, [&](auto tile, int64_t i) JAXOPS_INLINE {
      const Vec<A> v = load<tile.valid>(values + i);
      if constexpr (std::is_integral_v<A>) return v;
      else return mean ? v / splat<Vec<A>>(edges) : v;
    });
  }
  if (w.tallies && p.tallies != w.tallies) {
    __builtin_memcpy(w.tallies + at, p.tallies + row * w.width, cells * 4);
  }
  if (w.counts) w.counts[segment] = edges;
}

template <class A>
void finish(const Work& w, int64_t segment, Partials p, int64_t row, int64_t count) {
  if (!w.counted) return finish_filled<A>(w, segment, p, row, count, 0);
  const bool only_fills = p.values == w.out.data && !w.mean;
  for (int64_t i = 0, next; i < count; i = next) {
    const int64_t edges = p.counts[row + i];
    for (next = i + 1; edges == 0 && next < count && p.counts[row + next] == 0;) ++next;
    if (edges == 0) finish_empty<A>(w, segment + i, next - i);
    else if (!only_fills) finish_filled<A>(w, segment + i, p, row + i, 1, edges);
  }
}

}  // namespace
}  // namespace jaxops
