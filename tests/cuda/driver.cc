// A stand-in for libcuda.so.1 that runs kernels on an x86-64 CPU. An image is the path of a kernel
// that g++ compiled, then every byte in turn. Blocks run one at a time, each thread as a fiber, and
// a warp runs as far ahead of the others as it may, so that a missing barrier shows. Each stream
// has a context of its own, and a launch there fails unless its code was loaded into it beforehand.

#include <dlfcn.h>
#include <sanitizer/common_interface_defs.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <vector>

struct Index {
  unsigned x;
};
extern "C" {
Index threadIdx, blockIdx;
unsigned emulator_order;  // of blocks, warps and lanes: 0 forwards, 1 backwards, else a seed
int emulator_version = 13000;
void switch_stacks(void** save, void* load);
}

// Saves the registers that a call must keep, and goes on from another stack.
asm(R"(
  .text
  .hidden switch_stacks
  .globl switch_stacks
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNotFound = 500,
  kFailed = 719
};
enum class State { at_warp, at_block, done };
struct Fiber {
  void* stack;
  State state;
  int line;
  unsigned sent;
};

constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackSize = (64 << 10) + 320;  // staggered, to spread over the cache
alignas(64) char stacks[kMostThreads][kStackSize];
Fiber fibers[kMostThreads];
unsigned received[32];
void* home;
void (*body)(const void*);
const void* parameter;
const char* fault;

std::mutex one_at_a_time;
std::set<std::pair<void*, void*>> loaded;  // kernels, each with a context
thread_local void* current;
void* context_of(void* stream) { return static_cast<char*>(stream) + 1; }

#ifdef __SANITIZE_ADDRESS__
const void* home_bottom;
size_t home_size;
void leave_for_fiber(unsigned t) { __sanitizer_start_switch_fiber(nullptr, stacks[t], kStackSize); }
void leave_for_home() { __sanitizer_start_switch_fiber(nullptr, home_bottom, home_size); }
void arrive_in_fiber() { __sanitizer_finish_switch_fiber(nullptr, &home_bottom, &home_size); }
void arrive_home() { __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr); }
#else
void leave_for_fiber(unsigned) {}
void leave_for_home() {}
void arrive_in_fiber() {}
void arrive_home() {}
#endif

void wait(State state, int line) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, self.line = line;
  leave_for_home();
  switch_stacks(&self.stack, home);
  arrive_in_fiber();
}

void start_fiber() {
  arrive_in_fiber();
  body(parameter);
  wait(State::done, 0);
}

void resume(unsigned thread) {
  threadIdx.x = thread;
  leave_for_fiber(thread);
  switch_stacks(&home, fibers[thread].stack);
  arrive_home();
}

std::vector<unsigned> ordered(unsigned count) {
  std::vector<unsigned> all(count);
  std::iota(all.begin(), all.end(), 0);
  if (emulator_order == 1) std::reverse(all.begin(), all.end());
  if (emulator_order > 1) {
    std::shuffle(all.begin(), all.end(), std::minstd_rand(emulator_order + blockIdx.x));
  }
  return all;
}

void expect_together(const Fiber* first, unsigned count, const char* otherwise) {
  for (const Fiber* other = first; other < first + count; ++other) {
    if (!fault && (other->state != first->state || other->line != first->line)) fault = otherwise;
  }
}

void run_block(unsigned threads) {
  for (unsigned t = 0; t < threads; ++t) {
    void** top = reinterpret_cast<void**>(stacks[t] + kStackSize);
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(start_fiber);
    fibers[t].stack = top - 8;
  }
  const auto warps = ordered(threads / 32), lanes = ordered(32);
  do {
    for (unsigned w : warps) {
      const Fiber* warp = fibers + 32 * w;
      do {
        for (unsigned lane : lanes) resume(32 * w + lane);
        expect_together(warp, 32, "a warp's lanes wait at different places");
        for (unsigned lane = 0; lane < 32; ++lane) received[lane] = warp[lane].sent;
      } while (!fault && warp->state == State::at_warp);
    }
    expect_together(fibers, threads, "not every thread reached a barrier");
  } while (!fault && fibers->state != State::done);
}

}  // namespace

extern "C" {

void emulator_barrier(int line) { wait(State::at_block, line); }

const unsigned* emulator_exchange(unsigned mask, unsigned sent, int line) {
  if (mask != ~0u) fault = "only whole warps are emulated";
  fibers[threadIdx.x].sent = sent;
  wait(State::at_warp, line);
  return received;
}

int cuDriverGetVersion(int* version) { return *version = emulator_version, kSuccess; }

int cuLibraryLoadData(void** library, const void* image, void*, void*, unsigned, void*, void*,
                      unsigned) {
  const char* path = static_cast<const char*>(image);
  *library = dlopen(path, RTLD_NOW);
  for (int byte = 0; *library && byte < 256; ++byte) {
    if (path[strlen(path) + byte] != char(byte)) return kInvalidImage;
  }
  return *library ? kSuccess : kInvalidImage;
}

int cuLibraryGetKernel(void** kernel, void* library, const char* name) {
  *kernel = dlsym(library, name) ? dlsym(library, "run_thread") : nullptr;
  return *kernel ? kSuccess : kNotFound;
}

int cuStreamGetCtx(void* stream, void** context) { return *context = context_of(stream), kSuccess; }
int cuCtxPushCurrent_v2(void* context) { return current = context, kSuccess; }
int cuCtxPopCurrent_v2(void** context) { return *context = current, current = nullptr, kSuccess; }

int cuKernelGetFunction(void** function, void* kernel) {
  const std::lock_guard guard(one_at_a_time);
  loaded.emplace(*function = kernel, current);
  return current ? kSuccess : kInvalidContext;
}

int cuLaunchKernel(void* kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   void* stream, void** parameters, void** extra) {
  const bool flat = blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1;
  if (!flat || shared_bytes || extra || !stream || !blocks || blocks >> 31) return kInvalidValue;
  if (!threads || threads % 32 || threads > kMostThreads) return kInvalidValue;

  const std::lock_guard guard(one_at_a_time);
  if (current || !loaded.count({kernel, context_of(stream)})) return kInvalidContext;
  body = reinterpret_cast<void (*)(const void*)>(kernel), parameter = parameters[0];
  fault = nullptr, blockIdx.x = 0;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode & ~0x8040);  // XLA's CPU threads flush subnormals, and a GPU does not
  for (unsigned block : ordered(blocks)) {
    blockIdx.x = block;
    if (!fault) run_block(threads);
  }
  _mm_setcsr(mode);
  if (fault) fprintf(stderr, "emulator: %s\n", fault);
  return fault ? kFailed : kSuccess;
}
}
