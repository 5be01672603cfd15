// Combines the rows that the tiles left in `carry`, in one launch.
//
// Those rows are cut into tiles again, which leave two rows each, and so on until one tile is left.
// The blocks start on the first such level. Of the blocks whose rows make up a tile of the next
// level, the last to arrive goes on to it. No block waits for another, and which one goes on does
// not change the order of the additions.

// Blocks beyond the first level fill the empty segments of a direct store, kRows to a group.
JAXOPS_INLINE void fill_empty(const Arguments& a, const Lane& own) {
  float values[kVector];
#pragma unroll
  for (int k = 0; k < kVector; ++k) values[k] = __uint_as_float(unsigned(a.fill));
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int64 row = int64(own.group(a)) * kRows + i;
    if (own.active && row < a.table_rows && !a.counts[row]) {
      store(a.result + row * a.width + own.column, values);
    }
  }
}

// Whether every other block that counts at `arrivals` has been here, and its writes can be read.
JAXOPS_INLINE bool is_last_of(unsigned blocks, unsigned* arrivals) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(arrivals, 1u) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) jaxops_kernel(const Arguments a) {
  Lane own = this_lane(a);
  const unsigned fan = (kThreads >> int(a.log2_lanes)) * kRows / 2;  // tiles that one tile joins
  unsigned below = unsigned(a.tiles), tiles = (below + fan - 1) / fan;
  if (own.tile >= tiles) {
    own.tile -= tiles;
    if constexpr (kDirect && !kSoftmax) fill_empty(a, own);
    return;
  }

  int64 level = 0;  // the first row of the level below
  unsigned* arrivals = a.arrivals + own.strip * a.tiles;
  while (true) {
    int targets[kRows];
    Run runs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64 number = int64(own.group(a)) * kRows + i;
      const bool exists = number < 2 * int64(below);
      const Label label = exists ? labels_of(a, own)[level + number] : Label{-1, 0};
      runs[i] = exists && own.active ? read_run(a, a.carry, level + number, own.column) : Run{};
      targets[i] = label.target, runs[i].count = kCounts ? label.count : 0;
    }
    level += 2 * int64(below);
    const int64 carry_row = tiles == 1 ? -1 : level + 2 * int64(own.tile);
    combine_tile(a, own, carry_row, targets, [&](int i) { return runs[i]; });
    if (tiles == 1) return;

    own.tile /= fan;
    const unsigned remaining = tiles - own.tile * fan;
    if (!is_last_of(remaining < fan ? remaining : fan, arrivals + own.tile)) return;
    below = tiles, tiles = (tiles + fan - 1) / fan;
    arrivals += tiles;
  }
}
