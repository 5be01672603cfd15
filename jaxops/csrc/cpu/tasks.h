// Threads and memory for the handlers.
#pragma once

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "call.h"

namespace jaxops {

inline int64_t size_of(Type type) {
  return type == Type::kF16 || type == Type::kBF16  ? 2
         : type == Type::kF32 || type == Type::kI32 ? 4
                                                    : 8;
}

// Where part `i` of `parts` nearly equal parts of `total` starts.
inline int64_t part_start(int64_t total, int64_t parts, int64_t i) { return total * i / parts; }

// Into how many tasks to cut a pass over `bytes` of memory. It depends on shapes alone, so that
// results do not depend on the number of threads.
inline int64_t task_count(int64_t bytes, int64_t most) {
  // One task for each 128 KB up to 16 tasks, then for each megabyte: joining results is serial.
  const int64_t wanted = std::min(bytes >> 17, std::max<int64_t>(16, bytes >> 20));
  return std::max<int64_t>(1, std::min<int64_t>({wanted, most, 256}));
}

inline bool variable_is(const char* name, const char* value) {
  const char* found = std::getenv(name);
  return found && std::strcmp(found, value) == 0;
}

// Writing a large fresh array is mostly page faults, and huge pages take 512 times fewer.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  static const bool forbidden = variable_is("JAXOPS_HUGE_PAGES", "0");
  if (bytes < 4 << 20 || forbidden) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data), start = (address + 4095) & ~4095;
  madvise(reinterpret_cast<void*>(start), bytes - (start - address), MADV_HUGEPAGE);
#endif
}

inline unsigned current_core() {
#if defined(__linux__)
  return sched_getcpu();
#else
  return 0;
#endif
}

// Uninitialised memory that lives as long as this does. Throws std::bad_alloc.
class Scratch {
 public:
  ~Scratch() {
    if (bytes_) held_ -= bytes_;
  }

  // The most bytes that all scratch together has held since the last call.
  static int64_t take_peak() { return peak_.exchange(held_); }

  template <class T>
  T* take(int64_t rows, int64_t columns = 1) {
    void* data = nullptr;
    int64_t bytes;
    if (__builtin_mul_overflow(rows * sizeof(T), columns, &bytes) ||
        posix_memalign(&data, 64, std::max<int64_t>(bytes, 1))) {
      throw std::bad_alloc();
    }
    Block block(data, std::free);
    blocks_.push_back(std::move(block));
    bytes_ += bytes;
    const int64_t held = held_ += bytes;
    for (int64_t peak = peak_; peak < held && !peak_.compare_exchange_weak(peak, held);) continue;
    prefer_huge_pages(data, bytes);
    return static_cast<T*>(data);
  }

 private:
  using Block = std::unique_ptr<void, void (*)(void*)>;
  std::vector<Block> blocks_;
  int64_t bytes_ = 0;
  static inline std::atomic<int64_t> held_, peak_;
};

// Runs tasks on the calling thread, with help from XLA's pool.
//
// The caller takes every task that no helper has started, and so waits only for tasks that are
// running, never for one in the pool's queue. That cannot deadlock, however busy the pool is.
class Workers {
 public:
  explicit Workers(const Call& call) : call_(call) {}

  int64_t threads() const { return call_.threads(); }

  // Calls task(0) to task(count - 1). Tasks must not throw.
  template <class Task>
  void run(int64_t count, Task task) {
    const int64_t workers = count > 1 ? std::min(threads(), count) : 1;
    if (workers == 1) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    const auto job = std::make_shared<Job>(count, workers, std::ref(task));
    try {
      for (int64_t i = 1; i < workers; ++i) call_.schedule([job] { job->work(); });
    } catch (const std::bad_alloc&) {
      // Helpers may be running already, so the job goes on with fewer of them.
    }
    job->work();
    job->wait();
  }

  // `run` for tasks that may throw std::bad_alloc, which is thrown again once all have ended.
  template <class Task>
  void run_allocating(int64_t count, Task task) {
    std::atomic<bool> failed = false;
    run(count, [&](int64_t i) {
      try {
        task(i);
      } catch (const std::bad_alloc&) {
        failed = true;
      }
    });
    if (failed) throw std::bad_alloc();
  }

 private:
  // Each worker streams through a stretch of tasks of its own, then helps with the others'.
  class Job {
   public:
    Job(int64_t count, int64_t workers, std::function<void(int64_t)> task)
        : task_(std::move(task)), stretches_(workers), unfinished_(count) {
      for (int64_t i = 0; i < workers; ++i) {
        stretches_[i].next = part_start(count, workers, i);
        stretches_[i].end = part_start(count, workers, i + 1);
      }
    }

    void work() {
      // A core that gets the same stretch in every call may still have it in its cache.
      size_t worker = current_core();
      while (stretches_[worker % stretches_.size()].claimed.exchange(true)) ++worker;
      int64_t done = 0;
      for (size_t i = 0; i < stretches_.size(); ++i) {
        Stretch& stretch = stretches_[(worker + i) % stretches_.size()];
        for (int64_t task; (task = stretch.next++) < stretch.end; ++done) task_(task);
      }
      if (done > 0 && (unfinished_ -= done) == 0) {
        std::lock_guard<std::mutex> lock(mutex_);
        finished_.notify_one();
      }
    }

    void wait() {
      // The last task is usually about to end, and waking from sleep takes longer than that.
      for (int spin = 0; spin < 100000 && unfinished_ > 0; ++spin) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      finished_.wait(lock, [this] { return unfinished_ == 0; });
    }

   private:
    struct alignas(64) Stretch {
      std::atomic<int64_t> next;
      int64_t end;
      std::atomic<bool> claimed = false;
    };

    std::function<void(int64_t)> task_;
    std::vector<Stretch> stretches_;
    std::atomic<int64_t> unfinished_;
    std::mutex mutex_;
    std::condition_variable finished_;
  };

  const Call& call_;
};

}  // namespace jaxops
