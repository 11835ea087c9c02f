// Rounds matrices to the formats Fp8, MxFp8 and NvFp4, in which each block of elements shares a scale.
// docs/low-precision.md defines them. `linear`, `Linear` and `Moe` take a quantized matrix as a weight.
#pragma once

#include "stretto/operation.hpp"
#include "stretto/run.hpp"

namespace stretto {

/// The dtype of a matrix of raw bytes.
constexpr DType kByte = DType::Bool;

/// The blocks that a format has by default: 128 x 128 in Fp8, 1 x 32 in MxFp8, and always 1 x 16 in NvFp4.
Shape default_block(DType format);

struct Quantize {
  /// Each matrix is quantized on its own. Its rows must be contiguous.
  MatrixStack tensor;
  DType format = DType::Fp8;
  /// The rows and columns that share a scale.
  std::optional<Shape> block = std::nullopt;
  /// For NvFp4: tries several scales for each block, and takes the one with the least squared error.
  bool search = false;
  /// For the search: the lower Cholesky factor of X^T X, where the rows of X are inputs that the matrices
  /// will multiply. It is contiguous fp32. Rounding then aims at a small error of those products, as GPTQ
  /// does.
  std::optional<Matrix> factor = std::nullopt;
};

/// Quantized matrices as they are stored. A value is its code times its block's scale, and in NvFp4 times its
/// matrix's outer scale too. In each part, the rows of all matrices lie one below the other.
struct Quantized {
  DType format = DType::Fp8;
  int64_t count = 1;
  Shape shape = {};  // Of each matrix.
  Shape block = {};

  /// Bytes that each hold an E4M3, or in NvFp4 two E2M1 with the lower column in the low four bits.
  Matrix codes;
  /// One for each block: an fp32 in Fp8, and a byte with an E8M0 in MxFp8 or an E4M3 in NvFp4.
  Matrix scales;
  /// In NvFp4, an fp32 for each matrix.
  std::optional<Matrix> outer;

  /// Checks the parts, and returns a view that other operations take as weights. In NvFp4, a range of its
  /// columns must start at an even one.
  [[nodiscard]] MatrixStack weights() const;
};

Quantized allocate_outputs(const Quantize& call, const Allocator& allocate);
void forward(const Context& context, const Quantize& call, const Quantized& outputs);

/// Writes the values of `Quantized::weights()` to floating matrices of the same shape.
void dequantize(const Context& context, const MatrixStack& quantized, const MatrixStack& values);

}  // namespace stretto
