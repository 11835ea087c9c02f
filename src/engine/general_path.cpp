// The general path, for products that the fused kernel cannot take. The device's library multiplies into fp32
// scratch memory, and the epilogue then runs as a program without a GEMM. Grouped products are multiplied one
// group at a time, and on the CPU they always take this path.
#include <algorithm>
#include <cmath>

#include "backend/diagnostics.hpp"
#include "backend/moe.hpp"
#include "engine/engine.hpp"
#include "engine/execution.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

/// Splits a product into terms of one K block each.
std::vector<Term> in_blocks(const Product& product) {
  std::vector<Term> blocks;
  for (const Term& term : product.terms) {
    for (int64_t first = 0; first < term.a.columns; first += abi::kTileK) {
      const int64_t k = std::min<int64_t>(abi::kTileK, term.a.columns - first);
      Term& block = blocks.emplace_back(term);
      block.a = block.a.column_range(first, k);
      for (Matrix& b : block.b) b = b.column_range(first, k);
    }
  }
  return blocks;
}

Matrix of_group(Matrix first, const Grouping& grouping, size_t group) {
  first.data =
      static_cast<char*>(first.data) + static_cast<int64_t>(group) * grouping.stride * size_of(first.dtype);
  return first;
}

}  // namespace

void Engine::run_general(const Program& program, const Product& product, Shape shape,
                         const std::vector<Operand>& operands, const std::vector<Result>& results,
                         const std::string& fallback_reason, const Batch& batch) {
  std::vector<Buffer> accumulators(program.accumulators());
  for (Buffer& accumulator : accumulators) accumulator = allocate(DType::Float32, shape.rows, shape.columns);
  const int64_t rows = product.terms.front().a.rows;
  for (int64_t index = 0; index < batch.count; ++index) {
    std::vector<Matrix> outputs;
    for (const Buffer& accumulator : accumulators)
      outputs.push_back(accumulator.row_range(index * rows, rows));
    if (batch.is_precise) {
      multiply_precisely(product_in_batch(product, batch, index), outputs);
    } else {
      multiply_into_memory(product_in_batch(product, batch, index), outputs);
    }
  }
  report_fallback(fallback_reason);
  run_on_accumulators(program, product, shape, operands, results, accumulators);
}

void Engine::run_on_accumulators(const Program& program, const Product& product, Shape shape,
                                 const std::vector<Operand>& operands, const std::vector<Result>& results,
                                 std::span<const Buffer> accumulators) {
  const KernelSequence& sequence = sequence_for(program, operands, results, Accumulators::InMemory);
  Execution(*backend_, sequence, {shape, operands, results, &product, accumulators}).run();
}

void Engine::report_fallback(const std::string& fallback_reason) const {
  if (std::vector<KernelReport>* reports = reports_of(context()); reports != nullptr && !reports->empty())
    reports->back().fallback_reason = fallback_reason;
}

void Engine::multiply_into_memory(const Product& product, const std::vector<Matrix>& outputs) {
  const int64_t all_rows = outputs.front().rows;
  // If the count cannot be read, all rows are multiplied. That is slower but correct, because the epilogue
  // ignores the rows past the count.
  const int64_t row_count =
      product.row_count ? backend_->read_count(*product.row_count).value_or(all_rows) : all_rows;
  const int64_t rows = std::clamp<int64_t>(row_count, 0, all_rows);
  const std::optional<int32_t> depth_count =
      product.depth_count ? backend_->read_count(*product.depth_count) : std::nullopt;
  require(!product.depth_count || depth_count || is_dry_run(context()),
          "a GEMM with its K on the device cannot take the general path while a graph is being captured.");

  Store store = Store::Overwrite;
  for (const Term& term : product.terms) {
    const int64_t k = depth_count ? std::clamp<int64_t>(*depth_count, 0, term.a.columns) : term.a.columns;
    const Buffer a = in_blas_layout(term.a.row_range(0, rows).column_range(0, k));
    const int segments = count_of(term.b) / count_of(outputs);
    int64_t column = 0;
    for (int i = 0; i < count_of(term.b); ++i) {
      if (i % segments == 0) column = 0;
      const Matrix& b = term.b[i];
      matmul(a, b.column_range(0, k), outputs[i / segments].row_range(0, rows).column_range(column, b.rows),
             store);
      column += b.rows;
    }
    store = Store::Add;
  }
}

/// Multiplies in fp32, which keeps the library off the tensor cores. K blocks are summed in runs, as in
/// PreciseMultiply of kernels/gemm/multiply.cuh.
void Engine::multiply_precisely(Product product, const std::vector<Matrix>& outputs) {
  std::vector<Buffer> scratch;
  for (Term& term : product.terms) {
    term.a = scratch.emplace_back(packed(DType::Float32, term.a));
    for (Matrix& b : term.b) b = scratch.emplace_back(packed(DType::Float32, b));
  }
  const std::vector<Term> blocks = in_blocks(product);
  const int length = static_cast<int>(std::ceil(std::sqrt(blocks.size())));
  const auto run_from = [&](int first) {
    return Product{{blocks.begin() + first, blocks.begin() + std::min(first + length, count_of(blocks))}};
  };
  multiply_into_memory(run_from(0), outputs);
  std::vector<Matrix> sums = outputs;
  for (Matrix& sum : sums) sum = scratch.emplace_back(allocate(DType::Float32, sum.rows, sum.columns));
  for (int first = length; first < count_of(blocks); first += length) {
    multiply_into_memory(run_from(first), sums);
    for (int i = 0; i < count_of(sums); ++i) copy(sums[i], {outputs[i], Store::Add});
  }
}

/// Copies the groups' spans to the host. All are empty if the row count is zero. A dry run gets one span that
/// holds every row.
std::vector<abi::Span> Engine::read_spans(const Groups& groups, const Matrix& row_count, int64_t rows,
                                          const std::string& fallback_reason) {
  if (is_dry_run(context())) return {{0, static_cast<int>(rows)}};
  const std::optional<int32_t> count = backend_->read_count(row_count);
  require(count.has_value(),
          "the experts cannot be captured in a graph, as they take the general path: ", fallback_reason,
          ". Use bfloat16 or float16 on Hopper, with widths that are multiples of 8.");
  std::vector<abi::Span> spans(groups.count);
  if (count > 0) backend_->read(spans.data(), groups.spans, spans.size() * sizeof(abi::Span));
  return spans;
}

Buffer Engine::rows_in_memory(const Matrix& rows, const Grouping& grouping, const Matrix& row_count) {
  if (!grouping.sources) return {rows};
  static const Program gather = Program::trace("gather_rows", [](Tile values) { return values; });
  Buffer gathered = allocate(rows.dtype, rows.rows, rows.columns);
  run(gather, Shape{rows.rows, rows.columns}, {Operand::gathered(rows, *grouping.sources)}, {gathered},
      row_count);
  return gathered;
}

void Engine::run_rows_by_group(const Program& program, const Product& first, const Grouping& grouping,
                               Shape shape, const std::vector<Operand>& operands, std::vector<Result> results,
                               const std::string& fallback_reason) {
  const Matrix& row_count = first.row_count.value();
  const std::vector<abi::Span> spans = read_spans(grouping.groups, row_count, shape.rows, fallback_reason);
  const Buffer a = rows_in_memory(first.terms.front().a, grouping, row_count);
  std::vector<Buffer> accumulators(program.accumulators());
  for (Buffer& accumulator : accumulators) accumulator = allocate(DType::Float32, shape.rows, shape.columns);
  for (size_t group = 0; group < spans.size(); ++group) {
    const auto [first_row, rows] = spans[group];
    for (size_t i = 0; rows > 0 && i < accumulators.size(); ++i) {
      const Matrix b = of_group(first.terms.front().b.at(i), grouping, group);
      const Matrix out = accumulators[i].row_range(first_row, rows);
      if (b.rows > 0 && b.columns > 0) {
        backend_->matmul(in_blas_layout(a.row_range(first_row, rows)), in_blas_layout(b), out,
                         Store::Overwrite);
      } else {
        copy(0.0, out);
      }
      report_fallback(fallback_reason);
      copy(0.0, accumulators[i].row_range(first_row + rows, abi::Routing::padded(rows) - rows));
    }
  }

  Buffer unsent;
  if (grouping.combine) {
    unsent = allocate(results.at(0).matrix.value().dtype, shape.rows, shape.columns);
    results[0] = unsent;
  }
  run_on_accumulators(program, first, shape, operands, results, accumulators);
  if (grouping.combine) launch(row_move(unsent, *grouping.combine, true, row_count));
}

void Engine::run_k_by_group(const Program& program, const Product& first, const Grouping& grouping,
                            Shape shape, const std::vector<Operand>& operands, const Result& result,
                            const std::string& fallback_reason) {
  const Term& term = first.terms.front();
  const Matrix& row_count = first.depth_count.value();
  const std::vector<abi::Span> spans =
      read_spans(grouping.groups, row_count, term.a.columns, fallback_reason);
  const Buffer a = rows_in_memory(term.a.transposed(), grouping, row_count).transposed();
  for (size_t group = 0; group < spans.size(); ++group) {
    const auto [first_row, rows] = spans[group];
    if (rows == 0 && result.store == Store::Add) continue;
    run_general(
        program, product(a.column_range(first_row, rows), {term.b.front().column_range(first_row, rows)}),
        shape, operands, {{of_group(result.matrix.value(), grouping, group), result.store}}, fallback_reason);
  }
}

}  // namespace stretto::detail
