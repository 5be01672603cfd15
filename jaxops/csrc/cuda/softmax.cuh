// Turns the totals in `out` into a softmax, or its Jacobian times x, on ids that are sorted.
//
// The launch that finds the totals also writes the rows of the runs within its tile, while those
// are still in the cache. The two runs that it left in `carry` get theirs from a second launch,
// after join.cuh.

JAXOPS_INLINE void write_softmax(const Arguments& a, const Lane& own) {
  const int64 start = int64(own.group(a)) * kRows;
  const Label* carried = labels_of(a, own) + 2 * int64(own.tile);
  const int first = a.carry ? carried[0].target : -1, last = a.carry ? carried[1].target : -1;
  Edge edges[kRows];
  read_edges(a, start, edges);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const Edge edge = edges[i];
    const bool is_carried = edge.real && (edge.id == first || edge.id == last);
    if (!own.active || start + i >= a.edges || is_carried != bool(a.finishes)) continue;
    const int64 offset = (start + i) * a.width + own.column;
    float values[kVector] = {};
    if (edge.real) {
      const Totals row = terms(a, edge, {own.column, 0});
      const Run total = read_run(a, a.out, edge.id, own.column);
#pragma unroll
      for (int k = 0; k < kVector; ++k) {
        if constexpr (kTerm == Term::share) {
          const float share = widen<float>(load<kVector>(a.shares + offset).bits(k));
          values[k] = row.at[k] - share * total.first.at[k];
        } else {
          // The peak's own power is 1, so only a segment of -inf has a smaller sum.
          const float power = expf(fminf(row.at[k], kLargest) - total.first.at[k]);
          values[k] = power / (total.second.at[k] < 1 ? 1 : total.second.at[k]);
        }
      }
    }
    store(a.result + offset, values);
  }
}
