// Keeps a sum over unsorted ids accurate for hubs: rows of `out` with thousands of edges, which
// would drift if float32 atomics added them in turn.
//
// Before the reduction, this zeroes `out` and any `counts`, and marks the rows that a sample of the
// edges goes to. The reduction adds the terms of a marked row into `hubs`, in double precision.
// Afterwards this rounds those sums into `out`. The chance that a row with 10,000 edges is not
// marked is under 1e-8.

constexpr int kStride = 512;  // one edge in this many is sampled

// The row of `out` that the reduction adds a sample's edge to, or -1.
JAXOPS_INLINE int64 row_of_sample(const Arguments& a, int64 sample) {
  // Each stride is sampled at a pseudo-random place, so that periodic ids cannot hide a hub.
  unsigned hash = unsigned(sample) * 0x2c1b3c6du;
  hash = (hash ^ hash >> 15) * 0x297a2d39u;
  const int number = int(sample * kStride + (hash >> 16) % kStride);
  const Edge edge = checked_edge(a, number, a.ids[number], a.sources ? a.sources[number] : number);
  const int64 copy = unsigned(number / kRows) % unsigned(a.copies);
  if (!edge.real) return -1;
  return copy * a.table_rows + (a.onto_sources ? edge.source : edge.id);
}

extern "C" __global__ void __launch_bounds__(kThreads) jaxops_kernel(const Arguments a) {
  const int64 item = int64(blockIdx.x) * kThreads + threadIdx.x;
  const int64 sample = a.finishes ? item / a.width : item;
  const int64 row = sample < a.samples ? row_of_sample(a, sample) : -1;
  if (a.finishes) {
    if (row >= 0 && marks(a)[row] == sample + 1) {
      a.out[row * a.width + item % a.width] = float(a.hubs[item]);
    }
    return;
  }
  if (row >= 0) atomicMax(marks(a) + row, unsigned(sample + 1));
  if (a.counts && item < a.copies * a.table_rows) a.counts[item] = 0;
  const int64 values = a.copies * a.table_rows * a.width;
  if (4 * item + 4 <= values) reinterpret_cast<float4*>(a.out)[item] = float4{0, 0, 0, 0};
  else
    for (int64 i = 4 * item; i < values; ++i) a.out[i] = 0;
}
