// Linear attention, and the operations around it in a hybrid model's layer.
//
// All results repeat bit for bit. Tensors may have any strides and any floating dtype. The maths runs in
// fp32, and a sequence's results do not depend on the rest of its batch or pack. On Hopper, a Recurrence of
// bf16 values rounds its operands to 16 bits instead, and docs/recurrent.md lists what else then differs.
//
// A batch of B has N = B sequences. With `cu_seqlens`, int32 or int64, a batch of one has a sequence between
// each two boundaries instead, and tokens outside all of them have zero results and gradients. Bad boundaries
// throw std::out_of_range: on the CPU at once, and on a GPU from `check` or a later call.
#pragma once

#include "stretto/context.hpp"
#include "stretto/operation.hpp"
#include "stretto/tensor.hpp"

namespace stretto {

/// Each of H value heads has a K x V state S, which each token changes and then reads:
///
///     S = diag(exp(log_decay)) S;    r = value - transpose(S) key;    S += beta key transpose(r);
///     out = scale transpose(S) query
///
/// That is Gated DeltaNet, or with a decay for each channel Kimi Delta Attention. In Mamba, r is the value.
struct Recurrence {
  Tensor query;      // B x (T x rank) x G x K
  Tensor key;        // The same. Head h reads head h / (H / G) of both.
  Tensor value;      // B x (T x rank) x H x V
  Tensor log_decay;  // B x T x H x (1 or K). Minus infinity clears the state.
  Tensor beta;       // B x T x H
  /// B x T x H. It takes the place of `beta` in the token's own output, as in Mamba-3.
  std::optional<Tensor> own_beta = std::nullopt;
  /// B x T x H. The output also gets this multiple of the value, as in Mamba. The delta rule has none.
  std::optional<Tensor> skip = std::nullopt;
  /// N x H x K x V. It is zero if absent.
  std::optional<Tensor> initial_state = std::nullopt;
  std::optional<Tensor> cu_seqlens = std::nullopt;
  /// With these two vectors of H x (1 or K), `log_decay` first goes through a DecayGate. It and its gradient
  /// must then be matrices of (B x T) x (H x (1 or K)) in memory.
  std::optional<Tensor> decay_rate = std::nullopt;
  std::optional<Tensor> decay_bias = std::nullopt;
  std::optional<double> lower_bound = std::nullopt;

  bool is_delta_rule = true;
  /// First divides each query and key by sqrt(its sum of squares + 1e-6).
  bool normalizes = false;
  double scale = 1;
  /// The rows of a token, which all change the state before any of them reads it.
  int64_t rank = 1;
  DType out_dtype = DType::Float32;
  bool returns_final_state = false;
};

/// The outputs of each operation that carries a state along sequences.
struct RecurrenceOutputs {
  Tensor out;
  /// It has the shape of the initial state.
  std::optional<Tensor> final_state = std::nullopt;
};

/// An absent gradient is zero.
struct RecurrenceUpstream {
  std::optional<Tensor> out = std::nullopt;
  std::optional<Tensor> final_state = std::nullopt;
};

/// Each has the shape and dtype of its argument.
struct RecurrenceGradients {
  std::optional<Tensor> query = std::nullopt;
  std::optional<Tensor> key = std::nullopt;
  std::optional<Tensor> value = std::nullopt;
  std::optional<Tensor> log_decay = std::nullopt;
  std::optional<Tensor> beta = std::nullopt;
  std::optional<Tensor> own_beta = std::nullopt;
  std::optional<Tensor> skip = std::nullopt;
  std::optional<Tensor> initial_state = std::nullopt;
  std::optional<Tensor> decay_rate = std::nullopt;
  std::optional<Tensor> decay_bias = std::nullopt;
};

/// `out` has the shape of `value`, and the final state is fp32.
RecurrenceOutputs allocate_outputs(const Recurrence& call, const Allocator& allocate);
void forward(const Context& context, const Recurrence& call, const RecurrenceOutputs& outputs);
/// It computes the states again, so it needs none of the outputs.
void backward(const Context& context, const Recurrence& call, const RecurrenceUpstream& upstream,
              const RecurrenceGradients& gradients);

/// The log decays of a delta rule: `-rate * softplus(x + bias)`, or with a bound
/// `lower_bound * sigmoid(rate * (x + bias))`.
struct DecayGate {
  Matrix x;     // M x N
  Matrix rate;  // 1 x N
  Matrix bias;  // 1 x N
  std::optional<double> lower_bound = std::nullopt;
};

struct DecayGateOutputs {
  Matrix log_decay;  // M x N, in fp32.
};

struct DecayGateGradients {
  std::optional<Matrix> x = std::nullopt;
  std::optional<Matrix> rate = std::nullopt;
  std::optional<Matrix> bias = std::nullopt;
};

DecayGateOutputs allocate_outputs(const DecayGate& call, const Allocator& allocate);
void forward(const Context& context, const DecayGate& call, const DecayGateOutputs& outputs);
void backward(const Context& context, const DecayGate& call, const Matrix& d_log_decay,
              const DecayGateGradients& gradients);

/// A convolution of each channel along the tokens, whose last tap meets the current token.
struct CausalConv {
  Tensor x;                                   // B x T x C
  Tensor weight;                              // C x W
  std::optional<Tensor> bias = std::nullopt;  // C
  /// N x C x W: the inputs before each sequence, of which the oldest reaches no output.
  std::optional<Tensor> initial_state = std::nullopt;
  std::optional<Tensor> cu_seqlens = std::nullopt;

  bool applies_silu = false;
  bool returns_final_state = false;
};

struct CausalConvGradients {
  std::optional<Tensor> x = std::nullopt;
  std::optional<Tensor> weight = std::nullopt;
  std::optional<Tensor> bias = std::nullopt;
  std::optional<Tensor> initial_state = std::nullopt;
};

/// Both outputs have the dtype of `x`.
RecurrenceOutputs allocate_outputs(const CausalConv& call, const Allocator& allocate);
void forward(const Context& context, const CausalConv& call, const RecurrenceOutputs& outputs);
void backward(const Context& context, const CausalConv& call, const RecurrenceUpstream& upstream,
              const CausalConvGradients& gradients);

/// Mamba-3's queries and keys. Each head adds its bias to those of its group, and turns the first P pairs of
/// channels by the sum of `pi * tanh(rates) * steps` so far. That sum is in fp64.
struct Rotation {
  Tensor query;       // B x (T x rank) x G x K
  Tensor key;         // The same.
  Tensor query_bias;  // H x rank x K
  Tensor key_bias;    // The same.
  Tensor rates;       // B x T x H x P
  Tensor steps;       // B x T x H
  /// N x H x P: the angles before each sequence. They are zero if absent.
  std::optional<Tensor> initial_state = std::nullopt;
  std::optional<Tensor> cu_seqlens = std::nullopt;

  /// A pair is the channels 2i and 2i + 1, or else i and i + K / 2.
  bool pairs_are_adjacent = true;
  DType out_dtype = DType::Float32;
  bool returns_final_state = false;
};

struct RotationOutputs {
  Tensor query;  // B x (T x rank) x H x K
  Tensor key;
  /// The last angles, modulo 2 pi and in fp32.
  std::optional<Tensor> final_state = std::nullopt;
};

/// An absent gradient is zero.
struct RotationUpstream {
  std::optional<Tensor> query = std::nullopt;
  std::optional<Tensor> key = std::nullopt;
  std::optional<Tensor> final_state = std::nullopt;
};

struct RotationGradients {
  std::optional<Tensor> query = std::nullopt;
  std::optional<Tensor> key = std::nullopt;
  std::optional<Tensor> query_bias = std::nullopt;
  std::optional<Tensor> key_bias = std::nullopt;
  std::optional<Tensor> rates = std::nullopt;
  std::optional<Tensor> steps = std::nullopt;
  std::optional<Tensor> initial_state = std::nullopt;
};

RotationOutputs allocate_outputs(const Rotation& call, const Allocator& allocate);
void forward(const Context& context, const Rotation& call, const RotationOutputs& outputs);
void backward(const Context& context, const Rotation& call, const RotationUpstream& upstream,
              const RotationGradients& gradients);

/// Mamba-3's scan: a Recurrence without the delta rule, on the queries and keys of a Rotation.
///
/// A token's `own_beta` is `sigmoid(divisions) * steps`. The rest of its step goes to the token before it,
/// whose `beta` is the sum of its two shares.
struct RotatingRecurrence {
  Tensor query;                               // B x (T x rank) x G x K
  Tensor key;                                 // The same.
  Tensor value;                               // B x (T x rank) x H x V
  Tensor log_decay;                           // B x H x T
  Tensor steps;                               // The same.
  Tensor divisions;                           // The same.
  Tensor query_bias;                          // H x rank x K
  Tensor key_bias;                            // The same.
  Tensor rates;                               // B x T x H x P
  std::optional<Tensor> skip = std::nullopt;  // B x H x T
  /// It is like the value, and its SiLU multiplies the output.
  std::optional<Tensor> gate = std::nullopt;
  std::optional<Tensor> initial_state = std::nullopt;   // N x H x K x V
  std::optional<Tensor> initial_angles = std::nullopt;  // N x H x P
  std::optional<Tensor> cu_seqlens = std::nullopt;

  bool pairs_are_adjacent = true;
  DType out_dtype = DType::Float32;
  bool returns_final_state = false;  // And the final angles.
};

struct RotatingRecurrenceOutputs {
  Tensor out;
  std::optional<Tensor> final_state = std::nullopt;
  std::optional<Tensor> final_angles = std::nullopt;
};

/// An absent gradient is zero.
struct RotatingRecurrenceUpstream {
  std::optional<Tensor> out = std::nullopt;
  std::optional<Tensor> final_state = std::nullopt;
  std::optional<Tensor> final_angles = std::nullopt;
};

struct RotatingRecurrenceGradients {
  std::optional<Tensor> query = std::nullopt;
  std::optional<Tensor> key = std::nullopt;
  std::optional<Tensor> value = std::nullopt;
  std::optional<Tensor> log_decay = std::nullopt;
  std::optional<Tensor> steps = std::nullopt;
  std::optional<Tensor> divisions = std::nullopt;
  std::optional<Tensor> query_bias = std::nullopt;
  std::optional<Tensor> key_bias = std::nullopt;
  std::optional<Tensor> rates = std::nullopt;
  std::optional<Tensor> skip = std::nullopt;
  std::optional<Tensor> gate = std::nullopt;
  std::optional<Tensor> initial_state = std::nullopt;
  std::optional<Tensor> initial_angles = std::nullopt;
};

RotatingRecurrenceOutputs allocate_outputs(const RotatingRecurrence& call, const Allocator& allocate);
void forward(const Context& context, const RotatingRecurrence& call,
             const RotatingRecurrenceOutputs& outputs);
void backward(const Context& context, const RotatingRecurrence& call,
              const RotatingRecurrenceUpstream& upstream, const RotatingRecurrenceGradients& gradients);

/// What one decoding step of Mamba-3 carries on to the next.
struct RotatingStates {
  Tensor angles;      // B x H x P
  Tensor matrix;      // B x H x V x K. The last token has only its own share in it.
  Tensor last_key;    // B x rank x H x K, after it has turned.
  Tensor last_value;  // B x H x V
};

/// One token of a RotatingRecurrence, from Mamba-3's own states. It has no gradients.
struct RotatingStep {
  Tensor query;       // B x rank x G x K
  Tensor key;         // The same.
  Tensor value;       // B x H x V
  Tensor log_decay;   // B x H
  Tensor steps;       // The same.
  Tensor divisions;   // The same.
  Tensor query_bias;  // H x rank x K
  Tensor key_bias;    // The same.
  Tensor rates;       // B x H x P
  RotatingStates states;
  std::optional<Tensor> skip = std::nullopt;  // H
  std::optional<Tensor> gate = std::nullopt;  // B x H x V
  /// These three are H x rank x V, and are one if absent. They give each row its value and its gate, and
  /// weigh the rows' outputs in their sum.
  std::optional<Tensor> value_weights = std::nullopt;
  std::optional<Tensor> gate_weights = std::nullopt;
  std::optional<Tensor> out_weights = std::nullopt;

  bool pairs_are_adjacent = true;
  DType out_dtype = DType::Float32;
};

struct RotatingStepOutputs {
  Tensor out;  // B x H x V
  /// The last value has the value's dtype, and the others are fp32. They share no memory with the arguments.
  RotatingStates states;
};

RotatingStepOutputs allocate_outputs(const RotatingStep& call, const Allocator& allocate);
void forward(const Context& context, const RotatingStep& call, const RotatingStepOutputs& outputs);

enum class Gate { Silu, Sigmoid };

/// `y = rms_norm(x) * weight * gate(z)`, or without `norm_before_gate` `y = rms_norm(x * gate(z)) * weight`.
struct GatedNorm {
  Matrix x;       // M x N
  Matrix z;       // M x N
  Matrix weight;  // 1 x N
  double eps = 1e-6;
  /// The columns that are normalised together, by default all.
  std::optional<int64_t> group_size = std::nullopt;
  bool norm_before_gate = true;
  Gate gate = Gate::Silu;
};

struct GatedNormOutputs {
  Matrix y;  // Like `x`.
};

struct GatedNormGradients {
  std::optional<Matrix> x = std::nullopt;
  std::optional<Matrix> z = std::nullopt;
  std::optional<Matrix> weight = std::nullopt;
};

GatedNormOutputs allocate_outputs(const GatedNorm& call, const Allocator& allocate);
void forward(const Context& context, const GatedNorm& call, const GatedNormOutputs& outputs);
void backward(const Context& context, const GatedNorm& call, const Matrix& d_y,
              const GatedNormGradients& gradients);

/// One decoding step of Mamba or Mamba-2, with a step size and rates for each channel. It has no gradients.
///
///     state = exp(dt a) state + dt x transpose(b);    out = (state c + d x) silu(z)
struct StateUpdate {
  Tensor x;                                      // B x H x V
  Tensor dt;                                     // B x H x V
  Tensor a;                                      // H x V x K
  Tensor b;                                      // B x G x K
  Tensor c;                                      // B x G x K
  std::optional<Tensor> d = std::nullopt;        // H x V
  std::optional<Tensor> z = std::nullopt;        // B x H x V
  std::optional<Tensor> dt_bias = std::nullopt;  // H x V. It is added to `dt` before any softplus.
  bool dt_softplus = false;
};

struct StateUpdateOutputs {
  Tensor state;  // B x H x V x K, which is read and overwritten.
  Tensor out;    // B x H x V
};

void forward(const Context& context, const StateUpdate& call, const StateUpdateOutputs& outputs);

}  // namespace stretto
