// The statistics of each token's softmax, which TokenLogprobs and `sample` share. Let d_j be the gap from a
// token's largest logit down to logit j, after the soft cap and the temperature, and let t be the label:
//
//     log_total = log(sum of exp(d_j))        mean_gap = sum of p_j d_j
//     logprob = d_t - log_total               entropy = log_total - mean_gap
//
// No gap is positive and the largest logit's 1 is kept out of the sum, so nothing overflows or cancels.
#pragma once

#include "engine/engine.hpp"
#include "stretto/value.hpp"

namespace stretto::detail {

// A gap is clamped to this. Its exponential is zero, as an infinite gap's is, but it can be multiplied by
// that zero without giving NaN.
constexpr double kWidestGap = -1000;

/// Applies the soft cap and the temperature to raw logits. Both keep the order, so the largest logit is found
/// among the raw ones.
struct Scaling {
  [[nodiscard]] Value squash(Value raw) const { return has_softcap ? tanh(raw * inverse_cap) : raw; }
  [[nodiscard]] Value gap(Value raw, Value largest) const { return (squash(raw) - squash(largest)) * gain; }
  [[nodiscard]] Value finite_gap(Value raw, Value largest) const {
    return maximum(gap(raw, largest), kWidestGap);
  }
  /// Returns the soft cap's derivative, without the temperature's factor.
  [[nodiscard]] Value slope(Value raw) const { return has_softcap ? 1 - pow(squash(raw), 2) : Value(1); }

  bool has_softcap;
  Value inverse_cap;
  Value gain;
};

/// The position of the label's raw logit among the blocks' reductions. It is zero in every other block.
constexpr int kRawTargetReduction = 5;

/// Its operands are the bias, the label, and Scaling's inverse cap and gain. Its combining program takes the
/// last two again, and gives the largest raw logit, d_t, log_total, mean_gap and the likeliest label. With
/// `stores_logits`, the raw logits are a tile result.
BlockwiseProgram softmax_statistics(bool has_softcap, bool stores_logits);

}  // namespace stretto::detail
