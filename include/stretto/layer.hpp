// A decoder layer as two fused halves, one on each side of attention, and the RMS norm after the last layer.
//
// T is the number of tokens and H the width of the residual stream. GEMMs run in the dtype of the weights,
// and the stream may be fp32 while they have 16 bits.
#pragma once

#include <array>

#include "stretto/context.hpp"
#include "stretto/operation.hpp"

namespace stretto {

/// What all RMS norms of one operation share. A norm of x is `x * rsqrt(mean(x * x) + eps) * gain`.
struct NormOptions {
  double eps = 1e-6;
  /// Is added to each gain in fp32. Gemma stores its gains less one.
  double gain_offset = 0;
};

struct RmsNorm {
  Matrix x;     // T x H
  Matrix gain;  // 1 x H
  NormOptions options = {};
};

struct RmsNormOutputs {
  Matrix y;  // T x H. It is fp32 if x and the gain differ in dtype.
};

struct RmsNormGradients {
  std::optional<Matrix> x = std::nullopt;
  std::optional<Matrix> gain = std::nullopt;
};

RmsNormOutputs allocate_outputs(const RmsNorm& call, const Allocator& allocate);
void forward(const Context& context, const RmsNorm& call, const RmsNormOutputs& outputs);
void backward(const Context& context, const RmsNorm& call, const RmsNormOutputs& outputs, const Matrix& d_y,
              const RmsNormGradients& gradients);

/// LoRA, which adds `scale * (keep * input) * transpose(a) * transpose(b)` to a projection. A and B may have
/// any floating dtype, and are multiplied in the weight's.
struct Adapter {
  Matrix a;  // rank x K
  Matrix b;  // N x rank
  /// Includes dropout's rescaling, if there is a mask.
  double scale = 1;
  std::optional<Matrix> keep = std::nullopt;  // T x K bool: dropout's mask
};

/// A linear layer from K to N columns.
struct Projection {
  Matrix weight;                              // N x K
  std::optional<Matrix> bias = std::nullopt;  // 1 x N
  std::optional<Adapter> adapter = std::nullopt;
};

/// Where projections share an input, weights' gradients that follow each other in memory take one GEMM.
struct ProjectionGradients {
  std::optional<Matrix> weight = std::nullopt;
  std::optional<Matrix> bias = std::nullopt;
  std::optional<Matrix> a = std::nullopt;
  std::optional<Matrix> b = std::nullopt;
};

/// The half before attention, where each norm is left out if its gain is absent:
///
///     n = norm(x)        q = rope(norm(w_q(n)))        k = rope(norm(w_k(n)))        v = w_v(n)
struct BeforeAttention {
  Matrix x;                    // T x H
  std::optional<Matrix> gain;  // 1 x H
  Projection w_q;
  Projection w_k;
  Projection w_v;
  /// RoPE gives `z * cos + rotate(z) * sin`, and is left out if both tables are absent. They have a row for
  /// each position, and the positions repeat down the tokens. Tables that are narrower than `head_size`
  /// rotate the first columns of each head, and the rest pass through.
  std::optional<Matrix> cos = std::nullopt;
  std::optional<Matrix> sin = std::nullopt;
  /// Give both or neither. They are as wide as a head if `norms_each_head`, and otherwise as q and k.
  std::optional<Matrix> q_gain = std::nullopt;
  std::optional<Matrix> k_gain = std::nullopt;
  bool norms_each_head = true;
  NormOptions norms = {};
  Precision precision = std::nullopt;
  /// Whether `backward` will follow.
  bool training = false;
  /// If this is absent, a head is as wide as the tables.
  std::optional<int64_t> head_size = std::nullopt;
  /// Whether RoPE pairs the columns 2j and 2j + 1. Otherwise it pairs the two halves of the rotated columns.
  bool interleaved = false;
};

struct BeforeAttentionOutputs {
  /// q, k and v side by side, except that q and k are in `separate_qk` if that is present.
  Matrix qkv;
  std::optional<Matrix> separate_qk;

  /// The rest is for the backward pass, which also reads `qkv`.
  std::optional<Matrix> scale;
  std::optional<Matrix> low_rank;
};

/// Views of q, k and v, each with a row for each token.
std::array<Matrix, 3> attention_inputs(const BeforeAttention& call, const BeforeAttentionOutputs& outputs);

/// An absent gradient is zero.
struct BeforeAttentionUpstream {
  std::optional<Matrix> q;
  std::optional<Matrix> k;
  std::optional<Matrix> v;
  /// The gradient that reaches x through the residual connection. It is added to that of x.
  std::optional<Matrix> residual = std::nullopt;
};

struct BeforeAttentionGradients {
  std::optional<Matrix> x = std::nullopt;
  std::optional<Matrix> gain = std::nullopt;
  ProjectionGradients w_q = {};
  ProjectionGradients w_k = {};
  ProjectionGradients w_v = {};
  std::optional<Matrix> q_gain = std::nullopt;
  std::optional<Matrix> k_gain = std::nullopt;
};

BeforeAttentionOutputs allocate_outputs(const BeforeAttention& call, const Allocator& allocate);
void forward(const Context& context, const BeforeAttention& call, const BeforeAttentionOutputs& outputs);
void backward(const Context& context, const BeforeAttention& call, const BeforeAttentionOutputs& outputs,
              const BeforeAttentionUpstream& upstream, const BeforeAttentionGradients& gradients);

enum class Gating { Silu, GeluTanh };

/// The half after attention, where each norm is left out if its gain is absent:
///
///     h = residual + out_norm(w_out(attention))        n = norm(h)
///     y = h + down_norm(w_down(gating(w_gate(n)) * w_up(n)))
struct AfterAttention {
  Matrix attention;  // T x the width of all heads, in the dtype of the weights
  Matrix residual;   // T x H
  Projection w_out;
  std::optional<Matrix> gain;  // 1 x H
  Projection w_gate;
  Projection w_up;
  Projection w_down;
  std::optional<Matrix> out_gain = std::nullopt;   // 1 x H
  std::optional<Matrix> down_gain = std::nullopt;  // 1 x H
  Gating gating = Gating::Silu;
  NormOptions norms = {};
  Precision precision = std::nullopt;
  /// Whether `backward` will follow.
  bool training = false;
  /// Makes the backward pass repeat the GEMM of gate and up, so that their results need not be kept.
  bool recomputes = false;
};

struct AfterAttentionOutputs {
  Matrix y;  // T x H. It is fp32 if `residual` and the weights differ in dtype.

  /// The rest is for the backward pass, which reads neither y nor the values of `residual`.
  Matrix h;
  std::optional<Matrix> scale;
  std::optional<Matrix> gate_up;
  std::optional<Matrix> out_before_norm;
  std::optional<Matrix> down_before_norm;
  std::optional<Matrix> out_low_rank;
  std::optional<Matrix> gate_up_low_rank;
  std::optional<Matrix> down_low_rank;
};

struct AfterAttentionGradients {
  std::optional<Matrix> attention = std::nullopt;
  std::optional<Matrix> residual = std::nullopt;
  ProjectionGradients w_out = {};
  std::optional<Matrix> gain = std::nullopt;
  ProjectionGradients w_gate = {};
  ProjectionGradients w_up = {};
  ProjectionGradients w_down = {};
  std::optional<Matrix> out_gain = std::nullopt;
  std::optional<Matrix> down_gain = std::nullopt;
};

AfterAttentionOutputs allocate_outputs(const AfterAttention& call, const Allocator& allocate);
void forward(const Context& context, const AfterAttention& call, const AfterAttentionOutputs& outputs);
void backward(const Context& context, const AfterAttention& call, const AfterAttentionOutputs& outputs,
              const Matrix& d_y, const AfterAttentionGradients& gradients);

}  // namespace stretto
