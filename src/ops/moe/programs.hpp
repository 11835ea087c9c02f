// The programs of a mixture of experts. Those with a user's activation end in that function's own operands.
#pragma once

#include "ops/moe/gate_up_form.hpp"
#include "program/derive.hpp"

namespace stretto::detail {

struct ActivationPrograms {
  /// Takes the accumulators and their biases, and gives the activation and then its inputs.
  Program forward;
  /// Takes the tiles of gate and up, and gives the activation.
  Program rebuild;
};

/// `activation` has an accumulator for each of the form's inputs, and one result.
const ActivationPrograms& activation_programs(const Program& activation, GateUpForm form);

/// Returns the activation's backward program, whose accumulator is dy W2. Its operands are the tiles of gate
/// and up, the marked score, and an addend for the score's gradient. It gives the gradients of gate and up,
/// the score times the activation, and the gradients of the score and of each operand that is `wanted`.
const Program& activation_backward(const Program& activation, GateUpForm form, const Flags& wanted);

struct ExpertPrograms {
  /// Takes a route and its score. It gives the score with a marker in place of padding, and the score with
  /// zero in place of padding.
  Program mark_scores;
  /// Adds a bias to an accumulator.
  Program add_bias;
  /// Does the same, and gives the sum twice.
  Program project_interleaved;
  /// Takes an accumulator and an error flag, and gives NaN if the flag is set.
  Program weight_gradient;
  /// Gives the dot product of each row of two tiles.
  Program dot_rows;
  /// Takes an expert's output, the gain and eps, and gives the RMS norm.
  Program norm;
  /// Takes the operands of `norm`, and then dy and the marked score. It gives the output's gradient, the
  /// terms that sum to the gain's gradient, and the score's gradient.
  Program norm_backward;
  Program copy_column;
};

const ExpertPrograms& expert_programs();

/// Sums a token's routes. It takes the sum so far and an error flag, and then each route's row, place and
/// score.
const Program& combine_program(int routes);

/// Returns `value`, or NaN if `error` is not zero.
Value unless(Value error, Value value);

}  // namespace stretto::detail
