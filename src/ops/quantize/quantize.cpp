#include "stretto/quantize.hpp"

#include "engine/engine.hpp"
#include "ops/arguments.hpp"
#include "ops/outputs.hpp"
#include "support/arithmetic.hpp"

namespace stretto {
namespace {

constexpr int64_t kMaxBlockSide = int64_t{1} << 30;

void check_block(DType format, Shape block) {
  require(is_quantized(format), "`format` is ", format, ", but must be fp8, mxfp8 or nvfp4.");
  require(std::min(block.rows, block.columns) > 0 && std::max(block.rows, block.columns) <= kMaxBlockSide,
          "`block` is ", block.rows, " x ", block.columns, ", but each side must be from 1 to ",
          kMaxBlockSide, ".");
  require(format != DType::NvFp4 || (block.rows == 1 && block.columns == abi::kNvFp4Block), "`block` is ",
          block.rows, " x ", block.columns,
          R"(, but "nvfp4" only has blocks of 16 along a row. Leave it out.)");
}

/// The shapes of a quantized tensor's parts.
struct Parts {
  Parts(DType format, int64_t count, Shape shape, Shape block)
      : scale_rows(ceil_div(shape.rows, block.rows)),
        codes{kByte, count * shape.rows, bytes_of(format, shape.columns)},
        scales{format == DType::Fp8 ? DType::Float32 : kByte, count * scale_rows,
               ceil_div(shape.columns, block.columns)} {}

  int64_t scale_rows;  // Of each matrix.
  detail::OutputShape codes;
  detail::OutputShape scales;
};

void require_part(const char* name, const Matrix& part, const detail::OutputShape& shape) {
  require(part.rows == shape.rows.fixed && part.columns == shape.columns.fixed && part.dtype == shape.dtype,
          "A quantized tensor's ", name, " are ", part.rows, " x ", part.columns, " of ", size_of(part.dtype),
          " byte(s), but must be ", shape.rows.fixed, " x ", shape.columns.fixed, " of ",
          size_of(shape.dtype), ".");
}

Shape checked_block(const Quantize& call) {
  detail::require_floating("tensor", call.tensor);
  const Shape block = call.block.value_or(default_block(call.format));
  check_block(call.format, block);
  require(!call.search || call.format == DType::NvFp4, "`search` is set and `format` is ", call.format,
          ", but only nvfp4 has scales to search. Leave it out.");
  if (call.factor) {
    const int64_t columns = call.tensor.first.columns;
    require(call.search, "`factor` is given without `search`. Set that too.");
    detail::require_matrix("factor", call.factor, {columns, columns},
                           "a row and a column for each column of `tensor`");
    detail::require_dtype(call.factor->dtype == DType::Float32, "`factor` is ", call.factor->dtype,
                          ", but must be float32.");
    detail::require_contiguous("factor", *call.factor);
  }
  return block;
}

void require_alike(const MatrixStack& from, const MatrixStack& to) {
  require(
      from.count == to.count && from.first.rows == to.first.rows && from.first.columns == to.first.columns,
      from.count, " matrices of ", from.first, " cannot be converted into ", to.count, " of ", to.first, ".");
}

}  // namespace

Shape default_block(DType format) {
  if (format == DType::Fp8) return {abi::block_of(format), abi::block_of(format)};
  return {1, abi::block_of(format)};
}

MatrixStack Quantized::weights() const {
  check_block(format, block);
  const Parts parts(format, count, shape, block);
  require_part("codes", codes, parts.codes);
  require_part("scales", scales, parts.scales);
  require(codes.rows * codes.columns == 0 || detail::row_pitch(codes),
          "A quantized tensor's codes must be contiguous.");

  const int64_t bytes_in_row = codes.rows > 1 ? codes.row_stride : codes.columns;
  const int64_t row_stride = format == DType::NvFp4 ? 2 * bytes_in_row : bytes_in_row;
  Matrix first{codes.data,
               format,
               shape.rows,
               shape.columns,
               row_stride,
               1,
               {.data = scales.data,
                .rows = {.block = block.rows, .stride = scales.row_stride},
                .columns = {.block = block.columns, .stride = scales.column_stride},
                .matrix_stride = count > 1 ? parts.scale_rows * scales.row_stride : 0}};
  if (format == DType::NvFp4) {
    require(outer && outer->dtype == DType::Float32 && outer->rows * outer->columns == count,
            "A quantized tensor in nvfp4 needs one float32 outer scale for each of its ", count,
            " matrices.");
    detail::require_contiguous("outer", *outer);
    first.scales.outer = static_cast<float*>(outer->data);
  }
  return {first, count, shape.rows * row_stride};
}

Quantized allocate_outputs(const Quantize& call, const Allocator& allocate) {
  const Shape shape{call.tensor.first.rows, call.tensor.first.columns};
  Quantized outputs{call.format, call.tensor.count, shape, checked_block(call), {}, {}, {}};
  const Parts parts(outputs.format, outputs.count, shape, outputs.block);
  const detail::OutputList list(0, allocate);
  list.result("codes", outputs.codes, parts.codes);
  list.result("scales", outputs.scales, parts.scales);
  list.result("outer", outputs.outer, call.format == DType::NvFp4, {DType::Float32, outputs.count, 1});
  return outputs;
}

void forward(const Context& context, const Quantize& call, const Quantized& outputs) {
  const Shape block = checked_block(call);
  require(outputs.format == call.format && outputs.block.rows == block.rows &&
              outputs.block.columns == block.columns,
          "The outputs have another format or block. Call allocate_outputs with the same arguments.");
  const MatrixStack to = outputs.weights();
  require_alike(call.tensor, to);
  detail::require_contiguous("codes", outputs.codes);
  const detail::QuantizeParams params{
      call.tensor.first, {to.first}, {to.count, call.tensor.stride, to.stride}};
  detail::Engine engine(context);
  call.search ? engine.search_scales(params, call.factor) : engine.quantize(params);
}

void dequantize(const Context& context, const MatrixStack& quantized, const MatrixStack& values) {
  require(is_quantized(quantized.first.dtype), "`quantized` is ", quantized.first,
          ", but must come from Quantized::weights.");
  detail::require_floating("values", values);
  require_alike(quantized, values);
  detail::Engine(context).dequantize(
      {quantized.first, values.first, {values.count, quantized.stride, values.stride}});
}

}  // namespace stretto
