// The cross-entropy of x * weight^T + bias, in chunks of tokens, so that all the logits never exist.
// docs/numerics.md derives the method.
#pragma once

#include <optional>

#include "stretto/context.hpp"
#include "stretto/matrix.hpp"

namespace stretto::detail {

enum class LossReduction { None, Sum, Mean };

struct LossOptions {
  LossReduction reduction = LossReduction::Mean;
  double ignore_index = -100;
  double label_smoothing = 0;
  double z_loss = 0;
  std::optional<double> softcap = std::nullopt;
  /// Tokens in a chunk. Zero chooses by the vocabulary.
  int64_t chunk_tokens = 0;
};

/// The rows of CrossEntropy::statistics.
constexpr int kLossStatistics = 3;

struct CrossEntropy {
  Matrix x;                    // T x H
  Matrix weight;               // V x H
  std::optional<Matrix> bias;  // 1 x V
  Matrix target;               // T x 1 int64, contiguous
  LossOptions options;

  /// Written by forward and read by backward. Both are fp32.
  Matrix statistics;  // kLossStatistics x T
  Matrix count;       // 1 x 1: the tokens that are not ignored
};

/// An absent one is not computed.
struct LossGradients {
  std::optional<Matrix> x;
  std::optional<Matrix> weight;
  std::optional<Matrix> bias;
};

/// Whether forward can find the gradients as well, up to one factor: three GEMMs in all instead of four.
bool finds_gradients_early(DType dtype, const LossOptions& options);

/// `loss` is fp32: T x 1 without a reduction and 1 x 1 with one. `early` is fp32 and may be given only if
/// `finds_gradients_early`.
void cross_entropy_forward(const Context& context, const CrossEntropy& problem, const Matrix& loss,
                           const LossGradients& early);

/// Scales `early` where forward was given it, and otherwise computes the logits again.
void cross_entropy_backward(const Context& context, const CrossEntropy& problem, const Matrix& d_loss,
                            const LossGradients& early, const LossGradients& gradients);

}  // namespace stretto::detail
