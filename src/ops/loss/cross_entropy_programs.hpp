// The maths of the loss. With t the target, z the logits and a shift c for each token:
//
//     others = sum over j != t of exp(z_j - c)        total = others + exp(z_t - c)
//     loss = log(total) + c - z_t                     p_t - 1 = -others / total
//
// The shift is z_t unless that would overflow, so the loss is log1p(others) and nothing cancels.
#pragma once

#include "stretto/program.hpp"

namespace stretto::detail {

struct LossPrograms {
  Program target_logit;
  Program exponentials;
  Program token_losses;
  Program metrics;
  Program mean_weight;

  Program early_scale;
  Program over_total_weight;

  /// With class weights it has three more operands.
  Program row_coefficients;
  Program logit_gradients;
};

const LossPrograms& loss_programs(bool has_softcap, bool has_class_weights);

}  // namespace stretto::detail
