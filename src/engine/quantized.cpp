// The engine's handling of quantized matrices. If no kernel takes a format directly, operands are dequantized
// into scratch memory, and results are quantized in a separate pass.
#include <algorithm>

#include "engine/engine.hpp"
#include "engine/validate.hpp"
#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

// Each row of codes starts on a cache line, and the GEMM copies the scales of four adjacent rows at a time.
constexpr int64_t kPitchStep = 128;
constexpr int64_t kScaleStep = 4;

/// The dtype to dequantize to. It is A's if A is unquantized, and otherwise bf16, which holds every 8-bit
/// value exactly.
DType dequantized_dtype(const Product& product) {
  const DType dtype = product.terms.front().a.dtype;
  return is_quantized(dtype) ? DType::BFloat16 : dtype;
}

void require_sizes(int64_t matrices, const Matrix& each) {
  require_size("a quantized tensor's number of matrices", matrices);
  require_size("a quantized tensor's number of rows", each.rows);
  require_size("a quantized tensor's number of columns", each.columns);
}

}  // namespace

Buffer Engine::allocate_quantized(DType format, Shape shape, Blocks blocks, int64_t matrices) {
  const bool is_square = blocks == Blocks::Weights && format != DType::NvFp4;
  Scales scales{.rows = {.block = is_square ? abi::block_of(format) : 1},
                .columns = {.block = abi::block_of(format)}};
  const int64_t row_blocks = ceil_div(shape.rows, scales.rows.block);
  const int64_t column_blocks = ceil_div(shape.columns, scales.columns.block);
  // The FP8 GEMM reads the scales of all its rows for one K block at a time, so those are stored together.
  const bool is_by_block = format == DType::Fp8 && !is_square;
  scales.rows.stride = is_by_block ? 1 : column_blocks;
  scales.columns.stride = is_by_block ? round_up(row_blocks, kScaleStep) : 1;
  scales.rows.outer_stride = blocks == Blocks::Rows ? 1 : 0;
  scales.matrix_stride = round_up(row_blocks, kScaleStep) * column_blocks;

  const int64_t pitch = round_up(std::max<int64_t>(shape.columns, 1), kPitchStep);
  const int64_t code_bytes = bytes_of(format, matrices * shape.rows * pitch);
  const int64_t scale_bytes = matrices * scales.matrix_stride * abi::scale_bytes(format);
  const int64_t outer_count = format != DType::NvFp4 ? 0 : (blocks == Blocks::Rows ? shape.rows : matrices);
  const Buffer memory =
      allocate(DType::Bool, 1, code_bytes + scale_bytes + bytes_of(DType::Float32, outer_count));
  scales.data = memory.column_range(code_bytes, scale_bytes).data;
  scales.outer = static_cast<float*>(memory.column_range(code_bytes + scale_bytes, 0).data);
  return {{memory.data, format, shape.rows, shape.columns, pitch, 1, scales}, memory.owner};
}

void Engine::quantize(QuantizeParams params) {
  const Matrix& first = params.to.front();
  require_sizes(params.stack.count, first);
  if (params.stack.count * first.rows * first.columns == 0) {
    const bool has_outer = first.dtype == DType::NvFp4 && first.scales.rows.outer_stride == 0;
    return copy(1.0,
                Matrix::row_major(first.scales.outer, DType::Float32, has_outer ? params.stack.count : 0, 1));
  }
  const Buffer largest = first.dtype == DType::NvFp4 ? largest_under_outer_scales(params) : Buffer();
  params.outer_largest = static_cast<const float*>(largest.data);
  launch(params);
}

void Engine::search_scales(QuantizeParams params, const std::optional<Matrix>& factor) {
  const Matrix first = params.to.front();
  require_sizes(params.stack.count, first);
  if (params.stack.count * first.rows * first.columns == 0) return quantize(params);
  const Buffer largest = largest_under_outer_scales(params);
  params.outer_largest = static_cast<const float*>(largest.data);
  const Buffer errors =
      factor ? allocate(DType::Float32, params.stack.count * first.rows, first.columns) : Buffer();
  launch(ScaleSearchParams{params, factor, static_cast<float*>(errors.data)});
}

void Engine::dequantize(const DequantizeParams& params) {
  require_sizes(params.stack.count, params.to);
  require_readable_codes(params.from);
  if (params.stack.count * params.to.rows * params.to.columns > 0) launch(params);
}

Buffer Engine::largest_under_outer_scales(const QuantizeParams& params) {
  static const Program program =
      Program::trace("largest_magnitude", [](Tile values) { return amax(abs(values)); });
  const Matrix& first = params.to.front();
  const int64_t matrices = params.stack.count;
  Buffer by_row = allocate(DType::Float32, matrices * first.rows, 1);
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    Matrix from = params.from;
    from.data = static_cast<char*>(from.data) + bytes_of(from.dtype, matrix * params.stack.from_stride);
    run(program, Shape{first.rows, first.columns},
        {params.rows.sources ? Operand::gathered(from, *params.rows.sources) : from},
        {by_row.row_range(matrix * first.rows, first.rows)}, params.rows.count);
  }
  if (first.scales.rows.outer_stride != 0) return by_row;
  Buffer by_matrix = allocate(DType::Float32, matrices, 1);
  run(program, Shape{matrices, first.rows},
      {Matrix::row_major(by_row.data, by_row.dtype, matrices, first.rows)}, {by_matrix});
  return by_matrix;
}

void Engine::run_then_quantize(const Call& call, const std::vector<Result>& results,
                               const std::optional<Matrix>& row_count) {
  std::vector<Result> plain = results;
  std::vector<Buffer> scratch;
  for (Result& result : plain) {
    if (!result.matrix && !result.quantized.empty()) {
      const Matrix& copy = result.quantized.front();
      result = Result::padded(scratch.emplace_back(allocate(DType::BFloat16, copy.rows, copy.columns)));
    }
    result.quantized.clear();
  }
  call(plain);
  for (int i = 0; i < count_of(results); ++i) {
    if (results[i].quantized.empty()) continue;
    // The fused quantizing store rounds to bf16 first, whatever the result's dtype, so this pass does the
    // same.
    const Buffer values = packed(DType::BFloat16, plain[i].matrix.value());
    quantize({values, results[i].quantized, {}, {.count = row_count}});
  }
}

void Engine::run_without_fused_formats(const Program& program, Product product,
                                       std::optional<Grouping> grouping, const std::vector<Operand>& operands,
                                       const std::vector<Result>& results,
                                       const std::string& fallback_reason) {
  const auto run_again = [&](const std::vector<Result>& targets) {
    grouping ? run(program, product, *grouping, operands, targets) : run(program, product, operands, targets);
  };
  if (has_quantized_copy(results)) return run_then_quantize(run_again, results, product.row_count);

  const bool is_fp8 = is_all(DType::Fp8, product);
  const DType dtype = dequantized_dtype(product);
  std::vector<Buffer> scratch;
  // Dequantize only the input at first, because a kernel may then take the weights as they are.
  if (is_quantized(product.terms.front().a.dtype)) {
    for (Term& term : product.terms) term.a = scratch.emplace_back(dequantized(term.a, dtype, {}));
  } else {
    const bool is_stack = grouping && grouping->axis == Grouping::Axis::Rows;
    const BatchStrides stack =
        is_stack ? BatchStrides{grouping->groups.count, grouping->stride} : BatchStrides{};
    for (Term& term : product.terms) {
      for (Matrix& b : term.b) {
        if (!is_quantized(b.dtype)) continue;
        b = scratch.emplace_back(dequantized(b, dtype, stack));
        if (is_stack) grouping->stride = stride_in_stack(b);
      }
    }
  }
  run_again(results);
  // Only FP8 has a fused kernel to fall back from. For the other formats, dequantizing is the normal path.
  if (is_fp8) report_fallback(fallback_reason);
}

Buffer Engine::dequantized(const Matrix& matrix, DType dtype, BatchStrides stack) {
  if (!is_stored_by_rows(matrix)) return dequantized(matrix.transposed(), dtype, stack).transposed();
  // A single column would get no padding, without which TMA cannot address its rows.
  Buffer values = allocate(dtype, stack.count * matrix.rows, std::max<int64_t>(matrix.columns, 2));
  values.rows = matrix.rows;
  values.columns = matrix.columns;
  stack.to_stride = stride_in_stack(values);
  dequantize({matrix, values, stack});
  return values;
}

}  // namespace stretto::detail
