#include "backend/backend.hpp"

#include <limits>

#include "backend/diagnostics.hpp"
#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

constexpr int64_t kRowAlignment = 16;
// A padded row starts on a cache line. Otherwise a tile's stores would touch twice as many lines.
constexpr int64_t kLineBytes = 128;

}  // namespace

std::unique_ptr<Download> Backend::make_download(size_t bytes) {
  const auto zeros = std::make_shared<std::vector<char>>(bytes);
  return std::make_unique<Download>(std::shared_ptr<void>(zeros, zeros->data()));
}

Buffer Backend::allocate(DType dtype, int64_t rows, int64_t columns) {
  const int64_t row_bytes = columns * size_of(dtype);
  const bool is_padded = columns > 1 && row_bytes % kRowAlignment != 0;
  const int64_t pitch = is_padded ? round_up(row_bytes, kLineBytes) : row_bytes;
  Buffer buffer{{nullptr, dtype, rows, columns, pitch / size_of(dtype), 1}};
  if (rows > 0 && pitch > 0 && !is_dry_run(context_)) {
    if (rows > std::numeric_limits<int64_t>::max() / pitch) throw std::bad_alloc();
    const auto bytes = static_cast<size_t>(rows * pitch);
    buffer.owner = context_.allocate ? context_.allocate(bytes) : default_allocation(bytes);
    buffer.data = buffer.owner.get();
    if (buffer.data == nullptr) throw std::bad_alloc();
  }
  return buffer;
}

std::optional<int64_t> row_pitch(const Matrix& matrix) {
  // The stride of an axis of length one is meaningless, and PyTorch leaves arbitrary values there.
  if (matrix.columns > 1 && matrix.column_stride != 1) return std::nullopt;
  if (matrix.rows <= 1) return round_up(std::max<int64_t>(matrix.columns, 1), kRowAlignment);
  return matrix.row_stride >= matrix.columns ? std::optional(matrix.row_stride) : std::nullopt;
}

Product product_in_batch(Product first, const Batch& batch, int64_t index) {
  const auto advance = [index](Matrix& matrix, int64_t spacing) {
    matrix = row_pitch(matrix) ? matrix.row_range(index * spacing, matrix.rows)
                               : matrix.column_range(index * matrix.columns, matrix.columns);
  };
  for (Term& term : first.terms) {
    advance(term.a, term.a.rows);
    for (Matrix& b : term.b) advance(b, batch.spacing_of(b));
  }
  return first;
}

float identity(Combine combine) {
  if (combine == Combine::Max) return -std::numeric_limits<float>::infinity();
  if (combine == Combine::Min) return std::numeric_limits<float>::infinity();
  return 0;
}

int64_t columns_of(const Product& product, int accumulators) {
  const std::vector<Matrix>& b = product.terms.front().b;
  int64_t columns = 0;
  for (int segment = 0; segment < count_of(b) / accumulators; ++segment) columns += b[segment].rows;
  return columns;
}

int64_t k_of(const Product& product) {
  int64_t k = 0;
  for (const Term& term : product.terms) k += term.a.columns;
  return k;
}

}  // namespace stretto::detail
