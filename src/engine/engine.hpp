// The interface that operations are written against: programs, plain GEMMs, hand-written kernels and scratch
// memory on one device.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "backend/launch.hpp"
#include "cuda/cuda_backend.hpp"

namespace stretto::detail {

/// Row reductions of a product that depend on one another, such as a maximum and its position, without
/// writing the product to memory. Each block of columns is reduced by itself, and a second program combines
/// the blocks.
struct BlockwiseProgram {
  /// These two compute the same reductions, which must be distinct and come before any tile results. In
  /// `by_head` a block is a head of kReductionBlock columns, and the last may reach past N. In `by_row`,
  /// which the general path uses, the block is the whole row.
  Program by_head;
  Program by_row;
  /// Its first operands are the blocks' reductions, as tiles with a column for each block.
  Program combine;
};

/// The shape of a quantized matrix's scale blocks. With Rows, each row has its own scales. Weights have
/// square blocks in the 8-bit formats, and one outer scale for the whole matrix in NvFp4.
enum class Blocks { Rows, Weights };

class Engine {
 public:
  /// Throws any fault that an earlier kernel has reported.
  explicit Engine(const Context& context);

  [[nodiscard]] const Context& context() const { return backend_->context(); }
  [[nodiscard]] int64_t tiles_in_a_wave() const { return backend_->tiles_in_a_wave(); }
  [[nodiscard]] int64_t batch_granularity() const { return backend_->batch_granularity(); }
  [[nodiscard]] bool has_fused_gemm() const {
    return backend_->has_fused_gemm() && !context().force_general_path;
  }
  Buffer allocate(DType dtype, int64_t rows, int64_t columns) {
    return backend_->allocate(dtype, rows, columns);
  }

  /// Copies values from the host into new scratch memory.
  template <class Element>
  Buffer upload(const std::vector<Element>& values) {
    static_assert(sizeof(Element) % sizeof(float) == 0);
    const size_t bytes = values.size() * sizeof(Element);
    Buffer buffer = allocate(DType::Float32, 1, static_cast<int64_t>(bytes / sizeof(float)));
    if (bytes > 0) backend_->write(buffer.data, values.data(), bytes);
    return buffer;
  }

  /// Starts copying a matrix to the host, where it will be dense and row-major.
  std::unique_ptr<Download> start_reading(const Matrix& from);

  /// These run a program, as `run` in stretto/run.hpp does.
  void run(const Program& program, const Product& product, const std::vector<Operand>& operands,
           const std::vector<Result>& results);
  void run(const Program& program, Shape shape, const std::vector<Operand>& operands,
           const std::vector<Result>& results, const std::optional<Matrix>& row_count = std::nullopt);
  void run(const Program& program, const Product& first, Batch batch, const std::vector<Operand>& operands,
           const std::vector<Result>& results);
  /// Runs a grouped product. On the general path this waits for the device, and multiplies the groups one by
  /// one.
  void run(const Program& program, const Product& first, const Grouping& grouping,
           const std::vector<Operand>& operands, const std::vector<Result>& results);

  /// Runs the product, and returns each of its reductions with a column for each block.
  std::vector<Buffer> reduce_blocks(const BlockwiseProgram& program, const Product& product,
                                    const std::vector<Operand>& operands,
                                    const std::vector<Result>& tiles = {});
  /// `later_operands` are the operands of `program.combine` that follow the blocks' reductions.
  void combine_blocks(const BlockwiseProgram& program, const std::vector<Buffer>& blocks,
                      const std::vector<Operand>& later_operands, const std::vector<Result>& results,
                      const std::optional<Matrix>& row_count = std::nullopt);

  /// Computes `a` times the transpose of `b` without an epilogue, with the device's library. Any sizes and
  /// strides are allowed.
  void matmul(const Matrix& a, const Matrix& b, const Matrix& out, Store store = Store::Overwrite);
  /// Computes a product without an epilogue. One with several terms or weights runs as a single fused kernel.
  void matmul(const Product& product, const Matrix& out);

  /// Computes the transpose of `a` times `b` into the fp32 `out`, over their first `count` rows. Their other
  /// rows may be overwritten. If `all_or_none` is given, as in Compaction, an empty sum leaves `out`
  /// untouched. `identity` is a program that returns its accumulator, and serves to name the kernel. Returns
  /// true if the fused kernel ran, and false if the library did.
  bool sum_outer_products(const Program& identity, const Buffer& a, const Buffer& b, const Matrix& count,
                          const std::optional<Matrix>& all_or_none, const Result& out);

  /// Returns `matrix` itself if it is row-major and has that dtype, and otherwise a copy that is. An incoming
  /// gradient is often a broadcast, which would send its GEMMs down the general path.
  Buffer packed(DType dtype, const Matrix& matrix);

  /// Runs a hand-written kernel: its CUDA launcher or its CPU reference, as backend/launch.hpp describes.
  /// Returns what they return.
  template <class Params>
  auto launch(const Params& params) {
    if (context().device == Device::Cuda) return launch_on(cuda::launcher_of(*backend_), params);
    cpu::Host host;
    return launch_on(host, params);
  }

  /// Allocates `matrices` row-major quantized matrices that follow each other without a gap, and returns the
  /// first.
  Buffer allocate_quantized(DType format, Shape shape, Blocks blocks, int64_t matrices = 1);
  void quantize(QuantizeParams params);
  /// As `quantize`, to NvFp4 with searched scales. `factor` is that of `Quantize`.
  void search_scales(QuantizeParams params, const std::optional<Matrix>& factor);
  void dequantize(const DequantizeParams& params);

  /// Copies with any conversion of dtype. `from` may also repeat, or be a number to fill with.
  void copy(const Operand& from, const Result& to);

 private:
  using Call = std::function<void(const std::vector<Result>&)>;

  /// A reason to take the general path without asking the back end, if there is one.
  [[nodiscard]] std::optional<std::string> fallback_reason_for(Shape shape) const;
  std::optional<std::string> run_fused(const Program& program, const Product& product, Shape shape,
                                       const std::vector<Operand>& operands,
                                       const std::vector<Result>& results,
                                       const std::optional<Batch>& batch = std::nullopt,
                                       const Grouping* grouping = nullptr);
  void run_general(const Program& program, const Product& product, Shape shape,
                   const std::vector<Operand>& operands, const std::vector<Result>& results,
                   const std::string& fallback_reason, const Batch& batch = {});
  void run_on_accumulators(const Program& program, const Product& product, Shape shape,
                           const std::vector<Operand>& operands, const std::vector<Result>& results,
                           std::span<const Buffer> accumulators);
  std::vector<abi::Span> read_spans(const Groups& groups, const Matrix& row_count, int64_t rows,
                                    const std::string& fallback_reason);
  Buffer rows_in_memory(const Matrix& rows, const Grouping& grouping, const Matrix& row_count);
  void run_rows_by_group(const Program& program, const Product& first, const Grouping& grouping, Shape shape,
                         const std::vector<Operand>& operands, std::vector<Result> results,
                         const std::string& fallback_reason);
  void run_k_by_group(const Program& program, const Product& first, const Grouping& grouping, Shape shape,
                      const std::vector<Operand>& operands, const Result& result,
                      const std::string& fallback_reason);
  void run_without_fused_formats(const Program& program, Product product, std::optional<Grouping> grouping,
                                 const std::vector<Operand>& operands, const std::vector<Result>& results,
                                 const std::string& fallback_reason);
  /// Runs `call` with unquantized results, and then quantizes them in a separate pass.
  void run_then_quantize(const Call& call, const std::vector<Result>& results,
                         const std::optional<Matrix>& row_count);
  Buffer dequantized(const Matrix& matrix, DType dtype, BatchStrides stack);
  Buffer largest_under_outer_scales(const QuantizeParams& params);
  void report_fallback(const std::string& fallback_reason) const;
  void show_to_observer(const Program& program, const Product& product, const std::vector<Operand>& operands,
                        const std::vector<Result>& results) const;
  void multiply_into_memory(const Product& product, const std::vector<Matrix>& outputs);
  void multiply_precisely(Product product, const std::vector<Matrix>& outputs);
  std::vector<Operand> with_whole_periods(const Program& program, Shape shape, std::vector<Operand> operands,
                                          std::vector<Buffer>& copies);
  Buffer in_blas_layout(const Matrix& matrix);
  Buffer copy_of(const Matrix& matrix, DType dtype);

  std::unique_ptr<Backend> backend_;
};

/// The product of one matrix with the transposes of one or more.
inline Product product(const Matrix& a, std::vector<Matrix> b) { return {{{a, std::move(b)}}}; }

}  // namespace stretto::detail
