#include "cpu/elements.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "support/text.hpp"

namespace stretto::cpu {
namespace {

struct BFloat16 {
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : static_cast<uint16_t>((wide + 0x7fff + (wide >> 16 & 1)) >> 16);
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  static constexpr float kSmallestNormal = 0x1p-14F;
  static constexpr float kStep = 0x1p-24F;  // The spacing of subnormals.
  static constexpr float kOverflow = 65520;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint16_t kInfinity = 0x7c00;
  static constexpr uint16_t kSign = 0x8000;

  explicit Float16(float value) {
    const float size = std::fabs(value);
    if (size < kSmallestNormal) {
      bits = static_cast<uint16_t>(std::nearbyint(size / kStep));
    } else if (size < kOverflow) {
      const uint32_t wide = std::bit_cast<uint32_t>(size) - kRebias;
      bits = static_cast<uint16_t>((wide + 0xfff + (wide >> 13 & 1)) >> 13);
    } else {
      bits = value != value ? kInfinity | 0x200 : kInfinity;
    }
    if (std::signbit(value)) bits |= kSign;
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & (kSign - 1);
    auto size = std::bit_cast<float>((magnitude << 13) + kRebias);
    if (magnitude < 0x400) size = static_cast<float>(magnitude) * kStep;
    if (magnitude == kInfinity) size = std::numeric_limits<float>::infinity();
    if (magnitude > kInfinity) size = std::numeric_limits<float>::quiet_NaN();
    return (bits & kSign) != 0 ? -size : size;
  }

  uint16_t bits;
};

/// Calls `body` with a pointer of the element's own type.
template <class Body>
void with_elements(void* data, DType dtype, int64_t offset, const Body& body) {
  void* first = static_cast<char*>(data) + offset * size_of(dtype);
  switch (dtype) {
    case DType::Float32: return body(static_cast<float*>(first));
    case DType::BFloat16: return body(static_cast<BFloat16*>(first));
    case DType::Float16: return body(static_cast<Float16*>(first));
    case DType::Int32: return body(static_cast<int32_t*>(first));
    case DType::Int64: return body(static_cast<int64_t*>(first));
    case DType::Bool: return body(static_cast<bool*>(first));
    default: refuse("a ", dtype, " matrix can only be multiplied or dequantized.");
  }
}

template <class Body>
void with_elements(const Matrix& matrix, int64_t row, int64_t column, const Body& body) {
  with_elements(matrix.data, matrix.dtype, row * matrix.row_stride + column * matrix.column_stride, body);
}

}  // namespace

float round_to(DType dtype, float value) {
  if (dtype == DType::BFloat16) return static_cast<float>(BFloat16(value));
  return dtype == DType::Float16 ? static_cast<float>(Float16(value)) : value;
}

float unpacked(DType dtype, float word, int position) {
  if (dtype == DType::BFloat16)
    return static_cast<float>(std::bit_cast<std::array<BFloat16, 2>>(word).at(position));
  return static_cast<float>(std::bit_cast<std::array<Float16, 2>>(word).at(position));
}

float packed(DType dtype, float first, float second) {
  if (dtype == DType::BFloat16) return std::bit_cast<float>(std::array{BFloat16(first), BFloat16(second)});
  return std::bit_cast<float>(std::array{Float16(first), Float16(second)});
}

void load_row(const Matrix& matrix, int64_t row, int64_t first_column, int64_t count, float* values) {
  with_elements(matrix, row, first_column,
                [count, values, stride = matrix.column_stride](const auto* elements) {
                  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(elements[i * stride]);
                });
}

void store_row(const Matrix& matrix, int64_t row, int64_t first_column, int64_t count, const float* values,
               Store store) {
  with_elements(matrix, row, first_column,
                [=, stride = matrix.column_stride]<class Element>(Element* elements) {
                  for (int64_t i = 0; i < count; ++i) {
                    Element& element = elements[i * stride];
                    if (store == Store::Add) {
                      element = static_cast<Element>(static_cast<float>(element) + values[i]);
                    } else if (store == Store::Overwrite || values[i] != 0) {
                      element = static_cast<Element>(values[i]);
                    }
                  }
                });
}

float SingleElements::load(void* data, DType dtype, int64_t offset) {
  float value = 0;
  with_elements(data, dtype, offset, [&](const auto* element) { value = static_cast<float>(*element); });
  return value;
}

void SingleElements::store(void* data, DType dtype, int64_t offset, float value) {
  with_elements(data, dtype, offset,
                [=]<class Element>(Element* element) { *element = static_cast<Element>(value); });
}

}  // namespace stretto::cpu
