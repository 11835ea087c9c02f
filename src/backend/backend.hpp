// What the CPU and CUDA back ends both provide: scratch memory, reading back, a library GEMM, and running one
// kernel of a program. Hand-written kernels need no method here; see backend/launch.hpp.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/grouping.hpp"
#include "backend/quantize.hpp"
#include "kernels/gemm/abi.hpp"
#include "program/split.hpp"
#include "stretto/run.hpp"

namespace stretto::detail {

/// Given this head size, every back end's GEMM uses tiles of exactly one head, and so writes one partial for
/// each head. BlockwiseProgram relies on that.
constexpr int kReductionBlock = 192;

/// A matrix in scratch memory, which is freed when the last copy of the Buffer is destroyed.
struct Buffer : Matrix {
  std::shared_ptr<void> owner = nullptr;

  [[nodiscard]] Buffer transposed() const { return {Matrix::transposed(), owner}; }
};

/// An operand or result bound to its memory, as one kernel sees it in its own domain.
struct Bound {
  Matrix matrix = {};
  std::optional<float> number = std::nullopt;
  std::optional<const int64_t*> indices = std::nullopt;
  bool repeats_rows = false;
  bool repeats_columns = false;
  Store store = Store::Overwrite;
  bool owns_padding = false;
  /// A result's quantized copies, as in Result. With `is_only_quantized`, `matrix` gives only the shape.
  std::span<const Matrix> quantized = {};  // NOLINT(*-member-init)
  bool is_only_quantized = false;
};

/// A batch of products of one shape. A Product describes the first, and each of its matrices is followed in
/// memory by that of the next product. The results are stacked vertically, so the epilogue sees an M of
/// `count` times each product's.
struct Batch {
  int64_t count = 1;
  /// A promise that every product's tile results are symmetric, up to rounding. The part above the diagonal
  /// may then be copied from below it.
  bool is_symmetric = false;
  /// A promise that each `a` is zero to the left of its diagonal, in blocks of abi::kClusterTile on a side.
  /// It does not apply to rows whose diagonal block lies past K.
  bool starts_at_diagonal = false;
  /// Sums K in short blocks that are added in fp32. Tensor cores truncate their sums, which otherwise makes a
  /// long sum too small by up to 1e-4 of its value.
  bool is_precise = false;
  /// The rows from one product's `b` to the next's, if there is a gap between them. Every `b` must then be
  /// row-major.
  std::optional<int64_t> b_spacing = std::nullopt;

  [[nodiscard]] int64_t spacing_of(const Matrix& b) const { return b_spacing.value_or(b.rows); }
};

/// One kernel of a program, with its sizes and its bound operands and results.
struct KernelCall {
  const KernelGraph& kernel;
  int64_t rows;
  int64_t columns;
  /// Optional counts in device memory, which limit the rows and columns that are computed.
  const int32_t* row_count = nullptr;
  const int32_t* column_count = nullptr;
  /// Set if the kernel has accumulators.
  const Product* product = nullptr;
  /// Its `is_symmetric` is set only if this kernel's results may be mirrored.
  std::optional<Batch> batch = std::nullopt;
  std::vector<Bound> operands = {};  // NOLINT(*-member-init)
  std::vector<Bound> results = {};   // NOLINT(*-member-init)
  /// The tile operands are a GEMM's row partials, although the kernel's domain is Domain::Whole.
  bool reads_partials = false;
  const Grouping* grouping = nullptr;
};

struct Outcome {
  /// One for each reduction that spans blocks, with a row for each reduced value and a column for each block.
  std::vector<Buffer> partials;
  /// Why the product and its epilogue cannot run as one kernel. If it is set, nothing ran.
  std::optional<std::string> fallback_reason = std::nullopt;
};

/// Memory of the host that the device's kernels can write. This class serves a device that never runs behind.
class Download {
 public:
  explicit Download(std::shared_ptr<void> memory) : memory_(std::move(memory)) {}
  virtual ~Download() = default;
  Download(const Download&) = delete;
  Download& operator=(const Download&) = delete;

  [[nodiscard]] void* memory() const { return memory_.get(); }
  /// Call this once the kernels that write it have been queued.
  virtual void mark_written() {}
  /// Waits for those kernels, but for nothing that was queued after them.
  virtual void wait() {}

 private:
  std::shared_ptr<void> memory_;
};

class Backend {
 public:
  explicit Backend(const Context& context) : context_(context) {}
  virtual ~Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  /// Allocates a row-major matrix whose rows are aligned to 16 bytes. In a dry run its data is null.
  Buffer allocate(DType dtype, int64_t rows, int64_t columns);

  virtual Outcome run(const KernelCall& call) = 0;

  /// Overwrites `out` with `a` times the transpose of `b`, or adds that to it. All three satisfy
  /// `is_blas_layout`, `out` is row-major, and no size is zero. `a` and `b` share a dtype, and `out` has that
  /// dtype or fp32.
  virtual void matmul(const Matrix& a, const Matrix& b, const Matrix& out, Store store) = 0;

  /// Waits for the device and copies from it to the host. Returns false in a dry run or a graph capture,
  /// where it cannot wait.
  virtual bool read(void* to, const void* from, size_t bytes) = 0;
  /// In a dry run its memory is zeros.
  virtual std::unique_ptr<Download> make_download(size_t bytes);
  /// Copies from the host to the device, in stream order. `from` may be freed as soon as this returns.
  virtual void write(void* to, const void* from, size_t bytes) = 0;
  std::optional<int32_t> read_count(const Matrix& count) {
    int32_t value = 0;
    return read(&value, count.data, sizeof(value)) ? std::optional(value) : std::nullopt;
  }

  /// A fused GEMM takes an operand with repeating rows only if their number is a multiple of this, or at
  /// least M.
  [[nodiscard]] virtual int64_t repeat_granularity() const { return 1; }

  /// A batch is fused only if each product's M is a multiple of this, and its K too where K is the outer
  /// axis.
  [[nodiscard]] virtual int64_t batch_granularity() const { return 8; }

  /// How many cluster tiles, of abi::kClusterTile on a side, the device computes at once in a GEMM with a
  /// long K.
  [[nodiscard]] virtual int64_t tiles_in_a_wave() const { return 1; }

  /// Whether 16-bit products run in the fused GEMM kernel.
  [[nodiscard]] virtual bool has_fused_gemm() const { return false; }

  /// Whether each of the product's quantized weights can be multiplied directly, without first dequantizing
  /// it into memory.
  [[nodiscard]] virtual bool dequantizes_in_registers(const Product& /*product*/) const { return false; }

  [[nodiscard]] const Context& context() const { return context_; }

 protected:
  /// Allocates the partials of one reduction. They are column-major, so each block's stores are contiguous.
  Buffer allocate_partials(int64_t positions, int64_t blocks) {
    return allocate(DType::Float32, blocks, positions).transposed();
  }

 private:
  virtual std::shared_ptr<void> default_allocation(size_t bytes) = 0;

  const Context& context_;
};

/// The distance between rows in elements, if each row is contiguous and rows do not overlap.
std::optional<int64_t> row_pitch(const Matrix& matrix);

inline bool is_blas_layout(const Matrix& matrix) {
  return row_pitch(matrix) || row_pitch(matrix.transposed());
}

/// The product at `index` of a batch.
Product product_in_batch(Product first, const Batch& batch, int64_t index);

template <class Test>
bool any_matrix(const Product& product, const Test& test) {
  return std::any_of(product.terms.begin(), product.terms.end(), [&](const Term& term) {
    return test(term.a) || std::any_of(term.b.begin(), term.b.end(), test);
  });
}

inline bool has_quantized_operand(const Product& product) {
  return any_matrix(product, [](const Matrix& matrix) { return is_quantized(matrix.dtype); });
}

inline bool is_all(DType dtype, const Product& product) {
  return !any_matrix(product, [dtype](const Matrix& matrix) { return matrix.dtype != dtype; });
}

/// `Target` is Result or Bound.
template <class Target>
bool has_quantized_copy(const std::vector<Target>& results) {
  return std::any_of(results.begin(), results.end(),
                     [](const Target& result) { return !result.quantized.empty(); });
}

/// The identity element of a reduction.
float identity(Combine combine);

/// A product's N, which is the total width of one accumulator's weights.
int64_t columns_of(const Product& product, int accumulators);

/// A product's K, summed over its terms.
int64_t k_of(const Product& product);

}  // namespace stretto::detail
