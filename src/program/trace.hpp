// Connects Values to the graph that the calling thread is building.
#pragma once

#include "program/graph.hpp"
#include "stretto/program.hpp"

namespace stretto::detail {

/// While a Trace exists, operations on Values add nodes to its graph. Traces may nest.
class Trace {
 public:
  explicit Trace(const std::string& name);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  static Graph& graph();
  static Value value(int node);
  static int node(Value value);
  static Extent extent(Value value) { return graph()[node(value)].extent; }
  static Value add(const Node& node) { return value(graph().add(node)); }
  static Value add(Op op, const Values& arguments = {});
  /// Adds a result, to whose `extent` the value is broadcast.
  static void add_output(Value value, Extent extent) { graph().outputs.push_back({node(value), extent}); }

 private:
  static Trace& current();

  Graph graph_;
  uint64_t id_;
  Trace* outer_;
};

/// 1 / x. Inside a GEMM it is much cheaper than a division, but flushes subnormal numbers to zero.
inline Value reciprocal(Value x) { return Trace::add(Op::Reciprocal, {x}); }

/// Applies rotate-half to the first `width` columns of each head, and separately to the rest. Both are even.
Value rotate_half_in_parts(Value x, int head_size, int width);

/// The maximum, detached from the gradient, to subtract before an exp.
Value amax_as_shift(Value x, Axis axis = Axis::row());

}  // namespace stretto::detail
