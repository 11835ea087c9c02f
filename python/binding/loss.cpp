#include "stretto/loss.hpp"

#include <array>

#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

constexpr std::array kReductions = {std::pair("mean", LossReduction::Mean),
                                    std::pair("sum", LossReduction::Sum),
                                    std::pair("none", LossReduction::None)};

void head_arguments(Fields& fields, LmHead& head) {
  fields.tensor("x", head.x, kByToken);
  fields.tensor("weight", head.weight, kMatrix);
  fields.tensor("target", head.target, kByToken);
  fields.tensor("bias", head.bias, kVector);
  fields.option("ignore_index", head.ignore_index);
  fields.option("softcap", head.softcap);
  fields.option("chunk_tokens", head.chunk_tokens);
}

void head_gradients(Fields& fields, LmHeadGradients& d) {
  fields.tensor("d_x", d.x, kByToken);
  fields.tensor("d_weight", d.weight, kMatrix);
  fields.tensor("d_bias", d.bias, kVector);
}

template <class Call>
void trained(Fields& fields, Call& call) {
  fields.option("trains_x", call.trains_x);
  fields.option("trains_weight", call.trains_weight);
  fields.option("trains_bias", call.trains_bias);
}

template <class Outputs>
void early_gradients(Fields& fields, Outputs& outputs) {
  fields.tensor("count", outputs.count, kMatrix);
  fields.tensor("early_x", outputs.early.x, kByToken);
  fields.tensor("early_weight", outputs.early.weight, kMatrix);
  fields.tensor("early_bias", outputs.early.bias, kMatrix);
}

void loss_arguments(Fields& fields, CrossEntropy& call) {
  head_arguments(fields, call.head);
  fields.choice("reduction", call.reduction, kReductions);
  fields.option("label_smoothing", call.label_smoothing);
  fields.option("z_loss", call.z_loss);
  trained(fields, call);
  fields.tensor("class_weights", call.class_weights, kVector);
  fields.option("finds_metrics", call.finds_metrics);
}

void loss_saved(Fields& fields, CrossEntropyOutputs& outputs) {
  fields.tensor("statistics", outputs.statistics, kMatrix);
  early_gradients(fields, outputs);
  fields.tensor("total_weight", outputs.total_weight, kMatrix);
}

void loss_outputs(Fields& fields, CrossEntropyOutputs& outputs) {
  fields.tensor("loss", outputs.loss, kByToken);
  loss_saved(fields, outputs);
  fields.tensor("accuracy", outputs.metrics.accuracy, kMatrix);
  fields.tensor("correct", outputs.metrics.correct, kByToken);
  fields.tensor("logprob", outputs.metrics.logprob, kByToken);
  fields.tensor("entropy", outputs.metrics.entropy, kByToken);
}

void loss_upstream(Fields& fields, Matrix& d_loss) { fields.tensor("d_loss", d_loss, kByToken); }

void distillation_arguments(Fields& fields, Distillation& call) {
  fields.tensor("x", call.student.x, kByToken);
  fields.tensor("weight", call.student.weight, kMatrix);
  fields.tensor("bias", call.student.bias, kVector);
  fields.option("logit_scale", call.student.scale);
  fields.option("softcap", call.student.softcap);
  fields.tensor("teacher_x", call.teacher.x, kByToken);
  fields.tensor("teacher_weight", call.teacher.weight, kMatrix);
  fields.tensor("teacher_bias", call.teacher.bias, kVector);
  fields.option("teacher_logit_scale", call.teacher.scale);
  fields.option("teacher_softcap", call.teacher.softcap);
  fields.tensor("mask", call.mask, kByToken);
  fields.option("beta", call.beta);
  fields.option("temperature", call.temperature);
  fields.choice("reduction", call.reduction, kReductions);
  fields.option("chunk_tokens", call.chunk_tokens);
  trained(fields, call);
}

void distillation_outputs(Fields& fields, DistillationOutputs& outputs) {
  fields.tensor("loss", outputs.loss, kByToken);
  fields.tensor("entropy", outputs.entropy, kByToken);
  early_gradients(fields, outputs);
}

void logprobs_arguments(Fields& fields, TokenLogprobs& call) {
  head_arguments(fields, call.head);
  fields.option("temperature", call.temperature);
  fields.tensor("temperatures", call.temperatures, kByToken);
  fields.option("top_k", call.top_k);
}

void logprobs_saved(Fields& fields, TokenLogprobsOutputs& outputs) {
  fields.tensor("statistics", outputs.statistics, kMatrix);
  fields.tensor("listed_labels", outputs.listed_labels, kMatrix);
  fields.tensor("listed_logits", outputs.listed_logits, kMatrix);
}

void logprobs_outputs(Fields& fields, TokenLogprobsOutputs& outputs) {
  fields.tensor("logprob", outputs.logprob, kByToken);
  fields.tensor("entropy", outputs.entropy, kByToken);
  fields.tensor("argmax", outputs.argmax, kByToken);
  logprobs_saved(fields, outputs);
  fields.tensor("top_logprobs", outputs.top_logprobs, kByToken);
  fields.tensor("top_labels", outputs.top_labels, kByToken);
}

void logprobs_upstream(Fields& fields, TokenLogprobsUpstream& d) {
  fields.tensor("d_logprob", d.logprob, kByToken);
  fields.tensor("d_entropy", d.entropy, kByToken);
  fields.tensor("d_top_logprobs", d.top_logprobs, kByToken);
}

void logprobs_gradients(Fields& fields, TokenLogprobsGradients& d) {
  head_gradients(fields, d.head);
  fields.tensor("d_temperatures", d.temperatures, kByToken);
}

void bind(nb::module_& /*module*/) {
  define("cross_entropy", forward, loss_arguments, loss_outputs);
  define("cross_entropy_backward", backward, loss_arguments, loss_saved, loss_upstream, head_gradients);
  define("distillation", forward, distillation_arguments, distillation_outputs);
  define("distillation_backward", backward, distillation_arguments, early_gradients<DistillationOutputs>,
         loss_upstream, head_gradients);
  define("token_logprobs", forward, logprobs_arguments, logprobs_outputs);
  define("token_logprobs_backward", backward, logprobs_arguments, logprobs_saved, logprobs_upstream,
         logprobs_gradients);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
