#include "program/program_state.hpp"

#include <algorithm>

#include "program/trace.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto {

using detail::Graph;
using detail::ProgramState;
using detail::Trace;

Program Program::build(const std::string& name, const std::function<Values()>& function) {
  return ProgramState::build(name, [&] {
    for (const Value result : function()) Trace::add_output(result, Trace::extent(result));
  });
}

int Program::accumulators() const { return state_->graph().accumulators; }
const std::vector<Extent>& Program::operands() const { return state_->graph().operands; }
const std::vector<Extent>& Program::results() const { return state_->result_extents(); }

namespace detail {

ProgramState::ProgramState(Graph graph) : graph_(std::move(graph)) {
  for (const Output& output : graph_.outputs) result_extents_.push_back(output.extent);
}

Program ProgramState::build(const std::string& name, const std::function<void()>& add_outputs) {
  const Trace trace(name);
  add_outputs();
  // Each binding is a kernel parameter, and the backward pass has about twice as many.
  constexpr int kMaxBindings = 128;
  const Graph& graph = Trace::graph();
  require(std::ranges::none_of(graph.nodes, [](const Node& node) { return node.op >= Op::ModInput; }),
          "program ", name, " has a parameter from stretto::mod. Trace it with Mod::trace.");
  const int bindings = graph.accumulators + count_of(graph.operands) + count_of(graph.outputs);
  require(bindings <= kMaxBindings, "program ", name, " has ", bindings,
          " products, operands and results, but may have ", kMaxBindings,
          ". Every Python number in an epilogue counts as an operand. Move part of it out of the epilogue.");
  return intern(std::move(Trace::graph()));
}

Program ProgramState::intern(Graph graph) {
  static Memo<ProgramState> states;
  return Program(&states.get(graph.key(), [&] { return ProgramState(std::move(graph)); }));
}

const KernelSequence& ProgramState::sequence(const Usage& usage, Accumulators accumulators) {
  std::string key(1, static_cast<char>(accumulators));
  for (const Presence presence : usage.operands) key += static_cast<char>(presence);
  for (const Presence presence : usage.results) key += static_cast<char>(presence);

  return sequences_.get(key, [&] {
    Graph used;
    used.name = graph_.name;
    used.is_final = true;
    const std::vector<int> moved = used.append(graph_, [&](int number) -> std::optional<int> {
      const Node& node = graph_[number];
      if (node.op == Op::Accumulator) return used.add_accumulator();
      if (node.op != Op::Operand) return std::nullopt;
      const Presence presence = usage.operands[node.index];
      const int operand = used.add_operand(presence == Presence::Number ? Extent::Number : node.extent);
      return presence == Presence::Absent ? used.add(Node::of(Op::Zero)) : operand;
    });
    std::vector<Slot> results;
    for (int i = 0; i < count_of(graph_.outputs); ++i) {
      if (usage.results[i] == Presence::Absent) continue;
      const auto [node, extent, high_word] = graph_.outputs[i];
      used.outputs.push_back({moved[node], extent});
      results.push_back({Slot::Kind::Result, i, high_word ? Word::Low : Word::None});
      if (!high_word) continue;
      used.outputs.push_back({moved[*high_word], extent});
      results.push_back({Slot::Kind::Result, i, Word::High});
    }
    return split(used, results, accumulators);
  });
}

}  // namespace detail
}  // namespace stretto
