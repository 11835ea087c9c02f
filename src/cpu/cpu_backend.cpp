#include "cpu/cpu_backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cpu/blas.hpp"
#include "cpu/elements.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/product.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cpu {

using detail::Buffer;
using detail::KernelCall;

namespace {

constexpr int64_t kBlockRows = 256;
constexpr int64_t kTileColumns = 512;
constexpr int64_t kPartialRows = 16;

int64_t live_count(int64_t capacity, const void* count) {
  return count == nullptr ? capacity : std::clamp<int64_t>(*static_cast<const int32_t*>(count), 0, capacity);
}

int64_t tile_width(int head_size) {
  return head_size == detail::kReductionBlock ? head_size : round_up(kTileColumns, std::max(head_size, 1));
}

bool is_column_major(const Matrix& matrix) { return matrix.row_stride == 1 && matrix.column_stride > 1; }

/// A token's result must not depend on the other tokens, so BLAS gets only the products that sum over tokens,
/// such as a weight's gradient. Both of their operands are column-major.
void add_product(const Matrix& a, const Matrix& b, const Matrix& out) {
  if (a.rows == 0 || b.rows == 0 || a.columns == 0) return;
  if (is_column_major(a) && is_column_major(b)) return add_with_blas(a, b, out);
  add_in_fixed_order(a, b, out);
}

/// Computes a product's accumulators for one block of rows at a time.
class BlockProduct {
 public:
  BlockProduct(Product product, int accumulators, Shape shape)
      : product_(std::move(product)),
        accumulators_(accumulators),
        block_rows_(std::min(shape.rows, kBlockRows)),
        columns_(shape.columns),
        values_(accumulators * block_rows_ * columns_) {}

  void multiply(int64_t first_row, int64_t rows) {
    std::fill(values_.begin(), values_.end(), 0.0F);
    for (const Term& term : product_.terms) {
      const Matrix a = within_k(term.a).row_range(first_row, rows);
      auto b = term.b.begin();
      for (int accumulator = 0; accumulator < accumulators_; ++accumulator) {
        int64_t column = 0;
        for (int segment = 0; segment < count_of(term.b) / accumulators_; ++segment, ++b) {
          add_product(a, within_k(*b),
                      {at(accumulator, 0, column), DType::Float32, rows, b->rows, columns_, 1});
          column += b->rows;
        }
      }
    }
  }

  float* at(int accumulator, int64_t row_in_block, int64_t column) {
    return values_.data() + (accumulator * block_rows_ + row_in_block) * columns_ + column;
  }

 private:
  [[nodiscard]] Matrix within_k(const Matrix& operand) const {
    return operand.column_range(
        0, live_count(operand.columns, product_.depth_count ? product_.depth_count->data : nullptr));
  }

  Product product_;
  int accumulators_;
  int64_t block_rows_;
  int64_t columns_;
  std::vector<float> values_;
};

/// Overwrites the cluster tiles above each result's diagonal with the transposes of those below. This saves
/// no work here, but gives the rounding errors the same symmetry as on a GPU.
void mirror(const Matrix& stack) {
  const int64_t size = stack.columns;
  std::vector<float> values(size);
  for (int64_t row = 0; row < stack.rows; ++row) {
    const int64_t within = row % size;
    const int64_t below = within / abi::kClusterTile * abi::kClusterTile;
    load_row(stack, row, 0, below, values.data());
    store_row(stack.row_range(row - within, size).transposed(), within, 0, below, values.data(),
              Store::Overwrite);
  }
}

class CpuBackend final : public detail::Backend {
 public:
  using Backend::Backend;

  detail::Outcome run(const KernelCall& call) override {
    const detail::Batch batch = call.batch.value_or(detail::Batch{});
    if (batch.is_precise) return {{}, "a precise product is summed by the engine"};
    if (call.grouping != nullptr) return {{}, "groups are multiplied one by one"};
    if (call.product != nullptr &&
        (detail::has_quantized_operand(*call.product) || has_quantized_copy(call.results)))
      return {{}, "low-precision formats take passes of their own"};
    const detail::Graph& graph = call.kernel.graph;
    const int64_t rows = live_count(call.rows, call.row_count);
    const int64_t columns = live_count(call.columns, call.column_count);
    // A kernel without a GEMM may reduce whole rows, so its one tile spans the row.
    const int64_t width = call.product != nullptr ? tile_width(graph.head_size) : columns;
    const int64_t tiles = call.product != nullptr ? ceil_div(columns, width) : 1;

    std::vector<Buffer> partials = start_partials(call, tiles);
    const int64_t product_rows = call.rows / batch.count;
    std::optional<BlockProduct> product;
    Interpreter interpreter(call, width);
    std::vector<const float*> accumulators(graph.accumulators);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t row_in_product = row % product_rows;
      if (call.product != nullptr && row_in_product == 0)
        product.emplace(detail::product_in_batch(*call.product, batch, row / product_rows),
                        graph.accumulators, Shape{std::min(rows, product_rows), columns});
      if (product && row_in_product % kBlockRows == 0)
        product->multiply(row_in_product, std::min({kBlockRows, rows - row, product_rows - row_in_product}));
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t first = tile * width;
        const int64_t count = std::min(width, columns - first);
        for (int i = 0; product && i < graph.accumulators; ++i)
          accumulators[i] = product->at(i, row_in_product % kBlockRows, first);
        interpreter.run(row, first, count, accumulators);
        for (int i = 0; i < count_of(partials); ++i) {
          const int node = call.kernel.partials[i].node;
          const float* values = std::as_const(interpreter).values(node);
          if (graph[node].over == Over::Row) {
            *element(partials[i], row, tile) = values[0];
          } else {
            float* totals = element(partials[i], first, row / kPartialRows);
            std::transform(values, values + count, totals, totals,
                           [how = graph[node].combine](float x, float y) { return combine(how, x, y); });
          }
        }
      }
    }
    if (batch.is_symmetric) {
      for (const detail::Bound& result : call.results) mirror(result.matrix);
    }
    return {std::move(partials)};
  }

  void matmul(const Matrix& a, const Matrix& b, const Matrix& out, Store store) override {
    if (out.dtype == DType::Float32) {
      for (int64_t row = 0; store != Store::Add && row < out.rows; ++row)
        std::fill_n(static_cast<float*>(out.row_range(row, 1).data), out.columns, 0.0F);
      return add_product(a, b, out);
    }
    std::vector<float> wide(out.rows * out.columns);
    add_product(a, b, Matrix::row_major(wide.data(), DType::Float32, out.rows, out.columns));
    for (int64_t row = 0; row < out.rows; ++row)
      store_row(out, row, 0, out.columns, &wide[row * out.columns], store);
  }

  bool read(void* to, const void* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
    return true;
  }

  void write(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  static float* element(const Matrix& partials, int64_t position, int64_t block) {
    return static_cast<float*>(partials.data) + position + block * partials.column_stride;
  }

  std::vector<Buffer> start_partials(const KernelCall& call, int64_t tiles) {
    std::vector<Buffer> partials;
    for (const detail::Partial& partial : call.kernel.partials) {
      const detail::Node& node = call.kernel.graph[partial.node];
      const Buffer& buffer = partials.emplace_back(
          node.over == Over::Row ? allocate_partials(call.rows, tiles)
                                 : allocate_partials(call.columns, ceil_div(call.rows, kPartialRows)));
      std::fill_n(static_cast<float*>(buffer.data), buffer.columns * buffer.column_stride,
                  detail::identity(node.combine));
    }
    return partials;
  }

  std::shared_ptr<void> default_allocation(size_t bytes) override { return {std::malloc(bytes), std::free}; }
};

}  // namespace

std::unique_ptr<detail::Backend> make_backend(const Context& context) {
  return std::make_unique<CpuBackend>(context);
}

}  // namespace stretto::cpu
