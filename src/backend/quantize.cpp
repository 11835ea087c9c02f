#include "backend/quantize.hpp"

namespace stretto::detail {
namespace {

constexpr int64_t kRowAlignment = 16;

abi::QuantizedView view_of(const abi::Strided& values, const Matrix& quantized, int64_t matrices,
                           int64_t stride) {
  const Scales& scales = quantized.scales;
  return {.values = values,
          .codes = strided(quantized, stride),
          .scales = {scales.data, quantized.dtype, scales.matrix_stride, scales.rows.stride,
                     scales.columns.stride},
          .outer = {scales.outer, DType::Float32, 1, scales.rows.outer_stride, 0},
          .matrices = static_cast<int>(matrices),
          .rows = static_cast<int>(quantized.rows),
          .columns = static_cast<int>(quantized.columns),
          .block_rows = static_cast<int>(scales.rows.block),
          .block_columns = static_cast<int>(scales.columns.block)};
}

}  // namespace

void* first_scale(const Matrix& quantized) {
  const auto offset = [](const ScaleAxis& axis) { return axis.first / axis.block * axis.stride; };
  const Scales& scales = quantized.scales;
  return static_cast<char*>(scales.data) +
         (offset(scales.rows) + offset(scales.columns)) * abi::scale_bytes(quantized.dtype);
}

abi::Strided strided(const Matrix& matrix, int64_t matrix_stride) {
  return {matrix.data, matrix.dtype, matrix_stride, matrix.row_stride, matrix.column_stride};
}

abi::RowChoice choice_of(const ChosenRows& rows) {
  const auto address = [](const std::optional<Matrix>& matrix) { return matrix ? matrix->data : nullptr; };
  return {static_cast<const abi::Index*>(address(rows.sources)), static_cast<const int*>(address(rows.count)),
          static_cast<const int*>(address(rows.unless_zero))};
}

abi::Quantization quantization_of(const QuantizeParams& params, const Matrix& to) {
  abi::QuantizedView view =
      view_of(strided(params.from, params.stack.from_stride), to, params.stack.count, params.stack.to_stride);
  view.scales.data = first_scale(to);
  return {view, choice_of(params.rows), params.outer_largest};
}

abi::ScaleSearch search_of(const ScaleSearchParams& params) {
  const Matrix& to = params.quantize.to.front();
  return {quantization_of(params.quantize, to),
          params.quantize.outer_largest,
          params.factor ? static_cast<const float*>(params.factor->data) : nullptr,
          {params.errors, DType::Float32, to.rows * to.columns, to.columns, 1}};
}

abi::Dequantization dequantization_of(const DequantizeParams& params) {
  const bool transposes = !is_stored_by_rows(params.from);
  const Matrix from = transposes ? params.from.transposed() : params.from;
  const Matrix to = transposes ? params.to.transposed() : params.to;
  return {view_of(strided(to, params.stack.to_stride), from, params.stack.count, params.stack.from_stride),
          static_cast<int>(from.scales.rows.first), static_cast<int>(from.scales.columns.first)};
}

std::optional<abi::Fp8Operand> fp8_operand_of(const Matrix& quantized, int64_t matrix_stride) {
  if (quantized.dtype != DType::Fp8 && quantized.dtype != DType::MxFp8) return std::nullopt;
  const auto& [data, outer, rows, columns, scale_matrix_stride] = quantized.scales;
  const auto offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(quantized.data)) |
                       quantized.row_stride | matrix_stride;
  const bool has_own_blocks =
      columns.block == abi::block_of(quantized.dtype) && (rows.block == 1 || rows.block == columns.block);
  if (!is_stored_by_rows(quantized) || offsets % kRowAlignment != 0 || !has_own_blocks ||
      rows.first % rows.block != 0 || columns.first % columns.block != 0)
    return std::nullopt;
  return abi::Fp8Operand{.codes = static_cast<unsigned char*>(quantized.data),
                         .scales = first_scale(quantized),
                         .pitch = quantized.row_stride,
                         .matrix_stride = matrix_stride,
                         .scale_matrix_stride = scale_matrix_stride,
                         .scale_block_stride = columns.stride,
                         .scale_row_stride = static_cast<int>(rows.stride),
                         .rows = static_cast<int>(quantized.rows),
                         .columns = static_cast<int>(quantized.columns)};
}

}  // namespace stretto::detail
