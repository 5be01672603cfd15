// Combines the runs of one tile: the consecutive edges that a block of threads owns.
//
// A group of lanes shares each row, and takes kRows edges. A run is a stretch of edges with one
// target, padding aside. The tile's first and last runs may go on in other tiles, so they become
// two rows of `carry`, for join.cuh. Sorted ids thus reach each row of the table once, and give the
// same bits every time.

constexpr int kWarps = kThreads / 32;

// What a thread works on.
struct Lane {
  unsigned tile, strip, column;
  bool active;  // false beyond the row's end, where `column` is 0 and nothing is written

  JAXOPS_INLINE unsigned group(const Arguments& a) const {
    return tile * (kThreads >> int(a.log2_lanes)) + (threadIdx.x >> int(a.log2_lanes));
  }
};

JAXOPS_INLINE Lane this_lane(const Arguments& a) {
  const unsigned lanes = 1 << int(a.log2_lanes), strip = blockIdx.x % unsigned(a.strips);
  const unsigned column = (strip * lanes + (threadIdx.x & (lanes - 1))) * kVector;
  return {blockIdx.x / unsigned(a.strips), strip, column < a.width ? column : 0, column < a.width};
}

JAXOPS_INLINE Label* labels_of(const Arguments& a, const Lane& own) {
  return a.labels + own.strip * a.carry_rows;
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

// `run_at(i)` gives the group's i-th edge, and `targets[i]` its row of the table or -1. The tile's
// rows of `carry` start at `carry_row`. If that is negative, every run goes to the table.
template <class Runs>
JAXOPS_INLINE void combine_tile(const Arguments& a, const Lane& own, int64 carry_row,
                                const int (&targets)[kRows], Runs run_at) {
  __shared__ Run warp_open[kWarps][32];
  __shared__ bool warp_closed[kWarps];

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, lanes = 1 << int(a.log2_lanes);
  const int member = lane & (lanes - 1), first = lane - member;
  int target = target_before(targets, first);

  const int64 copy = kDirect ? 0 : own.group(a) % unsigned(a.copies) * a.table_rows;
  const auto finish = [&](int to, const Run& run) {
    if (own.active && to >= 0) flush(a, copy + to, own.column, run);
  };
  const auto carry = [&](int slot, int to, const Run& run) {
    if (carry_row < 0) return finish(to, run);
    if (member == 0) labels_of(a, own)[carry_row + slot] = {to, run.count};
    if (own.active) write_run(a, a.carry, carry_row + slot, own.column, run);
    // So that `fill_empty` leaves this row to the block that finishes it.
    if (kDirect && !kSoftmax && member == 0 && own.strip == 0 && to >= 0) a.counts[to] = 1;
  };

  // Within the group. `head` is its part of the first run to end, and `open` of the last to start.
  Run head = empty_run(), open = empty_run();
  int head_target = -1;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (targets[i] < 0) continue;
    if (target >= 0 && target != targets[i]) {
      if (head_target >= 0) finish(target, open);
      else head = open, head_target = target;
      open = empty_run();
    }
    target = targets[i];
    open = combine(open, run_at(i));
  }

  // Across the warp: a scan of `open` that stops at each group in which a run ended.
  const unsigned ends = __ballot_sync(kWholeWarp, head_target >= 0);
  const unsigned so_far = ends & (kWholeWarp >> (31 - first));
  const unsigned earlier = ends & ~(kWholeWarp << first);
  const int reach = first - (highest(so_far | 1) & -lanes);
  for (int distance = lanes; distance < 32; distance *= 2) {
    const Run lower = from_lower_lane(open, distance);
    if (distance <= reach) open = combine(lower, open);
  }
  Run in_warp = empty_run();
  if (lanes < 32) in_warp = from_lower_lane(open, lanes);
  if (first == 0) in_warp = empty_run();

  // Across the block.
  if (first == 32 - lanes) warp_open[warp][member] = open;
  if (lane == 0) warp_closed[warp] = ends != 0;
  __syncthreads();
  Run in_block = empty_run();
  bool closed_before = false;
  for (int w = 0; w < warp; ++w) {
    in_block = combine(warp_closed[w] ? empty_run() : in_block, warp_open[w][member]);
    closed_before |= warp_closed[w];
  }
  if (head_target >= 0) {
    head = combine(earlier ? in_warp : combine(in_block, in_warp), head);
    if (earlier || closed_before) finish(head_target, head);
    else carry(0, head_target, head);
  }
  if (warp == kWarps - 1 && first == 32 - lanes) {
    if (!ends && !closed_before) carry(0, -1, empty_run());
    carry(1, target, so_far ? open : combine(in_block, open));
  }
}
