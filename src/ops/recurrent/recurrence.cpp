// The Recurrence operation of stretto/recurrent.hpp.
#include "engine/fault.hpp"
#include "ops/recurrent/sequences.hpp"

namespace stretto {
namespace {

using abi::recurrent::RecurrenceViews;
using abi::recurrent::TokenLoopParams;
using detail::require_sizes;
using detail::view_of;

constexpr int64_t kMaxWidth = 4096;
constexpr int64_t kMaxRank = 64;

/// Checks the arguments.
detail::OutputShapes describe(const Recurrence& call) {
  detail::require_floating("query", call.query, 4, "[batch, tokens, key heads, key size]");
  detail::require_floating("value", call.value, 4, "[batch, tokens, value heads, value size]");
  const auto [batch, rows, groups, key_size] = call.query.sizes;
  const int64_t heads = call.value.sizes[2];
  const int64_t value_size = call.value.sizes[3];
  require_sizes("key", call.key, {batch, rows, groups, key_size}, "that of the query");
  require_sizes("value", call.value, {batch, rows, heads, value_size},
                "the query's batch and tokens, and its own heads");
  require(groups > 0 && heads > 0 && heads % groups == 0, "`value` has ", heads,
          " heads, which is not a positive multiple of the query's ", groups,
          ". Each must serve the same number.");
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxWidth,
          "The key size is ", key_size, " and the value size ", value_size, ", but both must be from 1 to ",
          kMaxWidth, ".");
  require(call.rank > 0 && call.rank <= kMaxRank && rows % call.rank == 0, "`rank` is ", call.rank,
          ", but must be from 1 to ", kMaxRank, " and divide the query's ", rows, " rows.");
  const int64_t tokens = rows / call.rank;
  require_sizes("log_decay", call.log_decay,
                {batch, tokens, heads, call.log_decay.sizes[3] == 1 ? 1 : key_size},
                "[batch, tokens, value heads, 1 or the key size]");
  require_sizes("beta", call.beta, {batch, tokens, heads}, "[batch, tokens, value heads]");
  require_sizes("own_beta", call.own_beta, {batch, tokens, heads}, "[batch, tokens, value heads]");
  require_sizes("skip", call.skip, {batch, tokens, heads}, "[batch, tokens, value heads]");
  for (const auto& [name, vector] :
       {std::pair("decay_rate", call.decay_rate), {"decay_bias", call.decay_bias}})
    require_sizes(name, vector, {heads * call.log_decay.sizes[3]}, "one for each decay of each head");
  require(
      call.decay_rate.has_value() == call.decay_bias.has_value() && (call.decay_rate || !call.lower_bound),
      "A gate needs both `decay_rate` and `decay_bias`, and only a gate has a `lower_bound`.");
  require(!call.skip || !call.is_delta_rule, "The delta rule has no `skip`. Add it to the output instead.");
  const int64_t sequences = detail::count_sequences(call.cu_seqlens, batch);
  require_sizes("initial_state", call.initial_state, {sequences, heads, key_size, value_size},
                "[sequences, value heads, key size, value size]");
  require(std::abs(call.scale) <= std::numeric_limits<float>::max(), "`scale` is ", call.scale,
          ", but must be finite in float32.");
  detail::require_dtype(is_floating(call.out_dtype), "`out_dtype` is ", call.out_dtype,
                        ", but must be floating.");
  return {Tensor::contiguous(nullptr, call.out_dtype, {batch, rows, heads, value_size}),
          Tensor::contiguous(nullptr, DType::Float32, {sequences, heads, key_size, value_size})};
}

template <class Tensors>
RecurrenceViews views_of(const Tensors& each) {
  return {view_of(each.query), view_of(each.key),      view_of(each.value), view_of(each.log_decay),
          view_of(each.beta),  view_of(each.own_beta), view_of(each.skip),  view_of(each.initial_state)};
}

TokenLoopParams params_of(const Recurrence& call, const abi::recurrent::Sequences& sequences) {
  TokenLoopParams params{};
  params.sequences = sequences;
  params.heads = static_cast<int>(call.value.sizes[2]);
  params.group = params.heads / static_cast<int>(call.query.sizes[2]);
  params.rank = static_cast<int>(call.rank);
  params.key_size = static_cast<int>(call.query.sizes[3]);
  params.value_size = static_cast<int>(call.value.sizes[3]);
  params.decays_by_channel = call.log_decay.sizes[3] > 1;
  params.is_delta_rule = call.is_delta_rule;
  params.normalizes = call.normalizes;
  params.scale = static_cast<float>(call.scale);
  params.in = views_of(call);
  return params;
}

/// The log decays or their gradient, with a row for each token.
Matrix as_matrix(const Tensor& tensor) {
  const auto joined_stride = [&](int outer) {
    const int64_t size = tensor.sizes.at(outer + 1);
    const int64_t stride = tensor.strides.at(size > 1 ? outer + 1 : outer);
    require(size <= 1 || tensor.sizes.at(outer) <= 1 || tensor.strides.at(outer) == size * stride ||
                tensor.elements() == 0,
            "With a gate, dimensions ", outer, " and ", outer + 1,
            " of `log_decay` and of its gradient must be one in memory, but their strides are ",
            tensor.strides.at(outer), " and ", stride, ". Make it contiguous.");
    return stride;
  };
  const auto [batch, tokens, heads, channels] = tensor.sizes;
  return {tensor.data, tensor.dtype, batch * tokens, heads * channels, joined_stride(0), joined_stride(2)};
}

std::optional<Matrix> as_row(const std::optional<Tensor>& vector) {
  if (!vector) return std::nullopt;
  return Matrix{vector->data,      vector->dtype, 1, vector->sizes[0], vector->sizes[0] * vector->strides[0],
                vector->strides[0]};
}

/// A call whose gate runs as an operation of its own, for kernels that do not apply it.
struct SeparateGate {
  SeparateGate(detail::Engine& engine, const Recurrence& call)
      : gate{as_matrix(call.log_decay), as_row(call.decay_rate).value(), as_row(call.decay_bias).value(),
             call.lower_bound},
        rest(call) {
    rest.decay_rate = rest.decay_bias = std::nullopt;
    rest.lower_bound = std::nullopt;
    rest.log_decay = allocate_decays(engine);
    forward(engine.context(), gate, {as_matrix(rest.log_decay)});
  }

  Tensor allocate_decays(detail::Engine& engine) {
    const auto [batch, tokens, heads, channels] = rest.log_decay.sizes;
    scratch.push_back(engine.allocate(DType::Float32, gate.x.rows, gate.x.columns));
    return Tensor::contiguous(scratch.back().data, DType::Float32, {batch, tokens, heads, channels});
  }

  DecayGate gate;
  Recurrence rest;
  std::vector<detail::Buffer> scratch;
};

bool needs_separate_gate(detail::Engine& engine, const Recurrence& call) {
  return call.decay_rate && !engine.launch(detail::ChunkedQuestion{call});
}

}  // namespace

RecurrenceOutputs allocate_outputs(const Recurrence& call, const Allocator& allocate) {
  return describe(call).allocate(call.returns_final_state, allocate);
}

void forward(const Context& context, const Recurrence& call, const RecurrenceOutputs& outputs) {
  describe(call).check(outputs);
  detail::Engine engine(context);
  const detail::CheckedSequences checked =
      detail::check_sequences(engine, call.cu_seqlens, call.beta.sizes[0], call.beta.sizes[1], true);
  TokenLoopParams params = params_of(call, checked.sequences);
  params.out = view_of(outputs.out);
  params.final_state = view_of(outputs.final_state);
  const bool is_step = call.beta.sizes[1] == 1 && !call.cu_seqlens;
  if (is_step && engine.launch(detail::RecurrenceStepParams{call, params})) return;
  if (needs_separate_gate(engine, call)) return forward(context, SeparateGate(engine, call).rest, outputs);
  if (const auto reason = engine.launch(detail::ChunkedForwardParams{call, checked.sequences, outputs}))
    engine.launch(detail::GeneralRecurrenceParams{params, *reason});
  detail::throw_cpu_fault();
}

void backward(const Context& context, const Recurrence& call, const RecurrenceUpstream& upstream,
              const RecurrenceGradients& gradients) {
  describe(call).check(upstream);
  detail::require_gradient_of("query", gradients.query, call.query);
  detail::require_gradient_of("key", gradients.key, call.key);
  detail::require_gradient_of("value", gradients.value, call.value);
  detail::require_gradient_of("log_decay", gradients.log_decay, call.log_decay);
  detail::require_gradient_of("beta", gradients.beta, call.beta);
  detail::require_gradient_of("own_beta", gradients.own_beta, call.own_beta);
  detail::require_gradient_of("skip", gradients.skip, call.skip);
  detail::require_gradient_of("initial_state", gradients.initial_state, call.initial_state);
  detail::require_gradient_of("decay_rate", gradients.decay_rate, call.decay_rate);
  detail::require_gradient_of("decay_bias", gradients.decay_bias, call.decay_bias);

  detail::Engine engine(context);
  if (needs_separate_gate(engine, call)) {
    SeparateGate separate(engine, call);
    const bool is_wanted = gradients.log_decay || gradients.decay_rate || gradients.decay_bias;
    RecurrenceGradients of_rest = gradients;
    of_rest.decay_rate = of_rest.decay_bias = std::nullopt;
    if (is_wanted) of_rest.log_decay = separate.allocate_decays(engine);
    backward(context, separate.rest, upstream, of_rest);
    if (!of_rest.log_decay) return;
    return backward(context, separate.gate, as_matrix(*of_rest.log_decay),
                    {gradients.log_decay ? std::optional(as_matrix(*gradients.log_decay)) : std::nullopt,
                     as_row(gradients.decay_rate), as_row(gradients.decay_bias)});
  }
  const int64_t tokens = call.beta.sizes[1];
  const detail::CheckedSequences checked =
      detail::check_sequences(engine, call.cu_seqlens, call.beta.sizes[0], tokens, false);
  const std::optional<std::string> reason =
      engine.launch(detail::ChunkedBackwardParams{call, checked.sequences, upstream, gradients});
  if (!reason) return;

  TokenLoopParams params = params_of(call, checked.sequences);
  params.out = view_of(upstream.out);
  params.final_state = view_of(upstream.final_state);
  params.segment = 1 + static_cast<int>(std::sqrt(tokens));
  params.gradients = views_of(gradients);

  // The heads of a group each give a part of these two gradients.
  std::vector<std::pair<detail::Buffer, Tensor>> shared;
  const auto& sizes = call.query.sizes;
  for (const auto& [gradient, view] :
       {std::pair(&gradients.query, &params.gradients.query), {&gradients.key, &params.gradients.key}}) {
    if (!*gradient || params.group == 1) continue;
    const detail::Buffer parts = engine.allocate(DType::Float32, call.query.elements() * params.group, 1);
    *view =
        view_of(Tensor::contiguous(parts.data, DType::Float32, {sizes[0], sizes[1], params.heads, sizes[3]}));
    shared.emplace_back(parts, **gradient);
  }
  engine.launch(detail::GeneralRecurrenceParams{params, *reason});
  for (const auto& [parts, gradient] : shared) {
    engine.launch(detail::RecurrentWorkParams{
        abi::recurrent::SumHeads{static_cast<const float*>(parts.data), view_of(gradient),
                                 static_cast<int>(sizes[1]), static_cast<int>(sizes[2]), params.group,
                                 params.key_size},
        gradient.elements()});
  }
}

}  // namespace stretto
