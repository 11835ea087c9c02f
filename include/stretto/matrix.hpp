// A view of memory that the caller owns.
#pragma once

#include <cstdint>

#include "stretto/kinds.hpp"

namespace stretto {

/// A strided two-dimensional view. Strides count elements. A per-row vector is M x 1, a per-column
/// vector 1 x N and a number 1 x 1.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::Float32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  static Matrix row_major(void* data, DType dtype, int64_t rows, int64_t columns) {
    return {data, dtype, rows, columns, columns, 1};
  }

  [[nodiscard]] Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  [[nodiscard]] Matrix row_range(int64_t first, int64_t count) const {
    return {static_cast<char*>(data) + first * row_stride * size_of(dtype),
            dtype,
            count,
            columns,
            row_stride,
            column_stride};
  }

  [[nodiscard]] Matrix column_range(int64_t first, int64_t count) const {
    return transposed().row_range(first, count).transposed();
  }
};

}  // namespace stretto
