// How a handler sees a call from XLA. Only ffi.cc knows XLA's own types.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string_view>

#include "work.h"

namespace jaxops {

// A buffer as rows, along its first axis, by columns. An absent one has no data.
struct Array {
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  int64_t size() const { return rows * columns; }
  // The table whose rows `index` names. With an absent index, edge e has row e.
  Table by(const Array& index) const { return {data, rows, index.as<int32_t>()}; }

  void* data = nullptr;
  int64_t rows = 0, columns = 1;
  Type type = Type::kF32;
  int64_t last_axis = 1;  // its size
};

// Operands and attributes have the names that `call` in library.py was given.
class Call {
 public:
  virtual Array operand(std::string_view name) const = 0;
  virtual Array result(size_t number) const = 0;
  virtual int64_t number(std::string_view attribute) const = 0;
  virtual std::string_view text(std::string_view attribute) const = 0;

  // XLA's thread pool.
  virtual int64_t threads() const = 0;
  virtual void schedule(std::function<void()> task) const = 0;

 protected:
  ~Call() = default;
};

// A static one of these makes `function` the handler of that name. What the function throws becomes
// a Python error.
struct Handler {
  Handler(const char* name, void (*function)(const Call&));
};

}  // namespace jaxops
