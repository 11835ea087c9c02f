// The half of a decoder layer after attention: output projection, residual, RMS norm, SwiGLU MLP, residual.
#pragma once

#include <optional>

#include "stretto/context.hpp"
#include "stretto/matrix.hpp"

namespace stretto::detail {

/// T tokens of width H, and an MLP of width I. GEMMs run in the weights' dtype.
struct AfterAttention {
  Matrix w_gate;
  Matrix w_up;
  Matrix attention;  // T x the heads' width
  Matrix w_out;
  Matrix gain;
  Matrix w_down;
  std::optional<Matrix> b_out;
  std::optional<Matrix> b_gate;
  std::optional<Matrix> b_up;
  std::optional<Matrix> b_down;
  float eps;

  /// Written by forward and read by backward.
  Matrix h;      // T x H: the residual stream between attention and the MLP
  Matrix scale;  // T x 1 fp32
  /// T x 2I: the gate, then the activation or up. Without it there can be no backward.
  std::optional<Matrix> kept;
};

void after_attention_forward(const Context& context, const AfterAttention& half, const Matrix& residual,
                             const Matrix& y);

struct AfterAttentionGradients {
  Matrix y;  // Given.

  /// Computed, unless absent.
  Matrix residual;
  std::optional<Matrix> w_gate_up;  // 2I x H
  std::optional<Matrix> attention;
  std::optional<Matrix> w_out;
  std::optional<Matrix> gain;
  std::optional<Matrix> w_down;
  std::optional<Matrix> b_out;
  std::optional<Matrix> b_gate;
  std::optional<Matrix> b_up;
  std::optional<Matrix> b_down;
};

void after_attention_backward(const Context& context, const AfterAttention& half,
                              const AfterAttentionGradients& d);

}  // namespace stretto::detail
