// The maths of the distillation loss. Let s and t be the student's and the teacher's logits after their
// scales, caps and the temperature, and let p and q be their softmax:
//
//     KL(q | p) = E_q[t - s] - (logsumexp t - logsumexp s)        its gradient by s is p - q
//     KL(p | q) = E_p[s - t] - (logsumexp s - logsumexp t)        p (s - t - E_p[s - t])
//     JSD = beta KL(q | m) + (1 - beta) KL(p | m)                 (1 - beta) p (log(p / m) - KL(p | m))
//
// Here m is the mixture (1 - beta) p + beta q. Each GEMM stores raw logits, and takes its sums from them as
// they are stored, so that every softmax that is formed later sums to 1.
#pragma once

#include "engine/engine.hpp"

namespace stretto::detail {

enum class Divergence { ForwardKl, ReverseKl, JensenShannon };

/// What decides the programs, apart from their operands.
struct DistillationForm {
  Divergence divergence;
  DType stored;
  bool caps_student;
  bool caps_teacher;
};

/// A model's `Scaling` is two operands, its inverse cap and its gain. Its `Softmax` is five: the stored
/// logits, its Scaling, its largest logit and the logarithm of its sum of exponentials.
struct DistillationPrograms {
  /// The operands of a GEMM are the bias, its Scaling, and the other model's stored logits and Scaling. Those
  /// of `combine` are the other model's largest logit and logarithm. It gives the same two for this model,
  /// and its entropy. The GEMM that comes second in a KL also gives the expected difference and the loss.
  BlockwiseProgram student;
  BlockwiseProgram teacher;
  /// Takes each model's Softmax, log(1 - beta), log(beta) and beta. Gives KL(p | m) and the JSD.
  Program mixture;
  /// Takes each model's Softmax, the two logarithms, the expectation in the gradient, the upstream gradient,
  /// its divisor and a factor. Gives the gradient of the student's raw logits.
  Program logit_gradients;
};

const DistillationPrograms& distillation_programs(const DistillationForm& form);

}  // namespace stretto::detail
