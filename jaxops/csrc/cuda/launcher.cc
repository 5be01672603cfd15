// One handler that launches any kernel. It opens the driver at run time, so building it takes no
// CUDA header or library, and loading it takes no GPU.

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// XLA's own GPU kernels count on this much, and ours load 16 bytes at a time.
constexpr int64_t kAlignment = 16;

std::atomic<int64_t> launches;

template <class... Arguments>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    if (void* driver = dlopen("libcuda.so.1", RTLD_NOW)) address_ = dlsym(driver, name);
  }

  ffi::Error operator()(Arguments... arguments) const {
    if (!address_) return failure(" is missing from the NVIDIA driver, which must serve CUDA 12");
    const int code = reinterpret_cast<int (*)(Arguments...)>(address_)(arguments...);
    return code ? failure(" failed with CUDA error " + std::to_string(code)) : ffi::Error();
  }

 private:
  ffi::Error failure(const std::string& what) const { return ffi::Error::Internal(name_ + what); }

  const char* name_;
  void* address_ = nullptr;
};

// A library belongs to no context, so one serves every GPU of the process.
ffi::Error find_kernel(std::string_view key, std::string_view image, void*& kernel) {
  static const DriverFunction<void**, const void*, void*, void*, unsigned, void*, void*, unsigned>
      load("cuLibraryLoadData");
  static const DriverFunction<void**, void*, const char*> get("cuLibraryGetKernel");
  struct Loaded {
    std::mutex lock;    // its own, since a load may wait for a GPU that waits for other launches
    std::string image;  // outlives the executable that brought it
    void* library = nullptr;
    void* kernel = nullptr;
  };
  static auto& all = *new std::map<std::string, Loaded, std::less<>>;
  static std::mutex lock;

  Loaded& entry = [&]() -> Loaded& {
    const std::lock_guard guard(lock);
    const auto found = all.find(key);
    return found == all.end() ? all[std::string(key)] : found->second;
  }();
  const std::lock_guard guard(entry.lock);
  if (!entry.library) {
    entry.image = image;
    void* library = nullptr;
    auto error = load(&library, entry.image.c_str(), {}, {}, 0, {}, {}, 0);
    if (error.failure()) return error;
    entry.library = library;
  }
  if (!entry.kernel) {
    auto error = get(&entry.kernel, entry.library, "jaxops_kernel");
    if (error.failure()) return error;
  }
  kernel = entry.kernel;
  return {};
}

// Puts the code on the stream's GPU before the program starts, as XLA does with its own. Left to
// the first launch, that may wait for the GPU, and so for a collective that other GPUs have yet to
// join.
ffi::Error initialize(void* stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view key,
                      std::string_view image, int64_t, int64_t, ffi::Span<const int64_t>,
                      ffi::Span<const int64_t>) {
  static const DriverFunction<void*, void**> context_of("cuStreamGetCtx");
  static const DriverFunction<void*> enter("cuCtxPushCurrent_v2");
  static const DriverFunction<void**> leave("cuCtxPopCurrent_v2");
  static const DriverFunction<void**, void*> load_here("cuKernelGetFunction");
  void *kernel = nullptr, *context = nullptr, *function = nullptr;
  if (auto error = find_kernel(key, image, kernel); error.failure()) return error;
  if (auto error = context_of(stream, &context); error.failure()) return error;
  if (auto error = enter(context); error.failure()) return error;
  const auto loaded = load_here(&function, kernel), left = leave(&context);
  return loaded.failure() ? loaded : left;
}

// The kernel's one parameter is `words`, with the address of the i-th buffer at `places[i]`.
ffi::Error launch(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view key, std::string_view image, int64_t blocks, int64_t threads,
                  ffi::Span<const int64_t> words, ffi::Span<const int64_t> places) {
  static const DriverFunction<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                              unsigned, void*, void**, void**>
      start("cuLaunchKernel");
  if (places.size() != operands.size() + results.size()) {
    return ffi::Error::InvalidArgument("jaxops: a launch needs a place for each buffer");
  }
  std::vector<int64_t> parameter(words.begin(), words.end());
  for (size_t i = 0; i < places.size(); ++i) {
    const void* data = i < operands.size()
                           ? operands.get<ffi::AnyBuffer>(i)->untyped_data()
                           : (*results.get<ffi::AnyBuffer>(i - operands.size()))->untyped_data();
    const auto address = reinterpret_cast<intptr_t>(data);
    if (address % kAlignment) {
      return ffi::Error::InvalidArgument(
          "jaxops: an array is not aligned to 16 bytes. Copy it, or pass implementation=\"xla\".");
    }
    if (static_cast<uint64_t>(places[i]) >= parameter.size()) {
      return ffi::Error::InvalidArgument("jaxops: a buffer's place is outside the parameter");
    }
    parameter[places[i]] = address;
  }
  void* kernel = nullptr;
  if (auto error = find_kernel(key, image, kernel); error.failure()) return error;
  void* parameters[] = {parameter.data()};
  ++launches;
  return start(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr);
}

template <ffi::ExecutionStage stage>
auto signature() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<void*>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("key")
      .template Attr<std::string_view>("image")
      .template Attr<int64_t>("blocks")
      .template Attr<int64_t>("threads")
      .template Attr<ffi::Span<const int64_t>>("words")
      .template Attr<ffi::Span<const int64_t>>("places");
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int jaxops_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }

// The newest CUDA that the driver serves, as 1000 * major + 10 * minor, or 0 with no driver.
extern "C" int jaxops_driver_version() {
  int version = 0;
  return DriverFunction<int*>("cuDriverGetVersion")(&version).failure() ? 0 : version;
}

extern "C" int64_t jaxops_launches() { return launches; }

// They are not marked as fit for command buffers, so XLA never captures a launch into a graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_initialize, initialize,
                              signature<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_execute, launch, signature<ffi::ExecutionStage::kExecute>());

#pragma GCC visibility pop
