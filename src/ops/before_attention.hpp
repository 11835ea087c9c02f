// The half of a decoder layer before attention: RMS norm, the q, k and v projections, and on q and k an
// optional RMS norm of each head, then RoPE.
#pragma once

#include <array>
#include <optional>

#include "stretto/context.hpp"
#include "stretto/matrix.hpp"

namespace stretto::detail {

/// T tokens of width H. N is the widths of q, k and v together. GEMMs run in the weights' dtype.
struct BeforeAttention {
  Matrix x;                       // T x H
  Matrix gain;                    // 1 x H
  std::array<Matrix, 3> weights;  // q, k, v
  std::optional<Matrix> bias;     // 1 x N
  Matrix cos;                     // Positions x head size. The positions repeat down the tokens.
  Matrix sin;
  std::optional<std::array<Matrix, 2>> head_gains;  // q, k: 1 x head size
  float eps;

  /// Written by forward and read by backward.
  Matrix qkv;    // T x N
  Matrix scale;  // T x 1 fp32
};

/// With head gains, backward needs q and k as they were before their norm, which a gain of zero erases. Given
/// `separate_qk`, the results for q and k go there, and `qkv` gets those earlier values in their place.
void before_attention_forward(const Context& context, const BeforeAttention& half,
                              const std::optional<Matrix>& separate_qk);

struct BeforeAttentionGradients {
  /// Given. An absent one is zero.
  std::array<std::optional<Matrix>, 3> qkv;
  std::optional<Matrix> residual;

  /// Computed, unless absent.
  std::optional<Matrix> x;
  std::optional<Matrix> gain;
  std::optional<Matrix> bias;
  std::array<std::optional<Matrix>, 2> head_gains;
  std::optional<Matrix> weights;  // N x H
};

void before_attention_backward(const Context& context, const BeforeAttention& half,
                               const BeforeAttentionGradients& d);

}  // namespace stretto::detail
