// The RotatingRecurrence operation of stretto/recurrent.hpp.
#include "engine/fault.hpp"
#include "ops/recurrent/sequences.hpp"

namespace stretto {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.
using detail::require_sizes;
using detail::view_of;

/// Gives the numbers of each head and token, or their gradients, the order of axes that all else has.
template <class Tensors>
Tensors tokens_first(Tensors all) {
  const auto swap = [](auto& tensor) {
    if (const std::optional<Tensor> given = tensor) tensor = given->transposed(1, 2);
  };
  swap(all.log_decay);
  swap(all.steps);
  swap(all.divisions);
  swap(all.skip);
  return all;
}

/// This, `recurrence_of` and RotatingPass take a call with its tokens first.
Rotation rotation_of(const RotatingRecurrence& call) {
  return {.query = call.query,
          .key = call.key,
          .query_bias = call.query_bias,
          .key_bias = call.key_bias,
          .rates = call.rates,
          .steps = call.steps,
          .initial_state = call.initial_angles,
          .cu_seqlens = call.cu_seqlens,
          .pairs_are_adjacent = call.pairs_are_adjacent,
          .returns_final_state = true};
}

/// Gives a tensor of three dimensions a fourth, of size one.
Tensor with_one_channel(Tensor tensor) {
  tensor.rank = 4;
  tensor.sizes[3] = tensor.strides[3] = 1;
  return tensor;
}

/// It has the queries and keys before they turn, and the steps in place of the betas.
Recurrence recurrence_of(const RotatingRecurrence& call) {
  return {.query = call.query,
          .key = call.key,
          .value = call.value,
          .log_decay = with_one_channel(call.log_decay),
          .beta = call.steps,
          .skip = call.skip,
          .initial_state = call.initial_state,
          .cu_seqlens = call.cu_seqlens,
          .is_delta_rule = false,
          .rank = call.query_bias.sizes[1],
          .out_dtype = call.out_dtype,
          .returns_final_state = true};
}

/// All three outputs, without their memory.
struct Shapes {
  detail::OutputShapes of_recurrence;
  Tensor final_angles;
};

/// Checks the arguments.
Shapes describe(const RotatingRecurrence& call) {
  detail::require_floating("rates", call.rates, 4, "[batch, tokens, heads, angles]");
  const auto [batch, tokens, heads, angles] = call.rates.sizes;
  using Named = std::pair<const char*, std::optional<Tensor>>;
  for (const auto& [name, tensor] : {Named("log_decay", call.log_decay),
                                     {"steps", call.steps},
                                     {"divisions", call.divisions},
                                     {"skip", call.skip}})
    require_sizes(name, tensor, {batch, heads, tokens}, "[batch, heads, tokens]");
  const Allocator no_memory = [](const auto& /*request*/) -> void* { return nullptr; };
  const RotationOutputs turned = allocate_outputs(rotation_of(tokens_first(call)), no_memory);
  const RecurrenceOutputs found = allocate_outputs(recurrence_of(tokens_first(call)), no_memory);
  require_sizes("gate", call.gate, {batch, call.value.sizes[1], heads, call.value.sizes[3]},
                "that of the value");
  return {{found.out, found.final_state.value()}, turned.final_state.value()};
}

/// One pass. Where the device has no kernels for the whole call, it runs a Rotation and a Recurrence.
class RotatingPass {
 public:
  RotatingPass(const Context& context, const RotatingRecurrence& call, bool is_backward)
      : engine_(context),
        call_(call),
        checked_(detail::check_sequences(engine_, call.cu_seqlens, call.steps.sizes[0], call.steps.sizes[1],
                                         !is_backward)),
        trapezoid_{checked_.sequences, static_cast<int>(call.steps.sizes[2]), view_of(call.steps),
                   view_of(call.divisions)},
        rotation_(rotation_of(call)),
        recurrence_(recurrence_of(call)) {}

  void forward(const RotatingRecurrenceOutputs& outputs) {
    if (engine_.launch(detail::RotatingForwardParams{call_, checked_.sequences, outputs})) return;
    turn(outputs.final_angles);
    const Tensor ungated = call_.gate ? like(call_.value, recurrence_.out_dtype) : outputs.out;
    stretto::forward(engine_.context(), recurrence_, {ungated, outputs.final_state});
    if (call_.gate) gate(ungated, outputs.out);
  }

  void backward(const RotatingRecurrenceUpstream& upstream, const RotatingRecurrenceGradients& gradients) {
    const std::array of_steps = {by_token(), by_token(), by_token()};
    const GradDivisions divisions{
        trapezoid_,           view_of(of_steps[0]),     view_of(of_steps[1]),
        view_of(of_steps[2]), view_of(gradients.steps), view_of(gradients.divisions)};
    if (!engine_.launch(detail::RotatingBackwardParams{call_, upstream, gradients, divisions}))
      retreat(upstream, gradients, of_steps);
    engine_.launch(detail::RecurrentWorkParams{divisions, call_.steps.elements()});
  }

 private:
  Tensor like(const Tensor& tensor, DType dtype) {
    const auto [first, second, third, columns] = tensor.sizes;
    scratch_.push_back(engine_.allocate(dtype, first * second * third, columns));
    return Tensor::contiguous(scratch_.back().data, dtype, {first, second, third, columns});
  }
  /// In fp32, with each head's tokens side by side.
  Tensor by_token() {
    const auto [batch, tokens, heads, unused] = call_.steps.sizes;
    scratch_.push_back(engine_.allocate(DType::Float32, batch * heads, tokens));
    return Tensor::contiguous(scratch_.back().data, DType::Float32, {batch, heads, tokens}).transposed(1, 2);
  }

  /// Gives the Recurrence its queries, keys and betas.
  void turn(const std::optional<Tensor>& final_angles) {
    // The chunked kernels take and give bf16, so more bits would only cost time and memory.
    const bool is_chunked = call_.steps.sizes[1] > 1 && engine_.launch(detail::ChunkedQuestion{recurrence_});
    rotation_.out_dtype = is_chunked ? DType::BFloat16 : DType::Float32;
    if (call_.gate) recurrence_.out_dtype = rotation_.out_dtype;
    Tensor shape = call_.query;
    shape.sizes[2] = call_.value.sizes[2];
    recurrence_.query = like(shape, rotation_.out_dtype);
    recurrence_.key = like(shape, rotation_.out_dtype);
    recurrence_.beta = by_token();
    recurrence_.own_beta = by_token();
    rotation_.steps = by_token();
    const DivideSteps work{trapezoid_, view_of(recurrence_.beta), view_of(recurrence_.own_beta),
                           view_of(rotation_.steps)};
    engine_.launch(detail::RecurrentWorkParams{work, call_.steps.elements()});
    stretto::forward(engine_.context(), rotation_, {recurrence_.query, recurrence_.key, final_angles});
  }

  /// Does the GateOutputs of either pass.
  void gate(const std::optional<Tensor>& ungated, const std::optional<Tensor>& out,
            const std::optional<Tensor>& grad_out = std::nullopt,
            const std::optional<Tensor>& grad_ungated = std::nullopt,
            const std::optional<Tensor>& grad_gate = std::nullopt) {
    const auto [batch, rows, heads, columns] = call_.value.sizes;
    const GateOutputs work{checked_.sequences,      static_cast<int>(recurrence_.rank),
                           static_cast<int>(heads), static_cast<int>(columns),
                           view_of(ungated),        view_of(call_.gate),
                           view_of(grad_out),       view_of(out),
                           view_of(grad_ungated),   view_of(grad_gate)};
    engine_.launch(detail::RecurrentWorkParams{
        work, batch * rows * heads * abi::ceil_div(work.columns, GateOutputs::kRun)});
  }

  /// `of_steps` are for the gradients of the two betas, and of the steps through the angles.
  void retreat(const RotatingRecurrenceUpstream& upstream, const RotatingRecurrenceGradients& gradients,
               const std::array<Tensor, 3>& of_steps) {
    turn(std::nullopt);
    std::optional<Tensor> grad_out = upstream.out;
    if (call_.gate) {
      grad_out = like(call_.value, recurrence_.out_dtype);
      if (gradients.gate) stretto::forward(engine_.context(), recurrence_, {*grad_out});
      gate(gradients.gate ? grad_out : std::nullopt, std::nullopt, upstream.out, grad_out, gradients.gate);
    }
    const Tensor grad_query = like(recurrence_.query, rotation_.out_dtype);
    const Tensor grad_key = like(recurrence_.key, rotation_.out_dtype);
    stretto::backward(
        engine_.context(), recurrence_, {grad_out, upstream.final_state},
        {grad_query, grad_key, gradients.value,
         gradients.log_decay ? std::optional(with_one_channel(*gradients.log_decay)) : std::nullopt,
         of_steps[0], of_steps[1], gradients.skip, gradients.initial_state});
    stretto::backward(engine_.context(), rotation_, {grad_query, grad_key, upstream.final_angles},
                      {gradients.query, gradients.key, gradients.query_bias, gradients.key_bias,
                       gradients.rates, of_steps[2], gradients.initial_angles});
  }

  detail::Engine engine_;
  RotatingRecurrence call_;
  detail::CheckedSequences checked_;
  Trapezoid trapezoid_;
  Rotation rotation_;
  Recurrence recurrence_;
  std::vector<detail::Buffer> scratch_;
};

}  // namespace

RotatingRecurrenceOutputs allocate_outputs(const RotatingRecurrence& call, const Allocator& allocate) {
  const Shapes shapes = describe(call);
  const RecurrenceOutputs outputs = shapes.of_recurrence.allocate(call.returns_final_state, allocate);
  if (!call.returns_final_state) return {outputs.out};
  return {outputs.out, outputs.final_state,
          detail::with_memory("final_angles", shapes.final_angles, allocate)};
}

void forward(const Context& context, const RotatingRecurrence& call,
             const RotatingRecurrenceOutputs& outputs) {
  const Shapes shapes = describe(call);
  shapes.of_recurrence.check(RecurrenceOutputs{outputs.out, outputs.final_state});
  if (outputs.final_angles)
    detail::require_like("`final_angles`", *outputs.final_angles, shapes.final_angles);
  RotatingPass(context, tokens_first(call), false).forward(outputs);
  detail::throw_cpu_fault();
}

void backward(const Context& context, const RotatingRecurrence& call,
              const RotatingRecurrenceUpstream& upstream, const RotatingRecurrenceGradients& gradients) {
  const Shapes shapes = describe(call);
  shapes.of_recurrence.check(RecurrenceUpstream{upstream.out, upstream.final_state});
  detail::require_gradient_of("final_angles", upstream.final_angles, shapes.final_angles);
  detail::require_gradient_of("query", gradients.query, call.query);
  detail::require_gradient_of("key", gradients.key, call.key);
  detail::require_gradient_of("value", gradients.value, call.value);
  detail::require_gradient_of("log_decay", gradients.log_decay, call.log_decay);
  detail::require_gradient_of("steps", gradients.steps, call.steps);
  detail::require_gradient_of("divisions", gradients.divisions, call.divisions);
  detail::require_gradient_of("query_bias", gradients.query_bias, call.query_bias);
  detail::require_gradient_of("key_bias", gradients.key_bias, call.key_bias);
  detail::require_gradient_of("rates", gradients.rates, call.rates);
  detail::require_gradient_of("skip", gradients.skip, call.skip);
  detail::require_gradient_of("gate", gradients.gate, call.gate);
  detail::require_gradient_of("initial_state", gradients.initial_state, call.initial_state);
  detail::require_gradient_of("initial_angles", gradients.initial_angles, call.initial_angles);
  RotatingPass(context, tokens_first(call), true).backward(upstream, tokens_first(gradients));
}

}  // namespace stretto
