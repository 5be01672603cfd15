// Adds up the terms of each edge, head by head. A group of lanes takes one head of one edge.

extern "C" __global__ void __launch_bounds__(kThreads) jaxops_kernel(const Arguments a) {
  const int log2_lanes = int(a.log2_lanes), lanes = 1 << log2_lanes;
  const int member = threadIdx.x & (lanes - 1);
  const int64 item = (int64(blockIdx.x) * kThreads + threadIdx.x) >> log2_lanes;
  const bool active = item < a.edges * a.heads;

  float sum = 0;
  if (active) {
    const int number = int(item / a.heads);
    const int64 head = item % a.heads, span = a.width / a.heads;
    const Edge edge =
        checked_edge(a, number, a.ids[number], a.sources ? a.sources[number] : number);
    for (int64 column = member * kVector; edge.real && column < span; column += lanes * kVector) {
      const Floats row = terms(a, edge, {head * span + column, head});
#pragma unroll
      for (int k = 0; k < kVector; ++k) sum += row.at[k];
    }
  }
  for (int distance = lanes / 2; distance; distance /= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (active && member == 0) a.out[item] = sum;
}
