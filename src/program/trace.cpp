#include "program/trace.hpp"

#include <algorithm>
#include <atomic>

#include "program/user_text.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

thread_local Trace* innermost = nullptr;
std::atomic<uint64_t> traces_started = 0;

}  // namespace

Trace::Trace(const std::string& name) : id_(++traces_started), outer_(innermost) {
  require_name(name);
  graph_.name = name;
  innermost = this;
}

Trace::~Trace() { innermost = outer_; }

Trace& Trace::current() {
  require(innermost != nullptr,
          "a stretto::Value was used while no program is being traced. Use it in the function ",
          "that is given to Program::trace.");
  return *innermost;
}

Graph& Trace::graph() { return current().graph_; }

Value Trace::value(int node) { return {node, current().id_}; }

int Trace::node(Value value) {
  require(value.trace_ == current().id_, "a stretto::Value of another program was used in ", graph().name,
          ". Pass it as an operand instead.");
  return value.node_;
}

Value Trace::add(Op op, const Values& arguments) {
  Node added{.op = op, .arity = count_of(arguments)};
  std::transform(arguments.begin(), arguments.end(), added.argument.begin(), node);
  return add(added);
}

Value declare_accumulator() { return Trace::value(Trace::graph().add_accumulator()); }

Value declare_operand(Extent extent) { return Trace::value(Trace::graph().add_operand(extent)); }

}  // namespace stretto::detail
