// Building messages and generated source, and refusing bad arguments.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "stretto/matrix.hpp"

namespace stretto {

std::ostream& operator<<(std::ostream& stream, DType dtype);
/// Shape and dtype, such as "3 x 4 bfloat16".
std::ostream& operator<<(std::ostream& stream, const Matrix& matrix);

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());  // Generated source must not gain thousands separators.
  stream << std::boolalpha;
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn]] void refuse(const Parts&... message) {
  throw std::invalid_argument(text(message...));
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) refuse(message...);
}

}  // namespace stretto
