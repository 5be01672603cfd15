// What CUDA C++ gives a kernel, for g++. driver.cc runs the threads.
// It includes nothing, so that a kernel compiles in a fraction of a second.

struct Index {
  unsigned x;
};
extern "C" {
extern Index threadIdx, blockIdx;
void emulator_barrier(int line);
// Waits for the whole warp, and returns what each of its lanes sent.
const unsigned* emulator_exchange(unsigned mask, unsigned sent, int line);
}

#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct alignas(16) float4 {
  float x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline void __syncthreads(int line = __builtin_LINE()) { emulator_barrier(line); }

inline void __threadfence() {}  // blocks run one at a time
inline float fabsf(float value) { return __builtin_fabsf(value); }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
extern "C" float expf(float) noexcept;

template <class T> T shuffle(unsigned mask, T own, unsigned from, int line) {
  const unsigned* all = emulator_exchange(mask, __builtin_bit_cast(unsigned, own), line);
  return from < 32 ? __builtin_bit_cast(T, all[from]) : own;
}
inline double shuffle(unsigned mask, double own, unsigned from, int line) {
  struct Words {
    unsigned low, high;
  } words = __builtin_bit_cast(Words, own);
  words = {shuffle(mask, words.low, from, line), shuffle(mask, words.high, from, line)};
  return __builtin_bit_cast(double, words);
}
template <class T> T __shfl_sync(unsigned mask, T own, int lane, int line = __builtin_LINE()) {
  return shuffle(mask, own, lane & 31, line);
}
template <class T> T __shfl_up_sync(unsigned mask, T own, int by, int line = __builtin_LINE()) {
  return shuffle(mask, own, threadIdx.x % 32 - by, line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T own, int by, int line = __builtin_LINE()) {
  return shuffle(mask, own, threadIdx.x % 32 ^ by, line);
}
inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const unsigned* all = emulator_exchange(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= all[lane] << lane;
  return bits;
}

// A GPU's atomic sum flushes subnormals, which the rest of its arithmetic keeps.
inline float flushed(float value) { return __builtin_fabsf(value) < 0x1p-126f ? value * 0 : value; }
inline void atomicAdd(float* to, float value) { *to = flushed(flushed(*to) + flushed(value)); }
inline void atomicAdd(float4* to, float4 value) {
  atomicAdd(&to->x, value.x), atomicAdd(&to->y, value.y);
  atomicAdd(&to->z, value.z), atomicAdd(&to->w, value.w);
}
inline void atomicAdd(double* to, double value) { *to += value; }
inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }
inline void atomicMax(unsigned* to, unsigned value) { *to = *to < value ? value : *to; }
