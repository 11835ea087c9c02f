#include "program/gradients.hpp"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "program/trace.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

Value zero() { return Trace::add(Op::Zero); }

Value through_reduction(const Node& node, Value result, Value gradient) {
  const Axis axis{node.over, Trace::graph().head_size};
  // A head's total is broadcast across the head, so its gradient must first be summed over the head.
  const Value total = node.over == Over::Head ? sum(gradient, axis) : gradient;
  if (node.combine == Combine::Sum) return total;
  const Value wins = Trace::value(node.argument[0]) == result;
  return wins * (total / sum(wins, axis));
}

Value through_custom(const Node& node, int position, Value gradient) {
  const CustomOp op = Trace::graph().customs[node.index];
  require(!op.derivatives.empty(), "a gradient has to flow through the custom operation \"", op.expression,
          "\", which has no derivative. Give it one, or detach its arguments.");
  Values arguments;
  for (const int argument : node.arguments()) arguments.push_back(Trace::value(argument));
  return gradient * custom(CustomOp{op.derivatives[position], {}}, arguments);
}

/// Instantiates a gradient that the user wrote, with `gradient` in place of its Op::Upstream placeholder.
Value with_upstream(const Node& node, Value gradient) {
  Graph& graph = Trace::graph();
  const int written = node.argument[2];
  const int upstream = node.argument[3];
  const std::vector<bool> is_needed = graph.reachable_from({written});
  std::vector<int> moved(graph.size());
  std::iota(moved.begin(), moved.end(), 0);
  moved[upstream] = Trace::node(gradient);
  for (int number = upstream + 1; number <= written; ++number) {
    if (!is_needed[number]) continue;
    Node copy = graph[number];
    for (int position = 0; position < copy.arity; ++position)
      copy.argument.at(position) = moved[copy.argument.at(position)];
    moved[number] = graph.add(copy);
  }
  return Trace::value(moved[written]);
}

/// The contribution of the node's gradient `g` to that of the argument at `position`, before any sum over
/// broadcast axes. Rules use the node's result rather than its argument where they can, because the result is
/// often saved anyway.
Value through(const Node& node, int position, Value result, Value g) {
  const Value x = Trace::value(node.argument[0]);
  const Value own = Trace::value(node.argument.at(position));
  const Value other = Trace::value(node.argument.at(position == 0 ? node.arity - 1 : 0));
  switch (node.op) {
    case Op::Neg: return -g;
    case Op::Abs: return g * ((x > 0) - (x < 0));
    case Op::Exp: return g * result;
    case Op::Exp2: return g * result * std::numbers::ln2;
    case Op::Expm1: return g * exp(x);
    case Op::Log: return g / x;
    case Op::Log2: return g * std::numbers::log2e / x;
    case Op::Log1p: return g / (1 + x);
    case Op::Sqrt: return g * 0.5 / result;
    case Op::Reciprocal: return -g * result * result;
    case Op::Rsqrt: return g * (-0.5 * result) * (result * result);
    case Op::Tanh: return g * (1 - result * result);
    case Op::Erf: return g * (2 * std::numbers::inv_sqrtpi * exp(-(x * x)));
    case Op::Sin: return g * cos(x);
    case Op::Cos: return -(g * sin(x));
    case Op::Sigmoid: return g * (result - result * result);
    case Op::Relu: return where(result <= 0, zero(), g);
    case Op::RoundBFloat16:
    case Op::RoundFloat16:
    case Op::Add: return g;
    case Op::Sub: return position == 0 ? g : -g;
    case Op::Mul: return g * other;
    case Op::Div: return position == 0 ? g / other : -(g * result / own);
    case Op::Pow:
      if (position == 0) return g * where(other == 0, 0, other * pow(x, other - 1));
      return g * where(x == 0 && own >= 0, 0, result * log(x));
    case Op::Maximum: return where(own < other, zero(), where(own == other, g * 0.5, g));
    case Op::Minimum: return where(own > other, zero(), where(own == other, g * 0.5, g));
    case Op::Where:
      if (position == 0) return zero();
      return position == 1 ? where(x, g, zero()) : where(x, zero(), g);
    case Op::RotateHalf:
    case Op::RotatePairs:
      return -Trace::add({.op = node.op, .arity = 1, .argument = {Trace::node(g)}, .index = node.index});
    case Op::Reduce: return through_reduction(node, result, g);
    case Op::Custom: return through_custom(node, position, g);
    case Op::WithGradient: return position == 0 ? g : with_upstream(node, g);
    case Op::Floor:
    case Op::Round:
    case Op::Integer:
    case Op::Load:
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal:
    case Op::NotEqual:
    case Op::Detach: return zero();
    default: throw std::logic_error("an operation has no rule for its gradient.");
  }
}

Value sum_to(Value gradient, Extent from, Extent to) {
  if (has_columns(from) && !has_columns(to)) gradient = sum(gradient, Axis::row());
  if (has_rows(from) && !has_rows(to)) gradient = sum(gradient, Axis::column());
  return gradient;
}

}  // namespace

Values gradients(const std::vector<Seed>& seeds, const Values& inputs) {
  const Graph& graph = Trace::graph();
  const Value nothing = zero();
  const int end = graph.size();
  const auto is_input = [&](int number) {
    return std::any_of(inputs.begin(), inputs.end(),
                       [&](Value input) { return Trace::node(input) == number; });
  };
  const std::vector<bool> matters = graph.dependent_on(is_input);

  Values total(end, nothing);
  const auto add_to = [&](int number, Value gradient, Extent extent) {
    total[number] = total[number] + sum_to(gradient, extent, graph[number].extent);
  };
  for (const Seed& seed : seeds) add_to(Trace::node(seed.value), seed.gradient, seed.extent);

  for (int number = end - 1; number >= 0; --number) {
    if (is_input(number) || Trace::node(total[number]) == Trace::node(nothing)) continue;
    const Node node = graph[number];  // A copy, because the graph grows in this loop.
    const bool is_written = node.op == Op::WithGradient;
    for (int position = 0; position < (is_written ? 2 : node.arity); ++position) {
      const int argument = node.argument.at(position);
      if (!matters[argument]) continue;
      // A gradient that the user wrote has its own extent, which may differ from that of the function's
      // result.
      const Extent extent = is_written && position == 1 ? graph[node.argument[2]].extent : node.extent;
      add_to(argument, through(node, position, Trace::value(number), total[number]), extent);
    }
  }

  Values found;
  for (const Value input : inputs) found.push_back(total[Trace::node(input)]);
  return found;
}

}  // namespace stretto::detail
