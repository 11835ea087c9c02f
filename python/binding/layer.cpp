#include "stretto/layer.hpp"

#include <array>

#include "binding/operation.hpp"
#include "support/text.hpp"

namespace stretto::binding {
namespace {

constexpr std::array kGatings = {std::pair("silu", Gating::Silu), std::pair("gelu_tanh", Gating::GeluTanh)};

void norm_options(Fields& fields, NormOptions& options) {
  fields.option("eps", options.eps);
  fields.option("gain_offset", options.gain_offset);
}

void projection(Fields& fields, const char* name, Projection& target) {
  std::optional<Matrix> a;
  std::optional<Matrix> b;
  Adapter adapter;
  fields.tensor(name, target.weight, kMatrix);
  fields.tensor({name, "_bias"}, target.bias, kVector);
  fields.tensor({name, "_lora_a"}, a, kMatrix);
  fields.tensor({name, "_lora_b"}, b, kMatrix);
  fields.tensor({name, "_lora_keep"}, adapter.keep, kByToken);
  fields.option({name, "_lora_scale"}, adapter.scale);
  require(a.has_value() == b.has_value(), "The adapter of `", name, "` needs both A and B.");
  if (a && b) target.adapter = Adapter{*a, *b, adapter.scale, adapter.keep};
}

void projection_gradients(Fields& fields, const char* name, ProjectionGradients& d) {
  fields.tensor(name, d.weight, kMatrix);
  fields.tensor({name, "_bias"}, d.bias, kVector);
  fields.tensor({name, "_lora_a"}, d.a, kMatrix);
  fields.tensor({name, "_lora_b"}, d.b, kMatrix);
}

void upstream_of_y(Fields& fields, Matrix& d_y) { fields.tensor("d_y", d_y, kByToken); }

void norm_arguments(Fields& fields, RmsNorm& call) {
  fields.tensor("x", call.x, kByToken);
  fields.tensor("gain", call.gain, kVector);
  norm_options(fields, call.options);
}

void norm_outputs(Fields& fields, RmsNormOutputs& outputs) { fields.tensor("y", outputs.y, kByToken); }

void norm_gradients(Fields& fields, RmsNormGradients& d) {
  fields.tensor("d_x", d.x, kByToken);
  fields.tensor("d_gain", d.gain, kVector);
}

void before_arguments(Fields& fields, BeforeAttention& call) {
  fields.tensor("x", call.x, kByToken);
  fields.tensor("gain", call.gain, kVector);
  projection(fields, "w_q", call.w_q);
  projection(fields, "w_k", call.w_k);
  projection(fields, "w_v", call.w_v);
  fields.tensor("cos", call.cos, kByToken);
  fields.tensor("sin", call.sin, kByToken);
  fields.tensor("q_gain", call.q_gain, kVector);
  fields.tensor("k_gain", call.k_gain, kVector);
  fields.option("norms_each_head", call.norms_each_head);
  norm_options(fields, call.norms);
  fields.format("precision", call.precision);
  fields.option("training", call.training);
  fields.option("head_size", call.head_size);
  fields.option("interleaved", call.interleaved);
}

void before_saved(Fields& fields, BeforeAttentionOutputs& outputs) {
  fields.tensor("qkv", outputs.qkv, kByToken);
  fields.tensor("scale", outputs.scale, kByToken);
  fields.tensor("low_rank", outputs.low_rank, kByToken);
}

void before_outputs(Fields& fields, BeforeAttentionOutputs& outputs) {
  before_saved(fields, outputs);
  fields.tensor("separate_qk", outputs.separate_qk, kByToken);
}

void before_upstream(Fields& fields, BeforeAttentionUpstream& d) {
  fields.tensor("d_q", d.q, kByToken);
  fields.tensor("d_k", d.k, kByToken);
  fields.tensor("d_v", d.v, kByToken);
  fields.tensor("d_residual", d.residual, kByToken);
}

void before_gradients(Fields& fields, BeforeAttentionGradients& d) {
  fields.tensor("d_x", d.x, kByToken);
  fields.tensor("d_gain", d.gain, kVector);
  projection_gradients(fields, "d_w_q", d.w_q);
  projection_gradients(fields, "d_w_k", d.w_k);
  projection_gradients(fields, "d_w_v", d.w_v);
  fields.tensor("d_q_gain", d.q_gain, kVector);
  fields.tensor("d_k_gain", d.k_gain, kVector);
}

void after_arguments(Fields& fields, AfterAttention& call) {
  fields.tensor("attention", call.attention, kByToken);
  fields.tensor("residual", call.residual, kByToken);
  projection(fields, "w_out", call.w_out);
  fields.tensor("gain", call.gain, kVector);
  projection(fields, "w_gate", call.w_gate);
  projection(fields, "w_up", call.w_up);
  projection(fields, "w_down", call.w_down);
  fields.tensor("out_gain", call.out_gain, kVector);
  fields.tensor("down_gain", call.down_gain, kVector);
  fields.choice("gating", call.gating, kGatings);
  norm_options(fields, call.norms);
  fields.format("precision", call.precision);
  fields.option("training", call.training);
  fields.option("recomputes", call.recomputes);
}

void after_saved(Fields& fields, AfterAttentionOutputs& outputs) {
  fields.tensor("h", outputs.h, kByToken);
  fields.tensor("scale", outputs.scale, kByToken);
  fields.tensor("gate_up", outputs.gate_up, kByToken);
  fields.tensor("out_before_norm", outputs.out_before_norm, kByToken);
  fields.tensor("down_before_norm", outputs.down_before_norm, kByToken);
  fields.tensor("out_low_rank", outputs.out_low_rank, kByToken);
  fields.tensor("gate_up_low_rank", outputs.gate_up_low_rank, kByToken);
  fields.tensor("down_low_rank", outputs.down_low_rank, kByToken);
}

void after_outputs(Fields& fields, AfterAttentionOutputs& outputs) {
  fields.tensor("y", outputs.y, kByToken);
  after_saved(fields, outputs);
}

void after_gradients(Fields& fields, AfterAttentionGradients& d) {
  fields.tensor("d_attention", d.attention, kByToken);
  fields.tensor("d_residual", d.residual, kByToken);
  projection_gradients(fields, "d_w_out", d.w_out);
  fields.tensor("d_gain", d.gain, kVector);
  projection_gradients(fields, "d_w_gate", d.w_gate);
  projection_gradients(fields, "d_w_up", d.w_up);
  projection_gradients(fields, "d_w_down", d.w_down);
  fields.tensor("d_out_gain", d.out_gain, kVector);
  fields.tensor("d_down_gain", d.down_gain, kVector);
}

void bind(nb::module_& /*module*/) {
  define("rms_norm", forward, norm_arguments, norm_outputs);
  define("rms_norm_backward", backward, norm_arguments, no_fields<RmsNormOutputs>, upstream_of_y,
         norm_gradients);
  define("before_attention", forward, before_arguments, before_outputs);
  define("before_attention_backward", backward, before_arguments, before_saved, before_upstream,
         before_gradients);
  define("after_attention", forward, after_arguments, after_outputs);
  define("after_attention_backward", backward, after_arguments, after_saved, upstream_of_y, after_gradients);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
