// Reading and writing elements of any dtype in host memory, as fp32.
#pragma once

#include "stretto/matrix.hpp"

namespace stretto::cpu {

/// Rounds to the nearest value of a floating-point dtype, with ties to even.
float round_to(DType dtype, float value);

/// One of the two 16-bit elements whose bits `word` holds, and the word that holds two rounded values.
float unpacked(DType dtype, float word, int position);
float packed(DType dtype, float first, float second);

void load_row(const Matrix& matrix, int64_t row, int64_t first_column, int64_t count, float* values);
void store_row(const Matrix& matrix, int64_t row, int64_t first_column, int64_t count, const float* values,
               Store store);

/// The host's implementation of the `Values` parameter of kernels/quantize/abi.hpp.
struct SingleElements {
  static float load(void* data, DType dtype, int64_t offset);
  static void store(void* data, DType dtype, int64_t offset, float value);
};

}  // namespace stretto::cpu
