// The head of a language model, whose logits are `x * transpose(weight) + bias`. Its operations work in
// chunks of tokens, so all the logits never exist at once.
//
// A label outside [0, V) throws std::out_of_range: on the CPU at once, and on a GPU from `check` or a later
// call.
#pragma once

#include "stretto/context.hpp"
#include "stretto/operation.hpp"

namespace stretto {

/// For T tokens of width H and a vocabulary of V labels.
struct LmHead {
  Matrix x;                                   // T x H
  Matrix weight;                              // V x H, in the dtype of x
  Matrix target;                              // T x 1, int64 and contiguous
  std::optional<Matrix> bias = std::nullopt;  // 1 x V
  /// Tokens with this label add nothing to the results or the gradients, and cost no GEMM work.
  int64_t ignore_index = -100;
  /// Replaces each logit z by `softcap * tanh(z / softcap)`.
  std::optional<double> softcap = std::nullopt;
  /// How many tokens' logits exist at once. The default is up to 4096, within 1.25 GiB.
  std::optional<int64_t> chunk_tokens = std::nullopt;
};

struct LmHeadGradients {
  std::optional<Matrix> x = std::nullopt;
  std::optional<Matrix> weight = std::nullopt;
  std::optional<Matrix> bias = std::nullopt;
};

/// `Mean` divides by the number of tokens that are not ignored.
enum class LossReduction { None, Sum, Mean };

/// The cross-entropy of the logits, with the meaning that PyTorch gives its options.
struct CrossEntropy {
  LmHead head;
  LossReduction reduction = LossReduction::Mean;
  double label_smoothing = 0;
  /// Adds this factor times the square of logsumexp to each token's loss.
  double z_loss = 0;
  /// Which gradients `backward` will be asked for. Where it can, `forward` then finds them up to a factor,
  /// which saves one of four GEMMs.
  bool trains_x = false;
  bool trains_weight = false;
  bool trains_bias = false;
  /// 1 x V. `Mean` then divides by the sum of the labels' weights. The z-loss is never weighted.
  std::optional<Matrix> class_weights = std::nullopt;
  /// Whether to give `CrossEntropyOutputs::metrics`, from the same GEMM.
  bool finds_metrics = false;
};

/// These have no gradients, and do not depend on class weights, smoothing or the z-loss. All but `accuracy`
/// are T x 1, and are zero for an ignored token.
struct CrossEntropyMetrics {
  std::optional<Matrix> accuracy = std::nullopt;  // 1 x 1: the mean of `correct` over the tokens that count
  std::optional<Matrix> correct = std::nullopt;   // bool: whether the label is the first of the likeliest
  std::optional<Matrix> logprob = std::nullopt;
  std::optional<Matrix> entropy = std::nullopt;
};

/// All are fp32, unless they say otherwise.
struct CrossEntropyOutputs {
  Matrix loss;  // T x 1 without a reduction, and otherwise 1 x 1

  /// These are for the backward pass.
  Matrix statistics;
  Matrix count;
  LmHeadGradients early;
  std::optional<Matrix> total_weight = std::nullopt;

  CrossEntropyMetrics metrics = {};
};

CrossEntropyOutputs allocate_outputs(const CrossEntropy& call, const Allocator& allocate);
void forward(const Context& context, const CrossEntropy& call, const CrossEntropyOutputs& outputs);
void backward(const Context& context, const CrossEntropy& call, const CrossEntropyOutputs& outputs,
              const Matrix& d_loss, const LmHeadGradients& gradients);

/// The logits of T rows over a vocabulary of V tokens are `scale * (x * transpose(weight) + bias)`.
struct Logits {
  Matrix x;                                   // T x H
  Matrix weight;                              // V x H, in the dtype of x
  std::optional<Matrix> bias = std::nullopt;  // 1 x V
  double scale = 1;
  /// Replaces each logit z by `softcap * tanh(z / softcap)`.
  std::optional<double> softcap = std::nullopt;
};

/// The divergence between a student's softmax p and a teacher's q. The two models share T and V, and may
/// differ in all else. Only the student gets gradients.
struct Distillation {
  Logits student;
  Logits teacher;
  /// T x 1 and bool. Where it is false, a token adds nothing and costs no GEMM work.
  std::optional<Matrix> mask = std::nullopt;
  /// 0 gives the forward KL(q | p), and 1 the reverse KL(p | q). In between the loss is
  /// `beta KL(q | m) + (1 - beta) KL(p | m)`, where m is `beta q + (1 - beta) p`.
  double beta = 0;
  /// Divides both models' logits, after their soft caps.
  double temperature = 1;
  LossReduction reduction = LossReduction::Mean;
  /// These are as in LmHead and CrossEntropy. Finding the gradients early saves two of six GEMMs.
  std::optional<int64_t> chunk_tokens = std::nullopt;
  bool trains_x = false;
  bool trains_weight = false;
  bool trains_bias = false;
};

/// All are fp32.
struct DistillationOutputs {
  Matrix loss;     // T x 1 without a reduction, and otherwise 1 x 1
  Matrix entropy;  // The student's, in nats, reduced as the loss is. It has no gradient.

  /// The rest is for the backward pass.
  Matrix count;
  LmHeadGradients early;
};

DistillationOutputs allocate_outputs(const Distillation& call, const Allocator& allocate);
void forward(const Context& context, const Distillation& call, const DistillationOutputs& outputs);
void backward(const Context& context, const Distillation& call, const DistillationOutputs& outputs,
              const Matrix& d_loss, const LmHeadGradients& gradients);

/// Each token's log-probability, entropy and likeliest label. They do not depend on the rest of the batch.
struct TokenLogprobs {
  LmHead head;
  /// Divides the logits, after the soft cap.
  double temperature = 1;
  /// T x 1, in place of `temperature`. One that is not positive is a fault, as a bad label is.
  std::optional<Matrix> temperatures = std::nullopt;
  /// How many of each token's likeliest labels to list, up to 1024.
  int64_t top_k = 0;
};

/// The results are T x 1, and are zero for an ignored token.
struct TokenLogprobsOutputs {
  Matrix logprob;  // fp32, of the token's label
  Matrix entropy;  // fp32, in nats
  Matrix argmax;   // int64

  /// This is for the backward pass.
  Matrix statistics;

  /// With `top_k`, these are T x `top_k`, in falling order. Of equal logits, the first label comes first.
  std::optional<Matrix> top_logprobs = std::nullopt;  // fp32
  std::optional<Matrix> top_labels = std::nullopt;    // int64
  /// And these are for its backward pass.
  std::optional<Matrix> listed_labels = std::nullopt;
  std::optional<Matrix> listed_logits = std::nullopt;
};

/// An absent gradient is zero.
struct TokenLogprobsUpstream {
  std::optional<Matrix> logprob = std::nullopt;
  std::optional<Matrix> entropy = std::nullopt;
  std::optional<Matrix> top_logprobs = std::nullopt;
};

struct TokenLogprobsGradients {
  LmHeadGradients head;
  std::optional<Matrix> temperatures = std::nullopt;
};

TokenLogprobsOutputs allocate_outputs(const TokenLogprobs& call, const Allocator& allocate);
void forward(const Context& context, const TokenLogprobs& call, const TokenLogprobsOutputs& outputs);
void backward(const Context& context, const TokenLogprobs& call, const TokenLogprobsOutputs& outputs,
              const TokenLogprobsUpstream& upstream, const TokenLogprobsGradients& gradients);

}  // namespace stretto
