// The RotatingStep operation of stretto/recurrent.hpp.
#include "ops/recurrent/sequences.hpp"

namespace stretto {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.
using detail::require_sizes;
using detail::view_of;

/// Checks the arguments, and returns the outputs without their memory.
RotatingStepOutputs describe(const RotatingStep& call) {
  detail::require_floating("query", call.query, 4, "[batch, rank, groups, key size]");
  detail::require_floating("value", call.value, 3, "[batch, heads, value size]");
  detail::require_floating("rates", call.rates, 3, "[batch, heads, angles]");
  const auto [batch, rank, groups, key_size] = call.query.sizes;
  const int64_t heads = call.value.sizes[1];
  const int64_t value_size = call.value.sizes[2];
  const int64_t angles = call.rates.sizes[2];
  require(
      rank > 0 && groups > 0 && heads % groups == 0 && key_size % 2 == 0 && 2 * angles <= key_size,
      "`query` has ", groups, " groups of ", key_size, " channels at rank ", rank, ", `value` has ", heads,
      " heads, and `rates` has ", angles,
      " angles. The rank must be positive, the groups must divide the heads, and the channels must be even "
      "and have a pair for each angle.");
  using Named = std::pair<const char*, std::optional<Tensor>>;
  const auto require_all = [](std::initializer_list<Named> tensors, std::initializer_list<int64_t> sizes,
                              const char* meaning) {
    for (const auto& [name, tensor] : tensors) require_sizes(name, tensor, sizes, meaning);
  };
  require_sizes("key", call.key, {batch, rank, groups, key_size}, "that of the query");
  require_all({{"value", call.value}, {"gate", call.gate}, {"last_value", call.states.last_value}},
              {batch, heads, value_size}, "[batch, heads, value size]");
  require_all({{"log_decay", call.log_decay}, {"steps", call.steps}, {"divisions", call.divisions}},
              {batch, heads}, "[batch, heads]");
  require_all({{"query_bias", call.query_bias}, {"key_bias", call.key_bias}}, {heads, rank, key_size},
              "[heads, rank, key size]");
  require_all({{"rates", call.rates}, {"angles", call.states.angles}}, {batch, heads, angles},
              "[batch, heads, angles]");
  require_all({{"value_weights", call.value_weights},
               {"gate_weights", call.gate_weights},
               {"out_weights", call.out_weights}},
              {heads, rank, value_size}, "[heads, rank, value size]");
  require_sizes("skip", call.skip, {heads}, "one for each head");
  require_sizes("matrix", call.states.matrix, {batch, heads, value_size, key_size},
                "[batch, heads, value size, key size]");
  require_sizes("last_key", call.states.last_key, {batch, rank, heads, key_size},
                "[batch, rank, heads, key size]");
  detail::require_dtype(is_floating(call.out_dtype), "`out_dtype` is ", call.out_dtype,
                        ", but must be floating.");
  return {Tensor::contiguous(nullptr, call.out_dtype, {batch, heads, value_size}),
          {Tensor::contiguous(nullptr, DType::Float32, {batch, heads, angles}),
           Tensor::contiguous(nullptr, DType::Float32, {batch, heads, value_size, key_size}),
           Tensor::contiguous(nullptr, DType::Float32, {batch, rank, heads, key_size}),
           Tensor::contiguous(nullptr, call.value.dtype, {batch, heads, value_size})}};
}

RotatingStepProblem::States views_of(const RotatingStates& states) {
  return {view_of(states.angles), view_of(states.matrix), view_of(states.last_key),
          view_of(states.last_value)};
}

}  // namespace

RotatingStepOutputs allocate_outputs(const RotatingStep& call, const Allocator& allocate) {
  const auto [out, states] = describe(call);
  return {detail::with_memory("out", out, allocate),
          {detail::with_memory("new_angles", states.angles, allocate),
           detail::with_memory("new_matrix", states.matrix, allocate),
           detail::with_memory("new_last_key", states.last_key, allocate),
           detail::with_memory("new_last_value", states.last_value, allocate)}};
}

void forward(const Context& context, const RotatingStep& call, const RotatingStepOutputs& outputs) {
  const auto [out, states] = describe(call);
  detail::require_like("`out`", outputs.out, out);
  detail::require_like("The new `angles`", outputs.states.angles, states.angles);
  detail::require_like("The new `matrix`", outputs.states.matrix, states.matrix);
  detail::require_like("The new `last_key`", outputs.states.last_key, states.last_key);
  detail::require_like("The new `last_value`", outputs.states.last_value, states.last_value);
  const auto [batch, rank, heads, key_size] = states.last_key.sizes;
  const RotatingStepProblem problem{.heads = static_cast<int>(heads),
                                    .group = static_cast<int>(heads / call.query.sizes[2]),
                                    .rank = static_cast<int>(rank),
                                    .key_size = static_cast<int>(key_size),
                                    .value_size = static_cast<int>(out.sizes[2]),
                                    .angles = static_cast<int>(call.rates.sizes[2]),
                                    .are_adjacent = call.pairs_are_adjacent,
                                    .rows = {view_of(call.query), view_of(call.key)},
                                    .biases = {view_of(call.query_bias), view_of(call.key_bias)},
                                    .value = view_of(call.value),
                                    .log_decay = view_of(call.log_decay),
                                    .steps = view_of(call.steps),
                                    .divisions = view_of(call.divisions),
                                    .rates = view_of(call.rates),
                                    .skip = view_of(call.skip),
                                    .gate = view_of(call.gate),
                                    .value_weights = view_of(call.value_weights),
                                    .gate_weights = view_of(call.gate_weights),
                                    .out_weights = view_of(call.out_weights),
                                    .before = views_of(call.states),
                                    .after = views_of(outputs.states),
                                    .out = view_of(outputs.out)};
  detail::Engine engine(context);
  if (engine.launch(detail::RotatingStepParams{problem, batch})) return;
  Tensor queries = states.last_key;
  const detail::Buffer scratch = engine.allocate(DType::Float32, queries.elements(), 1);
  queries.data = scratch.data;
  const TurnToken work{problem, view_of(queries)};
  engine.launch(detail::RecurrentWorkParams{work, queries.elements() / 2});
  engine.launch(detail::RecurrentWorkParams{StepMatrix{work}, out.elements()});
}

}  // namespace stretto
