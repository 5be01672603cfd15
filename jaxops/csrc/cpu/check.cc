// The handler that fails a program whose traced ids overflow a size.
#include <cstdio>
#include <string>

#include "call.h"

namespace jaxops {
namespace {

// Gives 0, or throws `message` with the count in the place of each "{}". `logs` also prints it.
void check(const Call& call) {
  const int32_t count = *call.operand("count").as<int32_t>();
  *call.result(0).as<int32_t>() = 0;
  if (count <= call.number("limit")) return;
  std::string text(call.text("message"));
  for (size_t at; (at = text.find("{}")) != text.npos;) text.replace(at, 2, std::to_string(count));
  if (call.number("logs")) std::fprintf(stderr, "%s\n", text.c_str());
  throw std::out_of_range(text);
}

const Handler kCheck("check", check);

}  // namespace
}  // namespace jaxops
