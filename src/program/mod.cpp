#include "program/mod.hpp"

#include <algorithm>

#include "program/gradients.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

using abi::IntegerOp;

bool is_elementwise(Op op) { return static_cast<size_t>(op) < std::size(kElementwiseOps); }

void check_nodes(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    const bool is_known = is_elementwise(node.op) || node.op >= Op::WithGradient || node.op == Op::Operand ||
                          node.op == Op::Constant || node.op == Op::Zero || node.op == Op::Custom ||
                          node.op == Op::Integer;
    require(is_known && node.extent == Extent::Number, "the mod ", graph.name,
            " uses rows, columns or a reduction, but sees one score at a time. Use mod::Position and "
            "mod::Table.");
  }
}

/// The arguments that a node's step has. They leave out high words, and gradients that the user wrote.
std::vector<int> kept_arguments(const Node& node) {
  if (node.op == Op::WithGradient) return {node.argument[0]};
  if (node.op != Op::Integer) return {node.arguments().begin(), node.arguments().end()};
  if (node.arity == kMaxArguments) return {node.argument[0], node.argument[2]};
  return {node.argument[0]};
}

bool gives_integer(const ModStep& step, const std::vector<ModStep>& earlier) {
  switch (step.op) {
    case Op::Integer: return step.integer_op() < IntegerOp::Less;
    case Op::ModInput: return !step.is(ModInput::Score) && !step.is(ModInput::Gradient);
    case Op::Where: return earlier[step.argument[1]].is_integer;
    default: return step.op == Op::IndexNumber || step.op == Op::LoadInteger;
  }
}

/// Fills in the steps that `roots` need, and returns each node's step.
std::vector<int> lower(const Graph& graph, const std::vector<int>& roots, ModCode& code) {
  std::vector<bool> is_needed(graph.size());
  for (const int root : roots) is_needed[root] = true;
  for (int number = graph.size() - 1; number >= 0; --number) {
    if (!is_needed[number]) continue;
    for (const int argument : kept_arguments(graph[number])) is_needed[argument] = true;
  }
  code.customs = graph.customs;
  std::vector<int> step_of(graph.size());
  for (int number = 0; number < graph.size(); ++number) {
    if (!is_needed[number]) continue;
    ModStep step{graph[number]};
    step.arity = 0;
    step.argument = {};
    for (const int argument : kept_arguments(graph[number]))
      step.argument.at(step.arity++) = step_of[argument];
    if (step.op == Op::WithGradient || step.op == Op::Detach) {
      step_of[number] = step.argument[0];
      continue;
    }
    step.is_integer = gives_integer(step, code.steps);
    step_of[number] = count_of(code.steps);
    code.steps.push_back(step);
  }
  return step_of;
}

Value mod_input(ModInput input) { return Trace::add({.op = Op::ModInput, .index = static_cast<int>(input)}); }

}  // namespace

bool ModCode::reads(ModInput input) const {
  return std::ranges::any_of(steps, [input](const ModStep& step) { return step.is(input); });
}

ModState::ModState(Graph graph) : graph_(std::move(graph)) {
  const int result = graph_.outputs[0].node;
  code_.value = lower(graph_, {result}, code_)[result];
}

Mod ModState::build(const std::string& name, const std::function<void()>& add_output) {
  const Trace trace(name);
  add_output();
  Graph& graph = Trace::graph();
  require(graph.outputs.size() == 1 && !graph.outputs[0].high_word, "the mod ", name,
          " must return one value, which is no integer.");
  check_nodes(graph);
  static Memo<ModState> states;
  return Mod(&states.get(graph.key(), [&] { return ModState(std::move(graph)); }));
}

int ModState::count_of_kind(Op op) const {
  int count = 0;
  for (const Node& node : graph_.nodes) count = std::max(count, node.op == op ? node.index + 1 : 0);
  return count;
}

const ModCode& ModState::code_with_gradients(unsigned trained) {
  std::string key;
  add_to_key(key, trained);
  return with_gradients_.get(key, [&] {
    const Trace trace(graph_.name);
    Graph& graph = Trace::graph() = graph_;
    const int result = graph.outputs[0].node;
    Values inputs = {mod_score()};
    for (int number = 0; number < graph_.size(); ++number) {
      if (graph_[number].op == Op::Load && (trained >> graph_[number].index & 1) != 0)
        inputs.push_back(Trace::value(number));
    }
    const Values found =
        gradients({{Trace::value(result), mod_input(ModInput::Gradient), Extent::Number}}, inputs);

    ModCode code;
    std::vector<int> roots = {result, Trace::node(found[0])};
    for (size_t i = 1; i < inputs.size(); ++i) {
      const LoadGradient nodes{Trace::node(inputs[i]), Trace::node(found[i])};
      if (graph[nodes.gradient].op == Op::Zero) continue;
      code.grad_loads.push_back(nodes);
      roots.insert(roots.end(), {nodes.load, nodes.gradient});
    }
    const std::vector<int> step_of = lower(graph, roots, code);
    code.value = step_of[result];
    code.grad_score = step_of[roots[1]];
    for (LoadGradient& each : code.grad_loads) each = {step_of[each.load], step_of[each.gradient]};
    return code;
  });
}

Value mod_score() { return mod_input(ModInput::Score); }

Integer mod_position(ModInput input) {
  const Value whole = mod_input(input);
  return {whole, whole};
}

Integer mod_index_number() {
  const auto earlier = std::ranges::count(Trace::graph().nodes, Op::IndexNumber, &Node::op);
  const Value whole = Trace::add({.op = Op::IndexNumber, .index = static_cast<int>(earlier)});
  return {whole, whole};
}

Value mod_load(Op op, int table, const std::vector<Integer>& indices) {
  require(table >= 0 && indices.size() <= kMaxArguments, "table ", table, " of the mod ", Trace::graph().name,
          " is read with ", indices.size(), " indices, but a table has at most ", kMaxArguments,
          " dimensions.");
  Trace::add({.op = Op::Table, .index = table});
  Node node{.op = op, .index = table};
  for (const Integer& index : indices) node.argument.at(node.arity++) = Trace::node(index.low);
  return Trace::add(node);
}

}  // namespace stretto::detail
