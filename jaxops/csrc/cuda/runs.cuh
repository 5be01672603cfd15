// The total of a run of edges with one target: how two combine, and how one reaches the table.

constexpr bool kSoftmax = kTerm == Term::exponential || kTerm == Term::share;
// Whether each target has one run, so that its row is stored once, with no atomic operation.
constexpr bool kDirect = kGiven<Result>;
// A variance has the sums of d and of d^2. A softmax has the peak and the sum of exp(x - peak).
constexpr int kParts = kTerm == Term::deviation || kTerm == Term::exponential ? 2 : 1;
constexpr float kLargest = 0x1.fffffep127f;

struct Run {
  Totals first, second;  // the second only where kParts is 2
  unsigned count;        // only with kCounts
};

JAXOPS_INLINE Run empty_run() {
  constexpr float kFirst = kTerm == Term::exponential ? -kLargest : 0;
  Run run{};
#pragma unroll
  for (int k = 0; k < kVector; ++k) run.first.at[k] = Total(kFirst);
  return run;
}

// The run of one edge.
JAXOPS_INLINE Run run_of(const Totals& terms) {
  Run run{terms, {}, kCounts};
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    const Total x = terms.at[k];
    if constexpr (kTerm == Term::deviation) run.second.at[k] = x * x;
    if constexpr (kTerm == Term::exponential) {
      // Peaks are finite, so that their difference is never NaN. A NaN stays in the sum.
      run.first.at[k] = fmaxf(fminf(x, kLargest), -kLargest);
      run.second.at[k] = x != x ? x : Total(x >= -kLargest);
    }
  }
  return run;
}

JAXOPS_INLINE Run combine(Run a, const Run& b) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    const Total own = a.first.at[k], other = b.first.at[k], larger = own < other ? other : own;
    if constexpr (kTerm == Term::exponential) {
      const Total scale = expf(-fabsf(own - other)), mine = a.second.at[k], its = b.second.at[k];
      a.first.at[k] = larger;
      a.second.at[k] = own < other ? mine * scale + its : its * scale + mine;
    } else {
      a.first.at[k] = kTerm == Term::key || kTerm == Term::number ? larger : own + other;
      if (kParts == 2) a.second.at[k] += b.second.at[k];
    }
  }
  a.count += b.count;
  return a;
}

JAXOPS_INLINE Run from_lower_lane(Run run, int distance) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    run.first.at[k] = __shfl_up_sync(kWholeWarp, run.first.at[k], distance);
    if (kParts == 2) run.second.at[k] = __shfl_up_sync(kWholeWarp, run.second.at[k], distance);
  }
  if (kCounts) run.count = __shfl_up_sync(kWholeWarp, run.count, distance);
  return run;
}

// In `out` and `carry`, a row holds each part in turn.
JAXOPS_INLINE Run read_run(const Arguments& a, const Total* table, int64 row, unsigned column) {
  const Total* from = table + row * kParts * a.width + column;
  Run run{*reinterpret_cast<const Totals*>(from), {}, 0};
  if (kParts == 2) run.second = *reinterpret_cast<const Totals*>(from + a.width);
  return run;
}

JAXOPS_INLINE void write_run(const Arguments& a, Total* table, int64 row, unsigned column,
                             const Run& run) {
  Total* to = table + row * kParts * a.width + column;
  *reinterpret_cast<Totals*>(to) = run.first;
  if (kParts == 2) *reinterpret_cast<Totals*>(to + a.width) = run.second;
}

JAXOPS_INLINE void store_finished(const Arguments& a, int64 row, unsigned column, const Run& run) {
  float values[kVector];
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    if constexpr (kTerm == Term::key) values[k] = value_of(run.first.at[k], a.negated);
    else values[k] = kCounts ? run.first.at[k] / float(run.count) : run.first.at[k];
  }
  store(a.result + row * a.width + column, values);
}

JAXOPS_INLINE void add_floats(const Arguments& a, int64 row, unsigned column, const Run& run) {
  const auto& values = run.first.at;
  if (const int64 mark = a.hubs ? marks(a)[row] : 0) {
#pragma unroll
    for (int k = 0; k < kVector; ++k) {
      atomicAdd(a.hubs + (mark - 1) * a.width + column + k, double(values[k]));
    }
    return;
  }
  float* into = reinterpret_cast<float*>(a.out) + row * a.width + column;
#if __CUDA_ARCH__ >= 900
  if constexpr (kVector >= 4) {
#pragma unroll
    for (int k = 0; k < kVector; k += 4) {
      const float4 four{float(values[k]), float(values[k + 1]), float(values[k + 2]),
                        float(values[k + 3])};
      atomicAdd(reinterpret_cast<float4*>(into + k), four);
    }
  } else
#endif
  {
#pragma unroll
    for (int k = 0; k < kVector; ++k) atomicAdd(into + k, float(values[k]));
  }
}

template <class T> JAXOPS_INLINE void add_doubles(T* into, const Columns<T>& values) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) atomicAdd(into + k, values.at[k]);
}

// Integers have no atomic operation on a vector. So their rows are transposed, with the k-th
// columns of all lanes side by side, and each sector is touched once instead of kVector times.
template <class T>
JAXOPS_INLINE void combine_transposed(const Arguments& a, T* row, unsigned column,
                                      const Columns<T>& values) {
#pragma unroll
  for (int k = 0; k < kVector; ++k) {
    T* into = row + k * (unsigned(a.width) / kVector) + column / kVector;
    if (values.at[k] == 0) continue;
    if constexpr (kSame<T, unsigned> && kTerm != Term::one) atomicMax(into, values.at[k]);
    else atomicAdd(into, values.at[k]);
  }
}

// Gives a finished run to its row of the table.
JAXOPS_INLINE void flush(const Arguments& a, int64 row, unsigned column, const Run& run) {
  if constexpr (kSoftmax) {
    write_run(a, a.out, row, column, run);
  } else if constexpr (kDirect) {
    store_finished(a, row, column, run);
    if (column == 0) a.counts[row] = kCounts ? run.count : 1;
  } else {
    if constexpr (kTerm == Term::product) {
      add_floats(a, row, column, run);
    } else if constexpr (kTerm == Term::deviation) {
      add_doubles(a.out + 2 * row * a.width + column, run.first);
      add_doubles(a.out + (2 * row + 1) * a.width + column, run.second);
    } else {
      combine_transposed(a, a.out + row * a.width, column, run.first);
    }
    if (kCounts && column == 0) atomicAdd(a.counts + row, run.count);
  }
}
