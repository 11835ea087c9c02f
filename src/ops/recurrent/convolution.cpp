// The CausalConv operation of stretto/recurrent.hpp.
#include "engine/fault.hpp"
#include "ops/recurrent/sequences.hpp"
#include "support/arithmetic.hpp"

namespace stretto {
namespace {

using abi::recurrent::Convolution;
using abi::recurrent::SumTaps;
using detail::RecurrentWorkParams;
using detail::require_sizes;
using detail::view_of;

constexpr int64_t kMaxTaps = 1024;

/// Checks the arguments.
detail::OutputShapes describe(const CausalConv& call) {
  detail::require_floating("x", call.x, 3, "[batch, tokens, channels]");
  detail::require_floating("weight", call.weight, 2, "[channels, taps]");
  const int64_t channels = call.x.sizes[2];
  const int64_t taps = call.weight.sizes[1];
  require_sizes("weight", call.weight, {channels, taps}, "[channels, taps]");
  require(taps > 0 && taps <= kMaxTaps, "`weight` has ", taps, " taps, but must have from 1 to ", kMaxTaps,
          ".");
  require_sizes("bias", call.bias, {channels}, "[channels]");
  const int64_t sequences = detail::count_sequences(call.cu_seqlens, call.x.sizes[0]);
  require_sizes("initial_state", call.initial_state, {sequences, channels, taps},
                "[sequences, channels, taps]");
  return {Tensor::contiguous(nullptr, call.x.dtype, {call.x.sizes[0], call.x.sizes[1], channels}),
          Tensor::contiguous(nullptr, call.x.dtype, {sequences, channels, taps})};
}

Convolution work_of(const CausalConv& call, const abi::recurrent::Sequences& sequences,
                    const std::optional<Tensor>& out, const std::optional<Tensor>& final_state) {
  return {.sequences = sequences,
          .batch = static_cast<int>(call.x.sizes[0]),
          .channels = static_cast<int>(call.x.sizes[2]),
          .taps = static_cast<int>(call.weight.sizes[1]),
          .applies_silu = call.applies_silu,
          .x = view_of(call.x),
          .weight = view_of(call.weight),
          .bias = view_of(call.bias),
          .initial_state = view_of(call.initial_state),
          .out = view_of(out),
          .final_state = view_of(final_state),
          .grad_sums = nullptr};
}

/// It has no partial sums yet, and is absent if neither the weight nor the bias needs a gradient.
std::optional<SumTaps> sum_taps_for(const Convolution& work, const CausalConvGradients& gradients) {
  if (!gradients.weight && !gradients.bias) return std::nullopt;
  return SumTaps{nullptr, 0, work.channels, work.taps, view_of(gradients.weight), view_of(gradients.bias)};
}

void find_grad_taps(detail::Engine& engine, const Convolution& work, SumTaps sum) {
  using abi::recurrent::GradTaps;
  sum.runs = ceil_div(int64_t{work.batch} * work.sequences.tokens, GradTaps::kRun);
  const int64_t sums = (work.taps + int64_t{1}) * work.channels;
  const detail::Buffer memory = engine.allocate(DType::Float32, sum.runs * sums, 1);
  auto* partial_sums = static_cast<float*>(memory.data);
  sum.partial_sums = partial_sums;
  engine.launch(RecurrentWorkParams{GradTaps{work, partial_sums}, sum.runs * sums});
  engine.launch(RecurrentWorkParams{sum, sums});
}

}  // namespace

RecurrenceOutputs allocate_outputs(const CausalConv& call, const Allocator& allocate) {
  return describe(call).allocate(call.returns_final_state, allocate);
}

void forward(const Context& context, const CausalConv& call, const RecurrenceOutputs& outputs) {
  describe(call).check(outputs);
  detail::Engine engine(context);
  const detail::CheckedSequences checked =
      detail::check_sequences(engine, call.cu_seqlens, call.x.sizes[0], call.x.sizes[1], true);
  const Convolution work = work_of(call, checked.sequences, outputs.out, outputs.final_state);
  const detail::ShortConvolution tuned{
      {work, {}, nullptr}, false, call.initial_state.has_value(), std::nullopt};
  if (const std::optional<std::string> reason = engine.launch(tuned))
    engine.launch(RecurrentWorkParams{abi::recurrent::ConvolveToken{work}, call.x.elements(), *reason});
  if (outputs.final_state)
    engine.launch(
        RecurrentWorkParams{abi::recurrent::ConvolveState{work, {}}, outputs.final_state->elements()});
  detail::throw_cpu_fault();
}

void backward(const Context& context, const CausalConv& call, const RecurrenceUpstream& upstream,
              const CausalConvGradients& gradients) {
  describe(call).check(upstream);
  detail::require_gradient_of("x", gradients.x, call.x);
  detail::require_gradient_of("weight", gradients.weight, call.weight);
  detail::require_gradient_of("bias", gradients.bias, call.bias);
  detail::require_gradient_of("initial_state", gradients.initial_state, call.initial_state);

  detail::Engine engine(context);
  const detail::CheckedSequences checked =
      detail::check_sequences(engine, call.cu_seqlens, call.x.sizes[0], call.x.sizes[1], false);
  Convolution work = work_of(call, checked.sequences, upstream.out, upstream.final_state);
  const detail::ShortConvolution tuned{{work, view_of(gradients.x), nullptr},
                                       true,
                                       call.initial_state || upstream.final_state,
                                       sum_taps_for(work, gradients)};
  const std::optional<std::string> reason = engine.launch(tuned);
  if (!reason) return;
  const detail::Buffer grad_sums = engine.allocate(DType::Float32, call.x.elements(), 1);
  work.grad_sums = static_cast<float*>(grad_sums.data);
  engine.launch(RecurrentWorkParams{abi::recurrent::ConvolveToken{work}, call.x.elements(), *reason});
  if (gradients.x)
    engine.launch(
        RecurrentWorkParams{abi::recurrent::GradInput{work, view_of(gradients.x)}, call.x.elements()});
  if (const std::optional<Tensor>& state = gradients.initial_state)
    engine.launch(
        RecurrentWorkParams{abi::recurrent::ConvolveState{work, view_of(state)}, state->elements()});
  if (tuned.sum_taps) find_grad_taps(engine, work, *tuned.sum_taps);
}

}  // namespace stretto
