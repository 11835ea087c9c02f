// The kernels that quantize and dequantize matrices, and conversions from a Matrix to the structs that
// kernels take.
#pragma once

#include <optional>
#include <vector>

#include "backend/launch.hpp"
#include "kernels/quantize/search.hpp"
#include "stretto/matrix.hpp"

namespace stretto::detail {

/// The number of matrices in a batch, and the elements from one to the next in the source and in the
/// destination.
struct BatchStrides {
  int64_t count = 1;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

/// The rows to quantize, as in abi::RowChoice. `sources` is a column of int64, and the other two are int32
/// counts on the device.
struct ChosenRows {
  std::optional<Matrix> sources = std::nullopt;
  std::optional<Matrix> count = std::nullopt;
  std::optional<Matrix> unless_zero = std::nullopt;
};

/// The batch stride of matrices that follow each other without a gap.
inline int64_t stride_in_stack(const Matrix& first) {
  return first.column_stride == 1 ? first.rows * first.row_stride : first.columns * first.column_stride;
}

struct QuantizeParams {
  Matrix from;
  /// The copies to write, which share a format and a shape. Each must start at a scale block's boundary. Up
  /// to 16 bytes of padding after each row may be overwritten.
  std::vector<Matrix> to;
  BatchStrides stack = {};
  ChosenRows rows = {};
  /// For NvFp4: the largest magnitude under each outer scale.
  const float* outer_largest = nullptr;
};

/// Quantizes to NvFp4 as kernels/quantize/search.hpp describes.
struct ScaleSearchParams {
  /// It has one copy, with an outer scale for each matrix, and chooses no rows.
  QuantizeParams quantize;
  std::optional<Matrix> factor = std::nullopt;
  /// With a factor, fp32 scratch memory for as many elements as are quantized.
  float* errors = nullptr;
};

struct DequantizeParams {
  Matrix from;
  Matrix to;
  BatchStrides stack = {};
};

/// The address of the scale of the view's first block.
void* first_scale(const Matrix& quantized);

abi::Strided strided(const Matrix& matrix, int64_t matrix_stride);
abi::RowChoice choice_of(const ChosenRows& rows);
abi::Quantization quantization_of(const QuantizeParams& params, const Matrix& to);
/// The errors are row-major.
abi::ScaleSearch search_of(const ScaleSearchParams& params);
/// Transposes both matrices if need be, so that the codes are row-major.
abi::Dequantization dequantization_of(const DequantizeParams& params);

/// Whether the codes are row-major.
inline bool is_stored_by_rows(const Matrix& quantized) { return quantized.column_stride == 1; }

/// Describes a matrix to the FP8 kernels, if they can take it. It must be 8-bit, row-major and aligned, and
/// start at a scale block's boundary. Its blocks must have the format's standard length, and be square or one
/// row high.
std::optional<abi::Fp8Operand> fp8_operand_of(const Matrix& quantized, int64_t matrix_stride = 0);

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::QuantizeParams& params);
void launch(Launcher& launcher, const detail::ScaleSearchParams& params);
void launch(Launcher& launcher, const detail::DequantizeParams& params);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::QuantizeParams& params);
void launch(Host host, const detail::ScaleSearchParams& params);
void launch(Host host, const detail::DequantizeParams& params);
}  // namespace stretto::cpu
