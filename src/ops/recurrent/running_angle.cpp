// The RunningAngle operation of stretto/recurrent.hpp.
#include "engine/fault.hpp"
#include "ops/recurrent/sequences.hpp"

namespace stretto {
namespace {

/// Checks the arguments.
detail::OutputShapes describe(const RunningAngle& call) {
  detail::require_floating("steps", call.steps, 4, "[batch, tokens, heads, angles]");
  const auto [batch, tokens, heads, angles] = call.steps.sizes;
  const int64_t sequences = detail::count_sequences(call.cu_seqlens, batch);
  detail::require_sizes("initial_state", call.initial_state, {sequences, heads, angles},
                        "[sequences, heads, angles]");
  return {Tensor::contiguous(nullptr, DType::Float32, {batch, tokens, heads, angles}),
          Tensor::contiguous(nullptr, DType::Float32, {sequences, heads, angles})};
}

/// `tensors` are the terms, the first sums, the sums and the last sums.
void sum(const Context& context, const RunningAngle& call, bool is_backward,
         const std::array<std::optional<Tensor>, 4>& tensors) {
  using detail::view_of;
  detail::Engine engine(context);
  const auto [batch, tokens, heads, angles] = call.steps.sizes;
  const detail::CheckedSequences checked =
      detail::check_sequences(engine, call.cu_seqlens, batch, tokens, !is_backward);
  const abi::recurrent::SumAngles work{checked.sequences,   static_cast<int>(heads), static_cast<int>(angles),
                                       is_backward,         view_of(tensors[0]),     view_of(tensors[1]),
                                       view_of(tensors[2]), view_of(tensors[3])};
  engine.launch(detail::RecurrentWorkParams{work, work.count()});
  detail::throw_cpu_fault();
}

}  // namespace

RecurrenceOutputs allocate_outputs(const RunningAngle& call, const Allocator& allocate) {
  return describe(call).allocate(call.returns_final_state, allocate);
}

void forward(const Context& context, const RunningAngle& call, const RecurrenceOutputs& outputs) {
  describe(call).check(outputs);
  sum(context, call, false, {call.steps, call.initial_state, outputs.out, outputs.final_state});
}

void backward(const Context& context, const RunningAngle& call, const RecurrenceUpstream& upstream,
              const RunningAngleGradients& gradients) {
  describe(call).check(upstream);
  detail::require_gradient_of("steps", gradients.steps, call.steps);
  detail::require_gradient_of("initial_state", gradients.initial_state, call.initial_state);
  sum(context, call, true, {upstream.out, upstream.final_state, gradients.steps, gradients.initial_state});
}

}  // namespace stretto
