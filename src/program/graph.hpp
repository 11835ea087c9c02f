// A program as a list of nodes in topological order. It knows no device, size or dtype.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "program/ops.hpp"
#include "stretto/value.hpp"

namespace stretto::detail {

constexpr int kMaxArguments = 4;
constexpr int kMaxNodes = 2048;

/// Marks a maximum that is only subtracted to keep exp in range, so that its last bit does not matter.
constexpr int kOnlyAShift = 1;

struct Node {
  Op op = Op::Zero;
  /// Given for operands and upstream gradients, and inferred for other nodes.
  Extent extent = Extent::Number;
  int arity = 0;
  std::array<int, kMaxArguments> argument = {};
  /// The index of the accumulator, operand, upstream gradient, custom operation or integer function. For a
  /// reduction it is kOnlyAShift or 0, and for rotate-half see Op.
  int index = 0;
  float constant = 0;
  Combine combine = Combine::Sum;
  Over over = Over::Row;

  static Node of(Op op, std::initializer_list<int> arguments = {});
  static Node reduction(Combine combine, Over over, int argument);
  static Node constant_of(float value);

  [[nodiscard]] std::span<const int> arguments() const {
    return {argument.data(), static_cast<size_t>(arity)};
  }
  [[nodiscard]] bool reduces(Over range) const { return op == Op::Reduce && over == range; }
  [[nodiscard]] bool rotates() const { return op == Op::RotateHalf || op == Op::RotatePairs; }
};

/// A result of the program. If its extent is larger than its node's, the node is broadcast.
struct Output {
  int node;
  Extent extent;
  /// If set, the result is an integer, and `node` is its low word.
  std::optional<int> high_word = std::nullopt;
};

/// A use of `pick`. Its index is known only on the device, so a kernel must check its range.
struct Pick {
  int index;
  int value;
};

class Graph {
 public:
  /// Adds a node and returns its number. It returns an existing node instead if this one simplifies to it or
  /// duplicates it.
  int add(Node node);
  int add_accumulator();
  int add_operand(Extent extent);
  int add_custom(const CustomOp& op);
  void set_head_size(int size);

  /// Adds a node of another graph, with `arguments` from this one.
  int add_like(const Graph& source, Node node, std::span<const int> arguments);

  /// Copies all nodes of `source`, and returns each one's number in this graph. Where `replace(number)` has a
  /// value, that node is used instead, which is required for accumulators and operands.
  std::vector<int> append(const Graph& source, const std::function<std::optional<int>(int)>& replace);

  [[nodiscard]] const Node& operator[](int node) const { return nodes[node]; }
  [[nodiscard]] int size() const { return static_cast<int>(nodes.size()); }
  [[nodiscard]] bool has(Op op) const;
  /// How many first columns of a head rotate-half pairs among themselves. Usually that is all of them.
  [[nodiscard]] int rotated_width() const;
  /// The reduction nodes, in the order in which kernels number them.
  [[nodiscard]] std::vector<int> reductions() const;
  /// Marks the nodes that `roots` depend on, themselves included.
  [[nodiscard]] std::vector<bool> reachable_from(const std::vector<int>& roots) const;
  /// Marks the nodes that depend on one for which `is_source` holds, those included.
  [[nodiscard]] std::vector<bool> dependent_on(const std::function<bool(int)>& is_source) const;
  /// A string that is equal for two graphs exactly when the graphs are equal.
  [[nodiscard]] std::string key() const;

  std::string name;
  int accumulators = 0;
  std::vector<Extent> operands;
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  std::vector<CustomOp> customs;
  std::vector<Pick> picks;
  int head_size = 0;  // Zero without rotations or head reductions.
  /// No gradient will be derived from this graph, so `add` drops the gradients that the user wrote.
  bool is_final = false;

 private:
  std::optional<int> simplify(const Node& node);
  std::optional<int> simplify_reduction(const Node& node);
};

}  // namespace stretto::detail
