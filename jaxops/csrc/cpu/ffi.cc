// The one entry point that XLA calls. It finds the handler that the call names, and runs it.
#include "xla/ffi/api/ffi.h"

#include <map>
#include <string>

#include "tasks.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

auto& handlers() {
  static std::map<std::string, void (*)(const Call&), std::less<>> all;
  return all;
}

Array array_of(const ffi::AnyBuffer& buffer) {
  // XLA may give an empty buffer no address, which here would mean an absent one.
  alignas(8) static char nothing[8];
  const auto shape = buffer.dimensions();
  Array array{buffer.untyped_data() ? buffer.untyped_data() : nothing,
              shape.size() > 0 ? shape[0] : 1};
  for (size_t axis = 1; axis < shape.size(); ++axis) array.columns *= shape[axis];
  if (shape.size() > 0) array.last_axis = shape.back();
  switch (buffer.element_type()) {
    case ffi::F16: array.type = Type::kF16; break;
    case ffi::BF16: array.type = Type::kBF16; break;
    case ffi::F32: array.type = Type::kF32; break;
    case ffi::F64: array.type = Type::kF64; break;
    case ffi::S32: array.type = Type::kI32; break;
    default: array.type = Type::kI64;
  }
  return array;
}

class XlaCall final : public Call {
 public:
  XlaCall(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
          ffi::Dictionary attributes)
      : pool_(pool),
        operands_(operands),
        results_(results),
        attributes_(attributes),
        names_(text("operands")) {}

  Array operand(std::string_view name) const override {
    for (size_t i = 0, start = 0; i < operands_.size() && start < names_.size(); ++i) {
      const std::string_view own = names_.substr(start, names_.find(' ', start) - start);
      if (own == name) return array_of(*operands_.get<ffi::AnyBuffer>(i));
      start += own.size() + 1;
    }
    return {};
  }

  Array result(size_t number) const override {
    if (number >= results_.size()) return {};
    const ffi::AnyBuffer buffer = **results_.get<ffi::AnyBuffer>(number);
    prefer_huge_pages(buffer.untyped_data(), buffer.size_bytes());
    return array_of(buffer);
  }

  int64_t number(std::string_view name) const override { return attribute<int64_t>(name); }
  std::string_view text(std::string_view name) const override {
    return attribute<std::string_view>(name);
  }

  int64_t threads() const override { return std::max<int64_t>(1, pool_.num_threads()); }
  void schedule(std::function<void()> task) const override { pool_.Schedule(std::move(task)); }

 private:
  template <class T>
  T attribute(std::string_view name) const {
    if (const auto found = attributes_.get<T>(name); found.has_value()) return *found;
    throw std::runtime_error("jaxops: a call has no attribute '" + std::string(name) +
                             "'. If another version of jaxops compiled it, compile it again.");
  }

  mutable ffi::ThreadPool pool_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  std::string_view names_;  // of the operands, with spaces between
};

ffi::Error execute(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    const XlaCall call(pool, operands, results, attributes);
    const auto found = handlers().find(call.text("handler"));
    if (found == handlers().end()) return ffi::Error::Internal("jaxops: no such handler");
    found->second(call);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {
        ffi::ErrorCode::kResourceExhausted,
        "jaxops: out of memory for a kernel's partial results. Use fewer segments or features."};
  } catch (const std::out_of_range& error) {
    return {ffi::ErrorCode::kOutOfRange, error.what()};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

}  // namespace

Handler::Handler(const char* name, void (*function)(const Call&)) { handlers()[name] = function; }

#pragma GCC visibility push(default)

extern "C" int jaxops_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }
extern "C" int64_t jaxops_take_scratch_peak() { return Scratch::take_peak(); }

extern "C" const char* jaxops_handler_names() {
  static const std::string names = [] {
    std::string all;
    for (const auto& handler : handlers()) all += handler.first + " ";
    return all;
  }();
  return names.c_str();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_execute, execute,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

#pragma GCC visibility pop

}  // namespace jaxops
