// Combines the edges' terms into a table, a tile to a block, for ids in any order.

// Reads a group's ids and rows where no index leads to the rows. Each branch has both kinds of load
// and no use of either. NVRTC 13 would otherwise sink the rows' loads past the first use of an id,
// at which the warp stalls.
JAXOPS_INLINE void read_plain(const Arguments& a, int64 start, unsigned column, int (&ids)[kRows],
                              Packed<X, kVector> (&rows)[kRows]) {
  const X* from = a.x + start * a.width + column;
  if (start + kRows > a.edges) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      ids[i] = start + i < a.edges ? a.ids[start + i] : -1;
      if (start + i < a.edges) rows[i] = load<kVector>(from + i * a.width);
    }
    return;
  }
  const auto packed = load<kRows>(a.ids + start);
  if (kVector * sizeof(X) < 16 && a.width == kVector) {
    // Rows of under 16 bytes lie end to end, so one load takes several.
    const auto several = load<kRows * kVector>(from);
#pragma unroll
    for (int i = 0; i < kRows * kVector; ++i) rows[i / kVector].set(i % kVector, several.bits(i));
  } else {
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = load<kVector>(from + i * a.width);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) ids[i] = int(packed.bits(i));
}

// Reads a group's edges: each one's row of the table, or -1 for padding, and its terms. No load
// depends on whether an edge is real, so that all can be under way at once.
JAXOPS_INLINE void read_terms(const Arguments& a, const Lane& own, int (&targets)[kRows],
                              Totals (&rows)[kRows]) {
  constexpr bool kOnlyX = kGiven<X> && !kGiven<Weights> && !kGiven<WinnerValue> &&
                          !kGiven<WinnerEdge> && kTerm != Term::deviation && kTerm != Term::share;
  const int64 start = int64(own.group(a)) * kRows;
  Edge edges[kRows];
  if constexpr (kOnlyX && !kIndirect) {
    int ids[kRows];
    Packed<X, kVector> loaded[kRows] = {};
    read_plain(a, start, own.column, ids, loaded);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      edges[i] = checked_edge(a, 0, ids[i], 0);
#pragma unroll
      for (int k = 0; k < kVector; ++k) rows[i].at[k] = term_of(a, widen<X>(loaded[i].bits(k)), 0);
    }
  } else {
    const Place place{own.column, own.column / unsigned(a.span)};
    read_edges(a, start, edges);
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = terms(a, edges[i], place);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const Edge edge = edges[i];
    targets[i] = !edge.real ? -1 : kIndirect && a.onto_sources ? edge.source : edge.id;
  }
}

// Without a number of blocks in __launch_bounds__, ptxas may spill registers to fit one more.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks) jaxops_kernel(const Arguments a) {
  const Lane own = this_lane(a);
  if (!kSoftmax || !a.finishes) {
    int targets[kRows];
    Totals rows[kRows];
    read_terms(a, own, targets, rows);
    if (a.carry && threadIdx.x == 0) a.arrivals[blockIdx.x] = 0;
    const int64 carry_row = a.carry ? 2 * int64(own.tile) : -1;
    combine_tile(a, own, carry_row, targets, [&](int i) { return run_of(rows[i]); });
  }
  if constexpr (kSoftmax) {
    __syncthreads();  // other warps wrote the totals and labels that this reads
    write_softmax(a, own);
  }
}
