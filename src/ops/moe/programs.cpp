#include "ops/moe/programs.hpp"

#include <algorithm>
#include <limits>

#include "kernels/moe/routing.hpp"
#include "program/gradients.hpp"
#include "program/program_state.hpp"
#include "program/trace.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

// Marking padding in the score saves the backward epilogue the registers of a second operand.
constexpr double kPadding = std::numeric_limits<float>::lowest();

/// An activation need not be finite where padding evaluates it, and NaN times zero would reach a gradient.
Value without_padding(Value marked_score, Value value) { return where(marked_score != kPadding, value, 0); }

Values declare_operands(const Graph& activation) {
  Values operands;
  for (const Extent extent : activation.operands) operands.push_back(declare_operand(extent));
  return operands;
}

Value activate(const Graph& activation, const Values& inputs, const Values& operands) {
  const std::vector<int> moved = Trace::graph().append(activation, [&](int number) -> std::optional<int> {
    const Node& node = activation[number];
    if (node.op == Op::Accumulator) return Trace::node(inputs.at(node.index));
    return node.op == Op::Operand ? std::optional(Trace::node(operands[node.index])) : std::nullopt;
  });
  return Trace::value(moved[activation.outputs.front().node]);
}

Values trace_forward(const Graph& activation) {
  Values inputs;
  for (int i = 0; i < activation.accumulators; ++i) inputs.push_back(Accumulator());
  Values biases;
  for (int i = 0; i < activation.accumulators; ++i) biases.push_back(PerColumn());
  const Values operands = declare_operands(activation);
  for (int i = activation.accumulators - 1; i >= 0; --i) inputs[i] = inputs[i] + biases[i];
  Values results = {activate(activation, inputs, operands)};
  results.insert(results.end(), inputs.begin(), inputs.end());
  return results;
}

void trace_backward(const Graph& activation, GateUpForm form, const Flags& wanted) {
  const Accumulator product;
  const Values gate_up = form.declare_inputs();
  const PerRow score;
  const PerRow rest;
  Values operands = declare_operands(activation);
  Values inputs = gate_up;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!wanted.at(i)) continue;
    inputs.push_back(operands[i]);
    operands[i] = without_padding(score, operands[i]);
  }
  const Value hidden = activate(activation, gate_up, operands);
  const Values found = gradients({{hidden, score * product}}, inputs);

  // An input that the activation ignores has a constant gradient, which must still fill its result.
  const Value scored_hidden = score * hidden;
  Values d_gate_up;
  for (size_t i = 0; i < gate_up.size(); ++i) d_gate_up.push_back(without_padding(score, found[i]));
  for (const Value tile : form.as_tiles(d_gate_up)) Trace::add_output(tile, Extent::Tile);
  Trace::add_output(without_padding(score, scored_hidden), Extent::Tile);
  Trace::add_output(sum(product * hidden) + rest, Extent::PerRow);
  for (size_t i = gate_up.size(); i < inputs.size(); ++i)
    Trace::add_output(found[i], Trace::extent(inputs[i]));
}

void require_activation(const Graph& graph) {
  const auto spans_tokens = [](const Node& node) {
    return node.reduces(Over::Column) || node.op == Op::RowIndex || node.op == Op::RowCount;
  };
  require(
      std::none_of(graph.nodes.begin(), graph.nodes.end(), spans_tokens) && graph.picks.empty() &&
          std::none_of(graph.operands.begin(), graph.operands.end(), has_rows),
      "`activation` looks across tokens or at a token's position, but an expert sees its tokens one by one.");
}

}  // namespace

Value unless(Value error, Value value) {
  return where(error, std::numeric_limits<double>::quiet_NaN(), value);
}

const ActivationPrograms& activation_programs(const Program& activation, GateUpForm form) {
  static Memo<ActivationPrograms> programs;
  const Graph& graph = ProgramState::of(activation).graph();
  std::string key;
  add_to_key(key, &graph, form.layout, form.dtype);
  return programs.get(key, [&] {
    require_activation(graph);
    return ActivationPrograms{Program::build("experts_gate_up", [&] { return trace_forward(graph); }),
                              Program::build("experts_activation", [&] {
                                const Values inputs = form.declare_inputs();
                                return Values{activate(graph, inputs, declare_operands(graph))};
                              })};
  });
}

const Program& activation_backward(const Program& activation, GateUpForm form, const Flags& wanted) {
  static Memo<Program> programs;
  const Graph& graph = ProgramState::of(activation).graph();
  std::string key;
  add_to_key(key, &graph, form.layout, form.dtype);
  key.append(wanted.begin(), wanted.end());
  return programs.get(key, [&] {
    return ProgramState::build("experts_backward", [&] { trace_backward(graph, form, wanted); });
  });
}

const ExpertPrograms& expert_programs() {
  static const ExpertPrograms programs = {
      Program::trace("experts_scores",
                     [](PerRow route, PerRow score) {
                       return Values{where(route >= 0, score, kPadding), where(route >= 0, score, 0)};
                     }),
      Program::trace("experts_down", [](Accumulator product, PerColumn bias) { return product + bias; }),
      Program::trace("experts_interleaved",
                     [](Accumulator product, PerColumn bias) {
                       return Values{product + bias, product + bias};
                     }),
      Program::trace("experts_weight_gradient",
                     [](Accumulator product, Number error) { return unless(error, product); }),
      Program::trace("experts_dot_rows", [](Tile left, Tile right) { return sum(left * right); }),
      Program::trace("experts_norm",
                     [](Tile out, Tile gain, Number eps) { return rms_norm(out, eps) * gain; }),
      Program::trace("experts_norm_backward",
                     [](Tile out, Tile gain, Number eps, Tile dy, PerRow score) {
                       const Value normed = rms_norm(out, eps);
                       const Value d_out = gradients({{normed, score * dy * gain}}, {out})[0];
                       return Values{without_padding(score, d_out),
                                     without_padding(score, score * dy * normed), sum(dy * gain * normed)};
                     }),
      Program::trace("copy_column", [](PerRow values) { return values; })};
  return programs;
}

const Program& combine_program(int routes) {
  static Memo<Program> programs;
  return programs.get(text(routes), [routes] {
    return Program::trace("experts_combine", [routes](Tile so_far, Number error) {
      Value total = so_far;
      for (int route = 0; route < routes; ++route) {
        const Tile row;
        const PerRow place;
        const PerRow score;
        total = total + unless(place == abi::kBadRoute, where(place >= 0, score, 0)) * row;
      }
      return unless(error, total);
    });
  });
}

}  // namespace stretto::detail
