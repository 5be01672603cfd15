// Adds up the terms of each edge, head by head. A group of lanes takes one head of kRows edges.

extern "C" __global__ void __launch_bounds__(kThreads, 1) jaxops_kernel(const Arguments a) {
  const int log2_lanes = int(a.log2_lanes), lanes = 1 << log2_lanes;
  const unsigned member = threadIdx.x & (lanes - 1), span = unsigned(a.span);
  const unsigned group = blockIdx.x * (kThreads >> log2_lanes) + (threadIdx.x >> log2_lanes);
  const unsigned head = group % unsigned(a.heads);
  const int64 start = int64(group / unsigned(a.heads)) * kRows;

  Edge edges[kRows];
  read_edges(a, start, edges);
  float sums[kRows] = {};
#pragma unroll 1
  for (unsigned column = member * kVector; column < span; column += lanes * kVector) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Floats row = terms(a, edges[i], {head * span + column, head});
#pragma unroll
      for (int k = 0; k < kVector; ++k) sums[i] += row.at[k];
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    for (int distance = lanes / 2; distance; distance /= 2) {
      sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], distance);
    }
    if (member == 0 && start + i < a.edges) {
      a.out[(start + i) * a.heads + head] = edges[i].real ? sums[i] : 0;
    }
  }
}
