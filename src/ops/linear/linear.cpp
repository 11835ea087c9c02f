#include "ops/linear/linear.hpp"

#include <algorithm>

#include "engine/fault.hpp"
#include "engine/precision.hpp"
#include "ops/arguments.hpp"
#include "ops/outputs.hpp"
#include "program/program_state.hpp"
#include "support/arithmetic.hpp"

namespace stretto {
namespace detail {
namespace {

using OptionalMatrices = std::vector<std::optional<Matrix>>;

/// A list that may be left empty, with a default entry for each of `count` things in that case.
template <class Entry>
std::vector<Entry> one_for_each(const char* name, std::vector<Entry> list, size_t count) {
  require(list.empty() || list.size() == count, "`", name, "` has ", list.size(),
          " entries, but must have none or ", count, ".");
  list.resize(count);
  return list;
}

Flags presence_of(const OptionalMatrices& matrices) {
  Flags present;
  for (const std::optional<Matrix>& matrix : matrices) present.push_back(matrix.has_value());
  return present;
}

bool any_present(const OptionalMatrices& matrices) {
  return std::any_of(matrices.begin(), matrices.end(), [](const auto& matrix) { return matrix.has_value(); });
}

template <class Entry, class... Lists>
std::vector<Entry> joined(const Lists&... lists) {
  std::vector<Entry> all;
  all.reserve((lists.size() + ...));
  (all.insert(all.end(), lists.begin(), lists.end()), ...);
  return all;
}

/// Returns the operand that a result merely copies, if there is one. After a bias or a residual, an
/// accumulator's gradient is such a copy of the upstream gradient.
std::optional<Matrix> copied_operand(const Program& program, int result,
                                     const std::vector<Operand>& operands) {
  const Graph& graph = ProgramState::of(program).graph();
  const Node& node = graph[graph.outputs[result].node];
  if (node.op != Op::Operand || node.extent != Extent::Tile || operands[node.index].repeats)
    return std::nullopt;
  return operands[node.index].matrix;
}

/// Finds the gradient of an operand that repeats. The backward program writes one for each repeat into
/// scratch memory, and a second kernel sums those.
class RepeatedGradient {
 public:
  RepeatedGradient(Engine& engine, const Matrix& gradient, Extent extent, Shape shape)
      : gradient_(gradient),
        full_{has_rows(extent) ? shape.rows : 1, has_columns(extent) ? shape.columns : 1},
        repeats_(engine.allocate(DType::Float32, full_.rows * full_.columns, 1)) {}

  [[nodiscard]] Matrix each_repeat() const {
    return Matrix::row_major(repeats_.data, DType::Float32, full_.rows, full_.columns);
  }

  void add_up(Engine& engine) const {
    static const Program program =
        Program::trace("sum_of_repeats", [](Tile repeats) { return sum(repeats, Axis::column()); });
    const int64_t size = gradient_.rows * gradient_.columns;
    const Matrix repeats =
        Matrix::row_major(repeats_.data, DType::Float32, size > 0 ? repeats_.rows / size : 0, size);
    const Matrix total = Matrix::row_major(gradient_.data, gradient_.dtype, 1, size);
    for (int64_t first = 0; first < size; first += kMaxSize) {
      const int64_t count = std::min(size - first, kMaxSize);
      engine.run(program, Shape{repeats.rows, count}, {repeats.column_range(first, count)},
                 {total.column_range(first, count)});
    }
  }

 private:
  Matrix gradient_;  // Contiguous.
  Shape full_;
  Buffer repeats_;
};

OwnedProduct rounded_product(Quantizer& quantizer, const QuantizedCopies& a,
                             const std::vector<Matrix>& weights) {
  OwnedProduct product;
  product.add(quantizer, quantizer.complete(a, {.rowwise = true}).rowwise.value(), weights);
  return product;
}

/// Says which quantized copies of an accumulator's gradient the wanted gradients will read.
Uses uses_for(const LinearGradients& gradients, int accumulator) {
  return {.rowwise = gradients.x.has_value(), .columnwise = gradients.weights[accumulator].has_value()};
}

void multiply_back(Engine& engine, const Linear& call,
                   const std::vector<QuantizedCopies>& accumulator_gradients,
                   const LinearGradients& gradients) {
  Quantizer quantizer(engine, call.precision);
  const QuantizedCopies x =
      quantizer.complete({Buffer{call.x}}, {.columnwise = any_present(gradients.weights)});
  OwnedProduct into_x;
  for (int i = 0; i < count_of(accumulator_gradients); ++i) {
    const QuantizedCopies dz = quantizer.complete(accumulator_gradients[i], uses_for(gradients, i));
    if (gradients.x) into_x.add(quantizer, dz.rowwise.value(), {call.weights[i].transposed()});
    if (const auto& weight = gradients.weights[i])
      engine.matmul(dz.columnwise.value().transposed(), x.columnwise.value().transposed(), *weight);
  }
  if (gradients.x) engine.matmul(into_x, *gradients.x);
}

bool is_trained(const Linear& call) {
  return call.trains_x_or_weights || call.trains_w_out ||
         std::find(call.trains_operands.begin(), call.trains_operands.end(), true) !=
             call.trains_operands.end();
}

/// The engine checks the sizes of the operands and the results when it runs the epilogue.
void check_arguments(const Linear& call) {
  const Program& epilogue = call.epilogue;
  require(epilogue.accumulators() > 0 && count_of(call.weights) == epilogue.accumulators() &&
              call.operands.size() == epilogue.operands().size(),
          "The epilogue has ", epilogue.accumulators(), " accumulator(s) and ", epilogue.operands().size(),
          " operand(s), but there are ", call.weights.size(), " `weights` and ", call.operands.size(),
          " `operands`. Give one for each, and at least one weight.");
  require_floating("x", call.x);
  require_precision(call.precision, is_trained(call));
  const auto check_weight = [&](const char* name, const Matrix& weight, Shape shape) {
    if (!is_quantized(weight.dtype))
      return require_weight(name, weight, call.x.dtype, shape.columns, shape.rows);
    require_shape(name, weight, shape.rows, shape.columns);
  };
  const int64_t columns = call.weights.front().rows;
  for (const Matrix& weight : call.weights) check_weight("weights", weight, {columns, call.x.columns});
  if (!call.w_out) return;
  check_weight("w_out", *call.w_out, {call.w_out->rows, columns});
  require(epilogue.results().size() == 1 && epilogue.results().front() == Extent::Tile,
          "With `w_out`, the epilogue must have one result with a value for each element.");
}

OutputShape result_shape(const Linear& call, size_t index) {
  const Extent extent = call.epilogue.results()[index];
  const DType dtype = !call.result_dtypes.empty() ? call.result_dtypes[index]
                      : extent == Extent::Tile    ? call.x.dtype
                                                  : DType::Float32;
  const int64_t columns = call.w_out.value_or(call.weights.front()).rows;
  return {dtype, has_rows(extent) ? kTokens : 1, has_columns(extent) ? columns : 1};
}

Flags reusable_results(const Linear& call) {
  const size_t count = call.epilogue.results().size();
  require(call.result_dtypes.empty() || call.result_dtypes.size() == count, "`result_dtypes` has ",
          call.result_dtypes.size(), " entries, but must have none or ", count, ".");
  Flags reusable = one_for_each("inexact_results", call.inexact_results, count);
  for (size_t i = 0; i < count; ++i) {
    const DType dtype = result_shape(call, i).dtype;
    reusable[i] = !reusable[i] && !call.w_out && call.epilogue.results()[i] == Extent::Tile &&
                  (dtype == call.x.dtype || dtype == DType::Float32);
  }
  return reusable;
}

/// The operands of the backward program. Matrices that it does not read are left out, so that it is the same
/// kernel whether or not the caller has kept them.
std::vector<Operand> backward_operands(const Linear& call, const Derivation& derivation,
                                       const LinearOutputs& outputs, const OptionalMatrices& d_results) {
  std::vector<Operand> operands = call.operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!derivation.saved_operands[i]) operands[i].matrix.reset();
  }
  const OptionalMatrices accumulators =
      one_for_each("accumulators", outputs.accumulators, call.weights.size());
  for (size_t i = 0; i < accumulators.size(); ++i) {
    const bool is_read = derivation.saved_accumulators[i];
    require(
        accumulators[i] || !is_read, "These gradients need accumulator ", i, ", which the forward pass did ",
        "not keep. Set `trains_x_or_weights`, `trains_operands` and `trains_w_out` for all that are wanted.");
    operands.emplace_back(is_read ? accumulators[i] : std::nullopt);
  }
  for (size_t i = 0; i < d_results.size(); ++i) {
    const bool is_read = derivation.saved_results[i];
    const DType dtype = outputs.results[i].dtype;
    require(!is_read || dtype == result_shape(call, i).dtype || dtype == DType::Float32, "Result ", i, " is ",
            dtype, ", but the backward pass reads it as if it were exact. Set `result_dtypes` to match.");
    operands.emplace_back(is_read ? std::optional(outputs.results[i]) : std::nullopt);
  }
  for (const std::optional<Matrix>& gradient : d_results)
    operands.emplace_back(call.w_out ? std::nullopt : gradient);
  return operands;
}

/// Whether RepeatedGradient can sum over the repeats. It needs each one whole, and contiguous in memory.
bool has_whole_repeats(const Matrix& operand, Extent extent, Shape shape) {
  const int64_t rows = has_rows(extent) ? shape.rows : 1;
  const int64_t columns = has_columns(extent) ? shape.columns : 1;
  if (rows == 0 || columns == 0) return true;
  return operand.rows > 0 && rows % operand.rows == 0 && operand.columns > 0 &&
         (operand.rows == 1 ? columns % operand.columns == 0 : columns == operand.columns);
}

/// Whether the backward program is one kernel, in which an element is read only for its own place's results.
bool can_run_in_place(const Linear& call) {
  const Graph& graph = ProgramState::of(call.epilogue).graph();
  return !call.precision && graph.head_size == 0 && graph.picks.empty() && !graph.has(Op::Reduce) &&
         !graph.has(Op::WithGradient);
}

/// Checks the gradients, and returns them with an entry for each weight and operand.
LinearGradients checked_gradients(const Linear& call, const OptionalMatrices& d_results,
                                  LinearGradients gradients) {
  require_precision(call.precision, true);
  require(d_results.size() == call.epilogue.results().size() && (!call.w_out || d_results.front()),
          "`d_results` must have an entry for each of the ", call.epilogue.results().size(),
          " result(s), and with `w_out` it must be present.");
  if (call.w_out) require_upstream("results", d_results.front(), {call.x.rows, call.w_out->rows});
  gradients.weights = one_for_each("gradients.weights", std::move(gradients.weights), call.weights.size());
  gradients.operands =
      one_for_each("gradients.operands", std::move(gradients.operands), call.operands.size());
  gradients.spare = one_for_each("gradients.spare", std::move(gradients.spare), call.weights.size());
  for (const std::optional<Matrix>& spare : gradients.spare) {
    require_shape("`gradients.spare`", spare, call.x.rows, call.weights.front().rows);
    require_dtype(!spare || spare->dtype == call.x.dtype, "`gradients.spare` must have the dtype of x.");
  }
  require_gradient("x", gradients.x, call.x);
  require_gradient("w_out", gradients.w_out, call.w_out);
  for (size_t i = 0; i < call.weights.size(); ++i)
    require_gradient("weights", gradients.weights[i], call.weights[i]);
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const std::optional<Matrix>& gradient = gradients.operands[i];
    require(!gradient || !call.operands[i].indices, "Operand ", i, " is gathered, so it has no gradient.");
    // An operand whose values this pass does not read may have been left out.
    require_gradient("operands", gradient, call.operands[i].matrix ? call.operands[i].matrix : gradient);
    if (!gradient || !call.operands[i].repeats) continue;
    require(
        has_whole_repeats(*gradient, call.epilogue.operands()[i], {call.x.rows, call.weights.front().rows}),
        "Operand ", i, " is ", gradient->rows, " x ", gradient->columns,
        " and repeats. For a gradient its rows must divide M, and it must have one row or all N columns.");
  }
  return gradients;
}

}  // namespace

const Derivation& derive_backward(const Linear& call) {
  check_arguments(call);
  return derive(call.epilogue, {call.trains_x_or_weights,
                                one_for_each("trains_operands", call.trains_operands, call.operands.size()),
                                reusable_results(call), call.w_out.has_value(), call.trains_w_out});
}

Values declare_parameters(int accumulators, const std::vector<Operand>& operands) {
  Values parameters;
  for (int i = 0; i < accumulators; ++i) parameters.push_back(declare_accumulator());
  for (const Operand& operand : operands) {
    // Any size but 1 claims the axis, so that a wrong one is refused rather than broadcast.
    const Matrix matrix = operand.matrix.value_or(Matrix{.rows = 1, .columns = 1});
    const bool rows = matrix.rows != 1 || operand.indices;
    const bool columns = matrix.columns != 1;
    parameters.push_back(declare_operand((rows ? Extent::PerRow : Extent::Number) |
                                         (columns ? Extent::PerColumn : Extent::Number)));
  }
  return parameters;
}

}  // namespace detail

using namespace detail;  // NOLINT(google-build-using-namespace): the public functions are written with it.

Program no_epilogue() {
  static const Program program = Program::trace("epilogue", [](Accumulator product) { return product; });
  return program;
}

LinearOutputs allocate_outputs(const Linear& call, const Allocator& allocate) {
  check_arguments(call);
  const OutputList list(call.x.rows, allocate);
  LinearOutputs outputs{std::vector<Matrix>(reusable_results(call).size()),
                        OptionalMatrices(call.weights.size())};
  for (int i = 0; i < count_of(outputs.results); ++i)
    list.result("results", outputs.results[i], result_shape(call, i), i);
  if (!is_trained(call)) return outputs;
  const Flags& is_read = derive_backward(call).saved_accumulators;
  for (int i = 0; i < count_of(call.weights); ++i)
    list.saved("accumulators", outputs.accumulators[i], is_read[i],
               {call.x.dtype, kTokens, call.weights[i].rows}, i);
  return outputs;
}

void forward(const Context& context, const Linear& call, const LinearOutputs& outputs) {
  check_arguments(call);
  const std::vector<Matrix>& results = outputs.results;
  const OptionalMatrices saved_accumulators =
      one_for_each("accumulators", outputs.accumulators, call.weights.size());
  require(results.size() == call.epilogue.results().size(), "The epilogue has ",
          call.epilogue.results().size(), " result(s), but there are ", results.size(),
          " outputs. Call allocate_outputs with the same arguments.");
  Engine engine(context);
  const Graph& graph = ProgramState::of(call.epilogue).graph();
  Quantizer quantizer(engine, call.precision);
  const OwnedProduct inner = rounded_product(quantizer, {Buffer{call.x}}, call.weights);
  const QuantizedCopies hidden = quantizer.allocate(call.x.dtype, {call.x.rows, call.weights.at(0).rows},
                                                    {.rowwise = call.w_out.has_value()});
  const std::vector<Result> targets = call.w_out ? std::vector{hidden.as_result()} : joined<Result>(results);

  if (graph.size() == 1 && targets.size() == 1 && targets[0].matrix && !any_present(saved_accumulators)) {
    engine.matmul(inner, *targets[0].matrix);
  } else {
    const std::array<Result, 2> fault = graph.picks.empty()
                                            ? std::array<Result, 2>{std::nullopt, std::nullopt}
                                            : results_for(index_fault(context), call.x.rows);
    engine.run(forward_program(call.epilogue), inner, call.operands,
               joined<Result>(targets, saved_accumulators, fault));
    if (!graph.picks.empty()) throw_cpu_fault();
  }
  if (call.w_out) engine.matmul(rounded_product(quantizer, hidden, {*call.w_out}), results.at(0));
}

void backward(const Context& context, const Linear& call, const LinearOutputs& outputs,
              const OptionalMatrices& d_results, const LinearGradients& gradients) {
  check_arguments(call);
  const LinearGradients d = checked_gradients(call, d_results, gradients);
  const DType dtype = call.x.dtype;
  const Shape shape{call.x.rows, call.weights.front().rows};
  const bool through_gemm = d.x || any_present(d.weights);
  require(outputs.results.size() == d_results.size(), "There are ", outputs.results.size(), " outputs for ",
          d_results.size(), " result(s). Pass those of the forward pass.");
  const Derivation& derivation =
      derive(call.epilogue, {through_gemm, presence_of(d.operands), reusable_results(call),
                             call.w_out.has_value(), d.w_out.has_value()});
  const Program& backward = derivation.backward;
  const std::vector<Operand> operands = backward_operands(call, derivation, outputs, d_results);

  Engine engine(context);
  std::vector<Result> results(backward.results().size(), std::nullopt);
  Quantizer quantizer(engine, call.precision);
  std::vector<QuantizedCopies> accumulator_gradients;
  for (int i = 0; through_gemm && i < count_of(call.weights); ++i) {
    const std::optional<Matrix> at_hand = copied_operand(backward, i, operands);
    if (at_hand) {
      accumulator_gradients.push_back({engine.packed(dtype, *at_hand)});
      continue;
    }
    const std::optional<Matrix>& spare = d.spare[i];
    accumulator_gradients.push_back(spare && can_run_in_place(call)
                                        ? QuantizedCopies{Buffer{*spare}}
                                        : quantizer.allocate(dtype, shape, uses_for(d, i)));
    results[i] = accumulator_gradients.back().as_result();
  }
  std::vector<RepeatedGradient> repeated;
  for (int i = 0; i < count_of(call.operands); ++i) {
    std::optional<Matrix> target = d.operands[i];
    if (target && call.operands[i].repeats) {
      target = repeated.emplace_back(engine, *target, call.epilogue.operands()[i], shape).each_repeat();
    }
    results[call.weights.size() + i] = target;
  }

  if (call.w_out) {
    const Uses for_w_out{.columnwise = d.w_out.has_value()};
    const QuantizedCopies dy = quantizer.complete({engine.packed(dtype, d_results.front().value())},
                                                  for_w_out | Uses{.rowwise = true});
    const QuantizedCopies hidden = quantizer.allocate(dtype, shape, for_w_out);
    if (d.w_out) results.back() = hidden.as_result();
    engine.run(backward, rounded_product(quantizer, dy, {call.w_out->transposed()}), operands, results);
    if (d.w_out)
      engine.matmul(dy.columnwise.value().transposed(), hidden.columnwise.value().transposed(), *d.w_out);
  } else {
    engine.run(backward, shape, operands, results);
  }
  for (const RepeatedGradient& gradient : repeated) gradient.add_up(engine);
  multiply_back(engine, call, accumulator_gradients, d);
}

}  // namespace stretto
