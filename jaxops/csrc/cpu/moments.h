// Sums of deviations and of their squares, in one pass over rows in any order.
//
// Deviations are from the segment's first row and in double precision, which leaves digits to spare
// for float32 however far that row lies from the mean.
#pragma once

#include "edges.h"

namespace jaxops {
namespace {

JAXOPS_INLINE inline Vec<double> square_root(Vec<double> v) {
#if defined(__AVX2__)
  return _mm256_sqrt_pd(v);
#else
  return build<Vec<double>>([&](int i) JAXOPS_INLINE { return __builtin_sqrt(v[i]); });
#endif
}

// Takes the segments in [low, high).
template <class T>
void moments(const Work& work, const Moments& to, int64_t low, int64_t high) {
  using Doubles = Vec<double>;
  using Singles = typename VectorOf<float, kLanes<double>>::type;
  const Work w = work;
  const Moments m = to;
  auto doubles = [](Singles v) JAXOPS_INLINE { return __builtin_convertvector(v, Doubles); };
  auto floats = [](Doubles v) JAXOPS_INLINE { return __builtin_convertvector(v, Singles); };
  auto for_cells = [&](int64_t id, int64_t slot, auto body) JAXOPS_INLINE {
    for_tiles<double, 1>(0, w.width, [&](auto tile, int64_t column) JAXOPS_INLINE {
      body(tile, column, id * w.width + column, slot * w.width + column);
    });
  };

  __builtin_memset(m.counts + low, 0, (high - low) * sizeof *m.counts);
  int64_t used = 0;
  for (int64_t e = 0; e < w.edges; ++e) {
    const int64_t id = w.out.index[e];
    if (id < low || id >= high) continue;
    const T* in = cell<T>(w, w.in, e, 0);
    const bool is_first = m.counts[id]++ == 0;
    if (is_first) m.owners[used] = id, m.slots[id] = used++;
    for_cells(id, m.slots[id], [&](auto tile, int64_t column, int64_t, int64_t at) JAXOPS_INLINE {
      constexpr int kValid = tile.valid;
      const Vec<T> given = load<kValid>(in + column);
      const Singles x = build<Singles>([&](int i) JAXOPS_INLINE { return given[i]; });
      if (is_first) write<kValid>(m.firsts + at, x);
      const Doubles d = doubles(x) - doubles(read<Singles, kValid>(m.firsts + at));
      write<kValid>(m.sums + at, is_first ? d : d + read<Doubles, kValid>(m.sums + at));
      write<kValid>(m.squares + at, is_first ? d : d * d + read<Doubles, kValid>(m.squares + at));
    });
  }

  float* const tables[] = {m.variances, m.centres, m.rests};
  for (float* table : tables) {
    if (table && used < high - low)
      __builtin_memset(table + low * w.width, 0, (high - low) * w.width * 4);
  }
  for (int64_t slot = 0; slot < used; ++slot) {
    const int64_t rows = m.counts[m.owners[slot]], freedom = rows - m.ddof;
    const double share = 1.0 / rows, scale = 1.0 / freedom;
    for_cells(m.owners[slot], slot, [&](auto tile, int64_t, int64_t out, int64_t at) JAXOPS_INLINE {
      constexpr int kValid = tile.valid;
      const Doubles sum = read<Doubles, kValid>(m.sums + at), shift = sum * share;
      const Doubles squares = read<Doubles, kValid>(m.squares + at) - sum * shift;
      const Doubles variance = keep(~(squares < 0), squares * scale);
      const Doubles result = m.root ? square_root(variance) : variance;
      write<kValid>(m.variances + out, freedom > 0 ? floats(result) : Singles{});
      if (!m.centres) return;
      const Doubles first = doubles(read<Singles, kValid>(m.firsts + at));
      const Singles centre = floats(first + shift);
      write<kValid>(m.centres + out, centre);
      write<kValid>(m.rests + out, floats(first - doubles(centre) + shift));
    });
  }
}

}  // namespace
}  // namespace jaxops
