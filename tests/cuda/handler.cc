// Lets XLA's CPU client call the real launcher, with the stream and the stage of initializing
// that a CPU does not have. Each thread has a stream of its own, as if it drove one GPU.

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler *emulator_initialize, *emulator_execute;
}

namespace {

// XLA packs buffers side by side, where ASan would miss an overrun. So each gets an allocation.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kApart = true;
#else
constexpr bool kApart = false;
#endif

size_t bytes(const XLA_FFI_Buffer& buffer) {
  const bool is_half =
      buffer.dtype == XLA_FFI_DataType_F16 || buffer.dtype == XLA_FFI_DataType_BF16;
  size_t size = is_half ? 2 : buffer.dtype == XLA_FFI_DataType_F64 ? 8 : 4;
  for (int axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  return size;
}

struct Moved {
  XLA_FFI_Buffer* buffer;
  void* home;
  std::shared_ptr<char[]> copy;
};

}  // namespace

extern "C" XLA_FFI_Error* emulator_handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start) return emulator_execute(frame);  // XLA only asks what this is

  std::vector<Moved> all;
  for (int64_t i = 0; i < frame->args.size + frame->rets.size; ++i) {
    const bool is_result = i >= frame->args.size;
    auto* buffer = static_cast<XLA_FFI_Buffer*>(is_result ? frame->rets.rets[i - frame->args.size]
                                                          : frame->args.args[i]);
    Moved moved{buffer, buffer->data, nullptr};
    const auto twin =
        std::find_if(all.begin(), all.end(), [&](auto& other) { return other.home == moved.home; });
    if (twin != all.end()) {
      moved.copy = twin->copy;
    } else {
      // What is left unwritten then shows: as a huge value, or as an id of 0 that is not padding.
      if (is_result)
        memset(moved.home, buffer->dtype == XLA_FFI_DataType_S32 ? 0 : 0x7f, bytes(*buffer));
      if (kApart) {
        moved.copy.reset(new char[bytes(*buffer)]);
        memcpy(moved.copy.get(), moved.home, bytes(*buffer));
      }
    }
    if (kApart) buffer->data = moved.copy.get();
    all.push_back(moved);
  }

  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    thread_local int stream;
    args->stream = &stream;
    return nullptr;
  };
  XLA_FFI_CallFrame with_stream = *frame;
  with_stream.api = &api;
  with_stream.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  XLA_FFI_Error* error = emulator_initialize(&with_stream);
  with_stream.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (!error) error = emulator_execute(&with_stream);

  for (int64_t i = 0; kApart && i < int64_t(all.size()); ++i) {
    if (i >= frame->args.size) memcpy(all[i].home, all[i].copy.get(), bytes(*all[i].buffer));
    all[i].buffer->data = all[i].home;
  }
  return error;
}
