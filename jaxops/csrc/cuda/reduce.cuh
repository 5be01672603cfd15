// Combines the edges' terms into a table of zeros, for ids in any order.
//
// A block owns a tile of edges, and each group of its lanes kRows of them in a row. A run of edges
// with one target, padding aside, reaches the table by one atomic operation. The tile's first and
// last runs may go on in other tiles, so they become two rows of `carry`, for a further launch.
// With sorted ids each entry of the table is thus written once, and gets the same bits every time.

using Totals = Columns<Total>;
constexpr int kWarps = kThreads / 32;

JAXOPS_INLINE Totals combine(Totals a, const Totals& b) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    a.at[k] = kCombine == Combine::sum ? a.at[k] + b.at[k] : a.at[k] < b.at[k] ? b.at[k] : a.at[k];
  }
  return a;
}

JAXOPS_INLINE void combine_atomically(unsigned* into, const Columns<unsigned>& run) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    if (!run.at[k]) continue;
    if (kCombine == Combine::sum) atomicAdd(into + k, run.at[k]);
    else atomicMax(into + k, run.at[k]);
  }
}

JAXOPS_INLINE void combine_atomically(float* into, const Floats& run) {
#if __CUDA_ARCH__ >= 900
  if constexpr (kVector >= 4) {
#pragma unroll
    for (int k = 0; k < kVector / 4; ++k) {
      const float* four = run.at + 4 * k;
      atomicAdd(reinterpret_cast<float4*>(into) + k, float4{four[0], four[1], four[2], four[3]});
    }
  } else
#endif
  {
#pragma unroll
    for (int k = 0; k < kVector; ++k) atomicAdd(into + k, run.at[k]);
  }
}

JAXOPS_INLINE Totals from_lower_lane(Totals own, int distance) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) own.at[k] = __shfl_up_sync(kWholeWarp, own.at[k], distance);
  return own;
}

// A group's entries of an index array, and `beyond` past its end.
JAXOPS_INLINE void read_indices(int (&out)[kRows], const int* from, int64 start, int64 size,
                                int beyond) {
  if (start + kRows <= size) {
    const auto packed = load<kRows>(from + start);
#pragma unroll
    for (int i = 0; i < kRows; ++i) out[i] = int(packed.bits(i));
  } else {
#pragma unroll
    for (int i = 0; i < kRows; ++i) out[i] = start + i < size ? from[start + i] : beyond;
  }
}

// Reads a group's edges: each one's row of the table, or -1 for padding, and its terms. No load
// depends on whether an edge is real, so that all can be under way at once.
JAXOPS_INLINE void read_edges(const Arguments& a, int64 start, Place place, int (&targets)[kRows],
                              Totals (&rows)[kRows]) {
  int ids[kRows], numbers[kRows], sources[kRows];
  read_indices(ids, a.ids, start, a.edges, -1);
#pragma unroll
  for (int i = 0; i < kRows; ++i) numbers[i] = start + i < a.edges ? int(start + i) : 0;
  if (kIndirect && a.numbers) read_indices(numbers, a.numbers, start, a.edges, 0);
#pragma unroll
  for (int i = 0; i < kRows; ++i) sources[i] = numbers[i];
  if (kIndirect && a.sources) read_indices(sources, a.sources, start, a.edges, -1);

  Edge edges[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const Edge edge = edges[i] = checked_edge(a, numbers[i], ids[i], sources[i]);
    targets[i] = !edge.real ? -1 : kIndirect && a.onto_sources ? edge.source : edge.id;
  }

  // Rows of under 16 bytes lie end to end, so one load takes several.
  constexpr bool kOnlyX =
      kGiven<X> && !kGiven<Weights> && !kGiven<WinnerValue> && !kGiven<WinnerEdge>;
  if constexpr (kOnlyX && !kIndirect && kTerm != Term::carried && kVector * sizeof(X) < 16) {
    if (a.width == kVector && start + kRows <= a.edges) {
      const auto packed = load<kRows * kVector>(a.x + start * kVector);
#pragma unroll
      for (int i = 0; i < kRows * kVector; ++i) {
        rows[i / kVector].at[i % kVector] = term_of(a, widen<X>(packed.bits(i)), 0);
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) rows[i] = terms(a, edges[i], place);
}

// The target of the tile's last real edge before this group, or -1. `first` is its first lane.
JAXOPS_INLINE int target_before(const int (&targets)[kRows], int first) {
  __shared__ int warp_last[kWarps];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int last = -1;
#pragma unroll
  for (int i = 0; i < kRows; ++i) last = targets[i] < 0 ? last : targets[i];

  const unsigned holders = __ballot_sync(kWholeWarp, last >= 0);
  const unsigned earlier = holders & ~(kWholeWarp << first);
  const int nearest = __shfl_sync(kWholeWarp, last, highest(earlier | 1));
  if (lane == highest(holders | 1)) warp_last[warp] = last;
  __syncthreads();
  int before = -1;
  for (int w = 0; w < warp; ++w) before = warp_last[w] < 0 ? before : warp_last[w];
  return earlier ? nearest : before;
}

// Without the 1 in __launch_bounds__, ptxas may spill registers to fit another block on an SM.
extern "C" __global__ void __launch_bounds__(kThreads, 1) jaxops_kernel(const Arguments a) {
  __shared__ Totals warp_open[kWarps][32];
  __shared__ bool warp_closed[kWarps];

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int log2_lanes = int(a.log2_lanes), lanes = 1 << log2_lanes;
  const int member = lane & (lanes - 1), first = lane - member;
  const unsigned tile = blockIdx.x / unsigned(a.strips), strip = blockIdx.x % unsigned(a.strips);
  const unsigned group = tile * (kThreads >> log2_lanes) + (threadIdx.x >> log2_lanes);
  const int64 column = (int64(strip) * lanes + member) * kVector;
  const bool active = column < a.width;
  Place place{active ? column : 0, 0};
  if (kGiven<Weights> || kGiven<WinnerWeights>) place.head = place.column / (a.width / a.heads);

  int targets[kRows];
  Totals rows[kRows];
  read_edges(a, int64(group) * kRows, place, targets, rows);
  int target = target_before(targets, first);

  const int64 size = a.onto_sources ? a.nodes : a.segments;
  const int64 copy = group % unsigned(a.copies) * size;
  const auto flush = [&](int to, const Totals& run) {
    if (!active || to < 0) return;
    if constexpr (kTerm == Term::product) {
      if (const int64 mark = a.hubs ? marks(a)[copy + to] : 0) {
#pragma unroll
        for (int k = 0; k < kVector; ++k) {
          atomicAdd(a.hubs + (mark - 1) * a.width + column + k, double(run.at[k]));
        }
        return;
      }
    }
    combine_atomically(a.out + (copy + to) * a.width + column, run);
  };
  const auto carry = [&](int slot, int to, const Totals& run) {
    if (!a.carry) return flush(to, run);  // the only tile
    const int64 row = 2 * int64(tile) + slot;
    if (column == 0) a.carry_ids[row] = to;
    if (active) *reinterpret_cast<Totals*>(a.carry + row * a.width + column) = run;
  };

  // Within the group. `head` is its part of the first run to end, and `open` of the last to start.
  Totals head{}, open{};
  int head_target = -1;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (targets[i] < 0) continue;
    if (target >= 0 && target != targets[i]) {
      if (head_target >= 0) flush(target, open);
      else head = open, head_target = target;
      open = Totals{};
    }
    target = targets[i];
    open = combine(open, rows[i]);
  }

  // Across the warp: a scan of `open` that stops at each group in which a run ended.
  const unsigned ends = __ballot_sync(kWholeWarp, head_target >= 0);
  const unsigned so_far = ends & (kWholeWarp >> (31 - first));
  const unsigned earlier = ends & ~(kWholeWarp << first);
  const int reach = first - (highest(so_far | 1) & -lanes);
  for (int distance = lanes; distance < 32; distance *= 2) {
    const Totals lower = from_lower_lane(open, distance);
    if (distance <= reach) open = combine(lower, open);
  }
  Totals in_warp{};
  if (lanes < 32) in_warp = from_lower_lane(open, lanes);
  if (first == 0) in_warp = Totals{};

  // Across the block.
  if (first == 32 - lanes) warp_open[warp][member] = open;
  if (lane == 0) warp_closed[warp] = ends != 0;
  __syncthreads();
  Totals in_block{};
  bool closed_before = false;
  for (int w = 0; w < warp; ++w) {
    in_block = combine(warp_closed[w] ? Totals{} : in_block, warp_open[w][member]);
    closed_before |= warp_closed[w];
  }
  if (head_target >= 0) {
    head = combine(earlier ? in_warp : combine(in_block, in_warp), head);
    if (earlier || closed_before) flush(head_target, head);
    else carry(0, head_target, head);
  }
  if (warp == kWarps - 1 && first == 32 - lanes) {
    if (!ends && !closed_before) carry(0, -1, Totals{});
    carry(1, target, so_far ? open : combine(in_block, open));
  }
}
