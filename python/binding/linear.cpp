#include "ops/linear/linear.hpp"

#include <nanobind/stl/tuple.h>

#include "binding/operation.hpp"
#include "engine/validate.hpp"

namespace stretto::binding {
namespace {

using OptionalMatrices = std::vector<std::optional<Matrix>>;

void arguments(Fields& fields, Linear& call) {
  fields.tensor("x", call.x, kByToken);
  fields.tensor("weights", call.weights, kWeight);
  fields.tensor("w_out", call.w_out, kWeight);
  fields.program("epilogue", call.epilogue);
  fields.operands(call.operands);
  fields.format("precision", call.precision);
  fields.dtypes("result_dtypes", call.result_dtypes);
  fields.option("trains_x_or_weights", call.trains_x_or_weights);
  fields.option("trains_operands", call.trains_operands);
  fields.option("trains_w_out", call.trains_w_out);
  fields.option("inexact_results", call.inexact_results);
}

void outputs(Fields& fields, LinearOutputs& outputs) {
  fields.tensor("results", outputs.results, kByToken);
  fields.tensor("accumulators", outputs.accumulators, kByToken);
}

/// Python keeps only the results that the backward pass reads.
void saved(Fields& fields, LinearOutputs& outputs) {
  OptionalMatrices results;
  fields.tensor("results", results, kByToken);
  fields.tensor("accumulators", outputs.accumulators, kByToken);
  for (const std::optional<Matrix>& result : results) outputs.results.push_back(result.value_or(Matrix()));
}

void upstream(Fields& fields, OptionalMatrices& d_results) {
  fields.tensor("d_results", d_results, kByToken);
}

void gradients(Fields& fields, LinearGradients& d) {
  fields.tensor("d_x", d.x, kByToken);
  fields.tensor("d_weights", d.weights, kMatrix);
  fields.tensor("d_w_out", d.w_out, kMatrix);
  fields.tensor("d_operands", d.operands, kByToken);
  fields.tensor("spare", d.spare, kByToken);
}

/// A result with a value for each row may lack its last dimension of 1, as after `sum(-1)`. The list of
/// accumulators may end with the last one that is present.
void forward_into_tensors(const Context& context, const Linear& call, const LinearOutputs& given) {
  const std::vector<Extent>& extents = call.epilogue.results();
  if (given.accumulators.empty() && std::ranges::count(extents, Extent::PerRow) == 0)
    return forward(context, call, given);
  LinearOutputs outputs = given;
  outputs.accumulators.resize(call.weights.size());
  for (size_t i = 0; i < std::min(extents.size(), outputs.results.size()); ++i) {
    Matrix& result = outputs.results[i];
    if (extents[i] == Extent::PerRow)
      result = Matrix::row_major(result.data, result.dtype, result.rows * result.columns, 1);
  }
  forward(context, call, outputs);
}

/// Also refuses a backward pass that would be too large for a GPU, before the forward pass has run.
auto read_by_backward(const nb::dict& given, bool is_on_cpu) {
  const detail::Derivation& derivation = detail::derive_backward(read_struct<Linear, arguments>(given));
  detail::require_runnable({.device = is_on_cpu ? Device::Cpu : Device::Cuda}, derivation.backward);
  return std::tuple(derivation.saved_operands, derivation.saved_accumulators, derivation.saved_results);
}

void bind(nb::module_& module) {
  define("linear", forward_into_tensors, arguments, outputs);
  define("linear_backward", backward, arguments, saved, upstream, gradients);
  module.def("read_by_linear_backward", read_by_backward);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
