// The StateUpdate operation of stretto/recurrent.hpp.
#include "ops/recurrent/sequences.hpp"

namespace stretto {

using detail::require_sizes;
using detail::view_of;

void forward(const Context& context, const StateUpdate& call, const StateUpdateOutputs& outputs) {
  detail::require_floating("state", outputs.state, 4, "[batch, heads, head size, state size]");
  detail::require_floating("B", call.b, 3, "[batch, groups, state size]");
  const auto [batch, heads, value_size, key_size] = outputs.state.sizes;
  const int64_t groups = call.b.sizes[1];
  require(groups > 0 && heads % groups == 0, "`state` has ", heads, " heads, which is not a multiple of the ",
          groups, " groups of `B`. Each must serve the same number.");
  for (int axis = 0; axis < outputs.state.rank; ++axis)
    require(outputs.state.sizes.at(axis) <= 1 || outputs.state.strides.at(axis) != 0,
            "`state` repeats along dimension ", axis, ", so it cannot be overwritten. Clone it.");
  using Named = std::pair<const char*, std::optional<Tensor>>;
  for (const auto& [name, tensor] :
       {Named("x", call.x), {"dt", call.dt}, {"z", call.z}, {"out", outputs.out}})
    require_sizes(name, tensor, {batch, heads, value_size}, "[batch, heads, head size]");
  for (const auto& [name, tensor] : {Named("B", call.b), {"C", call.c}})
    require_sizes(name, tensor, {batch, groups, key_size}, "[batch, groups, state size]");
  for (const auto& [name, tensor] : {Named("D", call.d), {"dt_bias", call.dt_bias}})
    require_sizes(name, tensor, {heads, value_size}, "[heads, head size]");
  require_sizes("A", call.a, {heads, value_size, key_size}, "[heads, head size, state size]");

  const abi::recurrent::UpdateState work{.heads = static_cast<int>(heads),
                                         .group = static_cast<int>(heads / groups),
                                         .key_size = static_cast<int>(key_size),
                                         .value_size = static_cast<int>(value_size),
                                         .dt_softplus = call.dt_softplus,
                                         .x = view_of(call.x),
                                         .dt = view_of(call.dt),
                                         .a = view_of(call.a),
                                         .b = view_of(call.b),
                                         .c = view_of(call.c),
                                         .d = view_of(call.d),
                                         .z = view_of(call.z),
                                         .dt_bias = view_of(call.dt_bias),
                                         .state = view_of(outputs.state),
                                         .out = view_of(outputs.out)};
  detail::Engine engine(context);
  if (!engine.launch(detail::StateUpdateParams{{work, call.x.elements()}}))
    engine.launch(detail::RecurrentWorkParams{work, call.x.elements()});
}

}  // namespace stretto
