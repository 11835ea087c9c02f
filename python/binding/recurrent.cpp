#include "stretto/recurrent.hpp"

#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

/// The tensors that have gradients, under `prefix`.
template <class Tensors>
void recurrence_tensors(Fields& fields, const char* prefix, Tensors& each) {
  fields.tensor({prefix, "query"}, each.query, kAnyShape);
  fields.tensor({prefix, "key"}, each.key, kAnyShape);
  fields.tensor({prefix, "value"}, each.value, kAnyShape);
  fields.tensor({prefix, "log_decay"}, each.log_decay, kAnyShape);
  fields.tensor({prefix, "beta"}, each.beta, kAnyShape);
  fields.tensor({prefix, "own_beta"}, each.own_beta, kAnyShape);
  fields.tensor({prefix, "skip"}, each.skip, kAnyShape);
  fields.tensor({prefix, "initial_state"}, each.initial_state, kAnyShape);
  fields.tensor({prefix, "decay_rate"}, each.decay_rate, kAnyShape);
  fields.tensor({prefix, "decay_bias"}, each.decay_bias, kAnyShape);
}

void recurrence_arguments(Fields& fields, Recurrence& call) {
  recurrence_tensors(fields, "", call);
  fields.tensor("cu_seqlens", call.cu_seqlens, kAnyShape);
  fields.option("lower_bound", call.lower_bound);
  fields.option("is_delta_rule", call.is_delta_rule);
  fields.option("normalizes", call.normalizes);
  fields.option("scale", call.scale);
  fields.option("rank", call.rank);
  fields.dtype("out_dtype", call.out_dtype);
  fields.option("returns_final_state", call.returns_final_state);
}

void recurrence_gradients(Fields& fields, RecurrenceGradients& d) { recurrence_tensors(fields, "d_", d); }

void outputs(Fields& fields, RecurrenceOutputs& outputs) {
  fields.tensor("out", outputs.out, kAnyShape);
  fields.tensor("final_state", outputs.final_state, kAnyShape);
}

void upstream(Fields& fields, RecurrenceUpstream& d) {
  fields.tensor("d_out", d.out, kAnyShape);
  fields.tensor("d_final_state", d.final_state, kAnyShape);
}

void conv_arguments(Fields& fields, CausalConv& call) {
  fields.tensor("x", call.x, kAnyShape);
  fields.tensor("weight", call.weight, kAnyShape);
  fields.tensor("bias", call.bias, kAnyShape);
  fields.tensor("initial_state", call.initial_state, kAnyShape);
  fields.tensor("cu_seqlens", call.cu_seqlens, kAnyShape);
  fields.option("applies_silu", call.applies_silu);
  fields.option("returns_final_state", call.returns_final_state);
}

void conv_gradients(Fields& fields, CausalConvGradients& d) {
  fields.tensor("d_x", d.x, kAnyShape);
  fields.tensor("d_weight", d.weight, kAnyShape);
  fields.tensor("d_bias", d.bias, kAnyShape);
  fields.tensor("d_initial_state", d.initial_state, kAnyShape);
}

template <class Tensors>
void rotation_tensors(Fields& fields, const char* prefix, Tensors& each) {
  fields.tensor({prefix, "query"}, each.query, kAnyShape);
  fields.tensor({prefix, "key"}, each.key, kAnyShape);
  fields.tensor({prefix, "query_bias"}, each.query_bias, kAnyShape);
  fields.tensor({prefix, "key_bias"}, each.key_bias, kAnyShape);
  fields.tensor({prefix, "rates"}, each.rates, kAnyShape);
  fields.tensor({prefix, "steps"}, each.steps, kAnyShape);
  fields.tensor({prefix, "initial_state"}, each.initial_state, kAnyShape);
}

void rotation_arguments(Fields& fields, Rotation& call) {
  rotation_tensors(fields, "", call);
  fields.tensor("cu_seqlens", call.cu_seqlens, kAnyShape);
  fields.option("pairs_are_adjacent", call.pairs_are_adjacent);
  fields.dtype("out_dtype", call.out_dtype);
  fields.option("returns_final_state", call.returns_final_state);
}

template <class Tensors>
void rotation_results(Fields& fields, const char* prefix, Tensors& each) {
  fields.tensor({prefix, "turned_query"}, each.query, kAnyShape);
  fields.tensor({prefix, "turned_key"}, each.key, kAnyShape);
  fields.tensor({prefix, "final_state"}, each.final_state, kAnyShape);
}

void rotation_outputs(Fields& fields, RotationOutputs& outputs) { rotation_results(fields, "", outputs); }
void rotation_upstream(Fields& fields, RotationUpstream& d) { rotation_results(fields, "d_", d); }
void rotation_gradients(Fields& fields, RotationGradients& d) { rotation_tensors(fields, "d_", d); }

template <class Tensors>
void rotating_tensors(Fields& fields, const char* prefix, Tensors& each) {
  fields.tensor({prefix, "query"}, each.query, kAnyShape);
  fields.tensor({prefix, "key"}, each.key, kAnyShape);
  fields.tensor({prefix, "value"}, each.value, kAnyShape);
  fields.tensor({prefix, "log_decay"}, each.log_decay, kAnyShape);
  fields.tensor({prefix, "steps"}, each.steps, kAnyShape);
  fields.tensor({prefix, "divisions"}, each.divisions, kAnyShape);
  fields.tensor({prefix, "query_bias"}, each.query_bias, kAnyShape);
  fields.tensor({prefix, "key_bias"}, each.key_bias, kAnyShape);
  fields.tensor({prefix, "rates"}, each.rates, kAnyShape);
  fields.tensor({prefix, "skip"}, each.skip, kAnyShape);
  fields.tensor({prefix, "gate"}, each.gate, kAnyShape);
  fields.tensor({prefix, "initial_state"}, each.initial_state, kAnyShape);
  fields.tensor({prefix, "initial_angles"}, each.initial_angles, kAnyShape);
}

void rotating_arguments(Fields& fields, RotatingRecurrence& call) {
  rotating_tensors(fields, "", call);
  fields.tensor("cu_seqlens", call.cu_seqlens, kAnyShape);
  fields.option("pairs_are_adjacent", call.pairs_are_adjacent);
  fields.dtype("out_dtype", call.out_dtype);
  fields.option("returns_final_state", call.returns_final_state);
}

template <class Tensors>
void rotating_results(Fields& fields, const char* prefix, Tensors& each) {
  fields.tensor({prefix, "out"}, each.out, kAnyShape);
  fields.tensor({prefix, "final_state"}, each.final_state, kAnyShape);
  fields.tensor({prefix, "final_angles"}, each.final_angles, kAnyShape);
}

void rotating_outputs(Fields& fields, RotatingRecurrenceOutputs& all) { rotating_results(fields, "", all); }
void rotating_upstream(Fields& fields, RotatingRecurrenceUpstream& d) { rotating_results(fields, "d_", d); }
void rotating_gradients(Fields& fields, RotatingRecurrenceGradients& d) { rotating_tensors(fields, "d_", d); }

void rotating_states(Fields& fields, const char* prefix, RotatingStates& states) {
  fields.tensor({prefix, "angles"}, states.angles, kAnyShape);
  fields.tensor({prefix, "matrix"}, states.matrix, kAnyShape);
  fields.tensor({prefix, "last_key"}, states.last_key, kAnyShape);
  fields.tensor({prefix, "last_value"}, states.last_value, kAnyShape);
}

void step_arguments(Fields& fields, RotatingStep& call) {
  fields.tensor("query", call.query, kAnyShape);
  fields.tensor("key", call.key, kAnyShape);
  fields.tensor("value", call.value, kAnyShape);
  fields.tensor("log_decay", call.log_decay, kAnyShape);
  fields.tensor("steps", call.steps, kAnyShape);
  fields.tensor("divisions", call.divisions, kAnyShape);
  fields.tensor("query_bias", call.query_bias, kAnyShape);
  fields.tensor("key_bias", call.key_bias, kAnyShape);
  fields.tensor("rates", call.rates, kAnyShape);
  fields.tensor("skip", call.skip, kAnyShape);
  fields.tensor("gate", call.gate, kAnyShape);
  fields.tensor("value_weights", call.value_weights, kAnyShape);
  fields.tensor("gate_weights", call.gate_weights, kAnyShape);
  fields.tensor("out_weights", call.out_weights, kAnyShape);
  rotating_states(fields, "", call.states);
  fields.option("pairs_are_adjacent", call.pairs_are_adjacent);
  fields.dtype("out_dtype", call.out_dtype);
}

void step_outputs(Fields& fields, RotatingStepOutputs& outputs) {
  fields.tensor("out", outputs.out, kAnyShape);
  rotating_states(fields, "new_", outputs.states);
}

void norm_arguments(Fields& fields, GatedNorm& call) {
  constexpr std::array kGates = {std::pair("silu", Gate::Silu), std::pair("sigmoid", Gate::Sigmoid)};
  fields.tensor("x", call.x, kByToken);
  fields.tensor("z", call.z, kByToken);
  fields.tensor("weight", call.weight, kVector);
  fields.option("eps", call.eps);
  fields.option("group_size", call.group_size);
  fields.option("norm_before_gate", call.norm_before_gate);
  fields.choice("activation", call.gate, kGates);
}

void norm_outputs(Fields& fields, GatedNormOutputs& outputs) { fields.tensor("y", outputs.y, kByToken); }
void norm_upstream(Fields& fields, Matrix& d_y) { fields.tensor("d_y", d_y, kByToken); }

void norm_gradients(Fields& fields, GatedNormGradients& d) {
  fields.tensor("d_x", d.x, kByToken);
  fields.tensor("d_z", d.z, kByToken);
  fields.tensor("d_weight", d.weight, kVector);
}

void update_arguments(Fields& fields, StateUpdate& call) {
  fields.tensor("x", call.x, kAnyShape);
  fields.tensor("dt", call.dt, kAnyShape);
  fields.tensor("a", call.a, kAnyShape);
  fields.tensor("b", call.b, kAnyShape);
  fields.tensor("c", call.c, kAnyShape);
  fields.tensor("d", call.d, kAnyShape);
  fields.tensor("z", call.z, kAnyShape);
  fields.tensor("dt_bias", call.dt_bias, kAnyShape);
  fields.option("dt_softplus", call.dt_softplus);
}

void update_outputs(Fields& fields, StateUpdateOutputs& outputs) {
  fields.tensor("state", outputs.state, kAnyShape);
  fields.tensor("out", outputs.out, kAnyShape);
}

void bind(nb::module_& /*module*/) {
  define("recurrence", forward, recurrence_arguments, outputs);
  define("recurrence_backward", backward, recurrence_arguments, upstream, recurrence_gradients);
  define("causal_conv", forward, conv_arguments, outputs);
  define("causal_conv_backward", backward, conv_arguments, upstream, conv_gradients);
  define("rotation", forward, rotation_arguments, rotation_outputs);
  define("rotation_backward", backward, rotation_arguments, rotation_upstream, rotation_gradients);
  define("rotating_recurrence", forward, rotating_arguments, rotating_outputs);
  define("rotating_recurrence_backward", backward, rotating_arguments, rotating_upstream, rotating_gradients);
  define("rotating_step", forward, step_arguments, step_outputs);
  define("gated_norm", forward, norm_arguments, norm_outputs);
  define("gated_norm_backward", backward, norm_arguments, norm_upstream, norm_gradients);
  define("state_update", forward, update_arguments, update_outputs);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
