// RMS norm. Its backward pass is the epilogue of the next GEMM's where there is one, or else a pass.
#pragma once

#include "ops/engine.hpp"

namespace stretto::detail {

struct Norm {
  Matrix input;  // T x H
  Matrix gain;   // 1 x H
  Matrix scale;  // T x 1 fp32: one over the root mean square
};

/// Writes `norm.scale`, and returns the normalised input in `dtype`.
Buffer normalise(Engine& engine, const Norm& norm, float eps, DType dtype);

/// The norm on its own. An absent gradient is not computed.
void rms_norm_forward(const Context& context, const Matrix& input, const Matrix& gain, float eps,
                      const Matrix& output);
void rms_norm_backward(const Context& context, const Matrix& input, const Matrix& gain, float eps,
                       const Matrix& d_output, const std::optional<Matrix>& d_input,
                       const std::optional<Matrix>& d_gain);

/// For z = normalised * W^T, before any bias.
struct NormUpstream {
  Product dz_times_w;
  std::optional<Matrix> z_dot_dz;  // T x 1: each row's sum of z * dz, for the input's gradient
  std::optional<Matrix> residual;  // The gradient that bypasses the norm.
};

/// An absent one is not computed.
struct NormGradients {
  std::optional<Matrix> input;
  std::optional<Matrix> gain;
  /// The normalised input again, for W's gradient. Writing it here is cheaper than having kept it.
  std::optional<Matrix> normalised;
  /// The gradient of a bias that was added to the input.
  std::optional<Matrix> input_bias = std::nullopt;
};

void norm_backward(Engine& engine, const Norm& norm, const NormUpstream& upstream,
                   const NormGradients& gradients);

}  // namespace stretto::detail
