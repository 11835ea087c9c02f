#include "engine/engine.hpp"

#include <algorithm>
#include <numeric>

#include "backend/diagnostics.hpp"
#include "backend/moe.hpp"
#include "cpu/cpu_backend.hpp"
#include "cuda/cuda_backend.hpp"
#include "engine/execution.hpp"
#include "engine/fault.hpp"
#include "engine/validate.hpp"
#include "program/program_state.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto {

void run(const Context& context, const Program& program, const Product& product,
         const std::vector<Operand>& operands, const std::vector<Result>& results) {
  detail::Engine(context).run(program, product, operands, results);
}

void run(const Context& context, const Program& program, Shape shape, const std::vector<Operand>& operands,
         const std::vector<Result>& results) {
  detail::Engine(context).run(program, shape, operands, results);
}

namespace detail {
namespace {

bool quantizes_outside_gemm(const KernelSequence& sequence, const std::vector<Result>& results) {
  const auto is_quantized_result = [&](Slot slot) {
    return slot.kind == Slot::Kind::Result && !results[slot.index].quantized.empty();
  };
  return std::any_of(sequence.kernels.begin(), sequence.kernels.end(), [&](const KernelGraph& kernel) {
    return kernel.graph.accumulators == 0 &&
           std::any_of(kernel.results.begin(), kernel.results.end(), is_quantized_result);
  });
}

const Program& plain_product() {
  static const Program program =
      Program::trace("sum_of_products", [](Accumulator product) { return product; });
  return program;
}

}  // namespace

Engine::Engine(const Context& context)
    : backend_(context.device == Device::Cuda ? cuda::make_backend(context) : cpu::make_backend(context)) {
  if (!is_dry_run(context)) throw_device_fault();
}

void Engine::run(const Program& program, Shape shape, const std::vector<Operand>& operands,
                 const std::vector<Result>& results, const std::optional<Matrix>& row_count) {
  require(program.accumulators() == 0,
          "the program has accumulators, so it takes a Product instead of a Shape.");
  validate_call(program, shape, operands, results);
  if (has_quantized_copy(results)) {
    const auto call = [&](const std::vector<Result>& plain) {
      run(program, shape, operands, plain, row_count);
    };
    return run_then_quantize(call, results, row_count);
  }
  Execution(*backend_, sequence_for(program, operands, results, Accumulators::InMemory),
            {.shape = shape, .operands = operands, .results = results, .row_count = row_count})
      .run();
}

void Engine::run(const Program& program, const Product& product, const std::vector<Operand>& operands,
                 const std::vector<Result>& results) {
  const Shape shape = validate_product(product, program.accumulators());
  validate_call(program, shape, operands, results);
  const std::optional<std::string> fallback_reason = run_fused(program, product, shape, operands, results);
  if (!fallback_reason) return;
  const bool multiplies_as_is =
      !has_quantized_operand(product) || backend_->dequantizes_in_registers(product);
  if (!multiplies_as_is || has_quantized_copy(results))
    return run_without_fused_formats(program, product, std::nullopt, operands, results, *fallback_reason);
  run_general(program, product, shape, operands, results, *fallback_reason);
}

void Engine::run(const Program& program, const Product& first, Batch batch,
                 const std::vector<Operand>& operands, const std::vector<Result>& results) {
  const Shape shape = validate_batch(first, batch, program.accumulators());
  validate_call(program, shape, operands, results);
  if (const std::optional<std::string> fallback_reason =
          run_fused(program, first, shape, operands, results, batch))
    run_general(program, first, shape, operands, results, *fallback_reason, batch);
}

void Engine::run(const Program& program, const Product& first, const Grouping& grouping,
                 const std::vector<Operand>& operands, const std::vector<Result>& results) {
  const Shape shape = validate_product(first, program.accumulators());
  validate_call(program, shape, operands, results);
  const std::optional<std::string> fallback_reason =
      run_fused(program, first, shape, operands, results, std::nullopt, &grouping);
  if (!fallback_reason) return;
  if (has_quantized_operand(first) || has_quantized_copy(results))
    return run_without_fused_formats(program, first, grouping, operands, results, *fallback_reason);
  if (grouping.dispatch) launch(row_move(*grouping.dispatch));
  if (grouping.axis == Grouping::Axis::Rows)
    return run_rows_by_group(program, first, grouping, shape, operands, results, *fallback_reason);
  run_k_by_group(program, first, grouping, shape, operands, results.at(0), *fallback_reason);
}

std::vector<Buffer> Engine::reduce_blocks(const BlockwiseProgram& program, const Product& product,
                                          const std::vector<Operand>& operands,
                                          const std::vector<Result>& tiles) {
  const Shape shape = validate_product(product, program.by_row.accumulators());
  std::vector<Buffer> one_block(program.by_row.results().size() - tiles.size());
  for (Buffer& reduction : one_block) reduction = allocate(DType::Float32, shape.rows, 1);
  std::vector<Result> results(one_block.begin(), one_block.end());
  results.insert(results.end(), tiles.begin(), tiles.end());
  validate_call(program.by_row, shape, operands, results);

  Outcome blocks{{}, fallback_reason_for(shape)};
  if (!blocks.fallback_reason) {
    const KernelSequence& sequence =
        sequence_for(program.by_head, operands, results, Accumulators::InRegisters);
    blocks = Execution(*backend_, sequence, {shape, operands, results, &product}).run_first_kernel();
  }
  if (!blocks.fallback_reason) return blocks.partials;
  run_general(program.by_row, product, shape, operands, results, *blocks.fallback_reason);
  return one_block;
}

void Engine::combine_blocks(const BlockwiseProgram& program, const std::vector<Buffer>& blocks,
                            const std::vector<Operand>& later_operands, const std::vector<Result>& results,
                            const std::optional<Matrix>& row_count) {
  const Shape shape{blocks.front().rows, blocks.front().columns};
  std::vector<Operand> all(blocks.begin(), blocks.end());
  all.insert(all.end(), later_operands.begin(), later_operands.end());
  validate_call(program.combine, shape, all, results);
  Execution(
      *backend_, sequence_for(program.combine, all, results, Accumulators::InMemory),
      {.shape = shape, .operands = all, .results = results, .row_count = row_count, .reads_partials = true})
      .run();
}

std::optional<std::string> Engine::fallback_reason_for(Shape shape) const {
  if (context().force_general_path) return "the general path is forced";
  if (shape.rows == 0 || shape.columns == 0) return "the result is empty";
  return std::nullopt;
}

/// Tries to run the product and its epilogue as one kernel. If it returns a fallback reason, nothing ran.
std::optional<std::string> Engine::run_fused(const Program& program, const Product& product, Shape shape,
                                             const std::vector<Operand>& operands,
                                             const std::vector<Result>& results,
                                             const std::optional<Batch>& batch, const Grouping* grouping) {
  if (std::optional<std::string> fallback_reason = fallback_reason_for(shape)) return fallback_reason;
  std::vector<Buffer> copies;
  const bool repeats = std::any_of(operands.begin(), operands.end(), std::mem_fn(&Operand::repeats));
  const std::vector<Operand> lengthened =
      repeats ? with_whole_periods(program, shape, operands, copies) : std::vector<Operand>();
  const KernelSequence& sequence = sequence_for(program, operands, results, Accumulators::InRegisters);
  if (quantizes_outside_gemm(sequence, results)) return "a quantized result is not the GEMM's own";
  const Execution::Arguments arguments{.shape = shape,
                                       .operands = repeats ? lengthened : operands,
                                       .results = results,
                                       .product = &product,
                                       .batch = batch,
                                       .grouping = grouping};
  std::optional<std::string> fallback_reason = Execution(*backend_, sequence, arguments).run();
  if (!fallback_reason && !batch && grouping == nullptr)
    show_to_observer(program, product, operands, results);
  return fallback_reason;
}

void Engine::show_to_observer(const Program& program, const Product& product,
                              const std::vector<Operand>& operands,
                              const std::vector<Result>& results) const {
  const Diagnostics* diagnostics = context().diagnostics;
  if (diagnostics == nullptr || !diagnostics->observer || diagnostics->dry_run) return;
  const auto repeat = [&](const Tuning& tuning) {
    Diagnostics unobserved{.tuning = tuning};
    Context other = context();
    other.diagnostics = &unobserved;
    Engine(other).run(program, product, operands, results);
  };
  const Term& first = product.terms.front();
  diagnostics->observer({.program = ProgramState::of(program).graph().name,
                         .rows = first.a.rows,
                         .columns = columns_of(product, 1),
                         .k = k_of(product),
                         .transposed_weights = !row_pitch(first.b.front()),
                         .repeat = repeat});
}

/// The back end needs a repeating tile's period to be a multiple of its granularity. This copies any other
/// tile repeatedly until it is one, as for RoPE tables at a ragged sequence length.
std::vector<Operand> Engine::with_whole_periods(const Program& program, Shape shape,
                                                std::vector<Operand> operands, std::vector<Buffer>& copies) {
  const int64_t granularity = backend_->repeat_granularity();
  for (int i = 0; i < count_of(operands); ++i) {
    const std::optional<Matrix>& tile = operands[i].matrix;
    if (!tile || !operands[i].repeats || program.operands()[i] != Extent::Tile ||
        tile->rows % granularity == 0 || tile->rows >= shape.rows)
      continue;
    const int64_t rows = std::min(std::lcm(tile->rows, granularity), round_up(shape.rows, granularity));
    copies.push_back(allocate(tile->dtype, rows, tile->columns));
    copy(operands[i], copies.back());
    operands[i] = Operand::repeating(copies.back());
  }
  return operands;
}

void Engine::matmul(const Matrix& a, const Matrix& b, const Matrix& out, Store store) {
  const Shape shape = validate_product(product(a, {b}), 1);
  require_shape("the result of a matrix product", out, shape.rows, shape.columns);
  if (shape.rows == 0 || shape.columns == 0) return;
  if (a.columns == 0) return copy(0.0, {out, store});
  if (is_quantized(a.dtype) || is_quantized(b.dtype))
    return run(plain_product(), product(a, {b}), {}, {{out, store}});
  if (row_pitch(out) && (out.dtype == a.dtype || out.dtype == DType::Float32)) {
    return backend_->matmul(in_blas_layout(a), in_blas_layout(b), out, store);
  }
  const Buffer wide = allocate(DType::Float32, shape.rows, shape.columns);
  matmul(a, b, wide);
  copy(wide, {out, store});
}

void Engine::matmul(const Product& product, const Matrix& out) {
  const Term& first = product.terms.front();
  if (product.terms.size() == 1 && first.b.size() == 1 && !is_exact(context()))
    return matmul(first.a, first.b[0], out);
  run(plain_product(), product, {}, {out});
}

bool Engine::sum_outer_products(const Program& identity, const Buffer& a, const Buffer& b,
                                const Matrix& count, const std::optional<Matrix>& all_or_none,
                                const Result& out) {
  const Product counted{{{a.transposed(), {b.transposed()}}}, all_or_none, count};
  const Shape shape = validate_product(counted, 1);
  validate_call(identity, shape, {}, {out});
  const std::optional<std::string> fallback_reason = run_fused(identity, counted, shape, {}, {out});
  if (!fallback_reason) return true;

  // Fall back to the library, which can add to `out` itself. During a graph capture the count cannot be read,
  // so the library must take every row, and those past the count are zeroed first. Outside a capture the
  // zeroing runs on just the first row, which also loads its kernel before any capture needs it.
  static const Program clear = Program::trace("clear_past_count", [](Tile values, Number live_rows) {
    return where(row_index() < live_rows, values, 0);
  });
  const std::optional<int32_t> known = backend_->read_count(count);
  const int64_t cleared = known ? std::min<int64_t>(a.rows, 1) : a.rows;
  for (const Matrix& rows : {a.row_range(0, cleared), b.row_range(0, cleared)})
    run(clear, Shape{rows.rows, rows.columns}, {rows, count}, {rows});
  if (known == 0 && all_or_none) return false;
  const int64_t k = std::clamp<int64_t>(known.value_or(0), cleared, a.rows);
  matmul(a.row_range(0, k).transposed(), b.row_range(0, k).transposed(), out.matrix.value(), out.store);
  report_fallback(*fallback_reason);
  return false;
}

void Engine::copy(const Operand& from, const Result& to) {
  static const Program program = Program::trace("copy", [](Tile values) { return values; });
  run(program, Shape{to.matrix.value().rows, to.matrix.value().columns}, {from}, {to});
}

std::unique_ptr<Download> Engine::start_reading(const Matrix& from) {
  // A kernel makes the copy, because a stream takes many microseconds to change to a copy engine and back.
  std::unique_ptr<Download> download =
      backend_->make_download(bytes_of(from.dtype, from.rows * from.columns));
  copy(from, Matrix::row_major(download->memory(), from.dtype, from.rows, from.columns));
  download->mark_written();
  return download;
}

Buffer Engine::packed(DType dtype, const Matrix& matrix) {
  return matrix.dtype == dtype && row_pitch(matrix) ? Buffer{matrix} : copy_of(matrix, dtype);
}

Buffer Engine::in_blas_layout(const Matrix& matrix) {
  return is_blas_layout(matrix) ? Buffer{matrix} : copy_of(matrix, matrix.dtype);
}

Buffer Engine::copy_of(const Matrix& matrix, DType dtype) {
  Buffer copied = allocate(dtype, matrix.rows, matrix.columns);
  copy(matrix, copied);
  return copied;
}

}  // namespace detail
}  // namespace stretto
