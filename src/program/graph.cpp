#include "program/graph.hpp"

#include <algorithm>
#include <bit>

#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

/// Constants compare by their bits, which keeps -0 apart from 0 and lets NaN equal itself.
bool same(const Node& left, const Node& right) {
  return left.op == right.op && left.argument == right.argument && left.arity == right.arity &&
         left.index == right.index && left.combine == right.combine && left.over == right.over &&
         std::bit_cast<uint32_t>(left.constant) == std::bit_cast<uint32_t>(right.constant);
}

Extent extent_of(const Graph& graph, const Node& node) {
  Extent broadcast = Extent::Number;
  for (const int argument : node.arguments()) broadcast = broadcast | graph[argument].extent;
  if (node.reduces(Over::Row)) return has_rows(broadcast) ? Extent::PerRow : Extent::Number;
  if (node.reduces(Over::Column)) return has_columns(broadcast) ? Extent::PerColumn : Extent::Number;
  switch (node.op) {
    case Op::Operand:
    case Op::Upstream: return node.extent;
    case Op::WithGradient: return graph[node.argument[0]].extent;
    case Op::RowIndex: return Extent::PerRow;
    case Op::ColumnIndex: return Extent::PerColumn;
    case Op::Accumulator:
    case Op::RotateHalf:
    case Op::RotatePairs:
    case Op::Reduce: return Extent::Tile;
    default: return broadcast;
  }
}

}  // namespace

Node Node::of(Op op, std::initializer_list<int> arguments) {
  Node node{.op = op, .arity = count_of(arguments)};
  std::copy(arguments.begin(), arguments.end(), node.argument.begin());
  return node;
}

Node Node::reduction(Combine combine, Over over, int argument) {
  return {.op = Op::Reduce, .arity = 1, .argument = {argument}, .combine = combine, .over = over};
}

Node Node::constant_of(float value) { return {.op = Op::Constant, .constant = value}; }

int Graph::add(Node node) {
  if (const std::optional<int> simpler = simplify(node)) return *simpler;
  // A duplicate can only come after the node's arguments, so in a long chain the search is short.
  const auto first = nodes.begin() + *std::max_element(node.argument.begin(), node.argument.end());
  const auto duplicate =
      std::find_if(first, nodes.end(), [&](const Node& other) { return same(node, other); });
  if (duplicate != nodes.end()) return static_cast<int>(duplicate - nodes.begin());
  require(size() < kMaxNodes, "program ", name, " has more than ", kMaxNodes,
          " operations, counting those of its gradients. Move part of it out of the epilogue.");
  const auto pairs_otherwise = [&](const Node& other) {
    return other.rotates() && (other.op != node.op || other.index != node.index);
  };
  require(!node.rotates() || std::none_of(nodes.begin(), nodes.end(), pairs_otherwise), "program ", name,
          " pairs a head's columns in two ways, but a program may have only one. Make two calls.");
  node.extent = extent_of(*this, node);
  nodes.push_back(node);
  return size() - 1;
}

std::optional<int> Graph::simplify(const Node& node) {
  const auto is_zero = [&](int position) { return nodes[node.argument[position]].op == Op::Zero; };
  const auto is_one = [&](int position) {
    const Node& argument = nodes[node.argument[position]];
    return argument.op == Op::Constant && argument.constant == 1;
  };
  const int first = node.argument[0];
  const int second = node.argument[1];
  switch (node.op) {
    case Op::Add:
      if (is_zero(0)) return second;
      if (is_zero(1)) return first;
      break;
    case Op::Sub:
      if (is_zero(1)) return first;
      if (is_zero(0)) return add(Node::of(Op::Neg, {second}));
      break;
    case Op::Mul:
      if (is_zero(0) || is_one(1)) return first;
      if (is_zero(1) || is_one(0)) return second;
      break;
    case Op::Where:
      if (is_zero(0)) return node.argument[2];
      if (is_zero(1) && is_zero(2)) return second;
      break;
    case Op::WithGradient:
      if (is_final) return first;
      break;
    case Op::Neg:
    case Op::Div:
    case Op::RotateHalf:
    case Op::RotatePairs:
    case Op::LowWord:
    case Op::HighWord:
      if (is_zero(0)) return first;
      break;
    case Op::Reduce: return simplify_reduction(node);
    default: break;
  }
  return std::nullopt;
}

/// Removes a reduction of a value that is constant along the reduced axis, so that kernels never meet one.
std::optional<int> Graph::simplify_reduction(const Node& node) {
  const int argument = node.argument[0];
  const Extent extent = nodes[argument].extent;
  if (node.over == Over::Column ? has_rows(extent) : has_columns(extent)) return std::nullopt;
  if (node.combine != Combine::Sum) return argument;
  const Node count = node.over == Over::Head
                         ? Node::constant_of(static_cast<float>(head_size))
                         : Node::of(node.over == Over::Row ? Op::ColumnCount : Op::RowCount);
  return add(Node::of(Op::Mul, {argument, add(count)}));
}

int Graph::add_accumulator() { return add({.op = Op::Accumulator, .index = accumulators++}); }

int Graph::add_operand(Extent extent) {
  operands.push_back(extent);
  return add({.op = Op::Operand, .extent = extent, .index = count_of(operands) - 1});
}

int Graph::add_custom(const CustomOp& op) {
  const auto duplicate = std::find(customs.begin(), customs.end(), op);
  if (duplicate != customs.end()) return static_cast<int>(duplicate - customs.begin());
  customs.push_back(op);
  return count_of(customs) - 1;
}

void Graph::set_head_size(int size) {
  require(size > 0, "head_size is ", size, ", but must be positive.");
  require(head_size == 0 || head_size == size, "program ", name, " uses the head sizes ", head_size, " and ",
          size, ", but a program may have only one. Make two calls.");
  head_size = size;
}

int Graph::add_like(const Graph& source, Node node, std::span<const int> arguments) {
  std::copy(arguments.begin(), arguments.end(), node.argument.begin());
  if (node.op == Op::Custom) node.index = add_custom(source.customs[node.index]);
  if (node.rotates() || node.reduces(Over::Head)) set_head_size(source.head_size);
  return add(node);
}

std::vector<int> Graph::append(const Graph& source, const std::function<std::optional<int>(int)>& replace) {
  std::vector<int> moved;
  for (int number = 0; number < source.size(); ++number) {
    std::vector<int> arguments;
    for (const int argument : source[number].arguments()) arguments.push_back(moved[argument]);
    const std::optional<int> replacement = replace(number);
    moved.push_back(replacement ? *replacement : add_like(source, source[number], arguments));
  }
  return moved;
}

bool Graph::has(Op op) const {
  return std::any_of(nodes.begin(), nodes.end(), [op](const Node& node) { return node.op == op; });
}

int Graph::rotated_width() const {
  const auto found = std::find_if(nodes.begin(), nodes.end(), std::mem_fn(&Node::rotates));
  return found != nodes.end() && found->index > 0 ? found->index : head_size;
}

std::vector<int> Graph::reductions() const {
  std::vector<int> found;
  for (int node = 0; node < size(); ++node) {
    if (nodes[node].op == Op::Reduce) found.push_back(node);
  }
  return found;
}

std::vector<bool> Graph::reachable_from(const std::vector<int>& roots) const {
  std::vector<bool> reached(nodes.size());
  for (const int root : roots) reached[root] = true;
  for (int number = size() - 1; number >= 0; --number) {
    if (!reached[number]) continue;
    for (const int argument : nodes[number].arguments()) reached[argument] = true;
  }
  return reached;
}

std::vector<bool> Graph::dependent_on(const std::function<bool(int)>& is_source) const {
  std::vector<bool> depends(nodes.size());
  for (int number = 0; number < size(); ++number) {
    const std::span<const int> arguments = nodes[number].arguments();
    depends[number] = is_source(number) || std::any_of(arguments.begin(), arguments.end(),
                                                       [&](int argument) { return depends[argument]; });
  }
  return depends;
}

std::string Graph::key() const {
  std::string key = name + '\0';
  add_to_key(key, head_size, size(), count_of(outputs));
  for (const Node& node : nodes) {
    add_to_key(key, node.op, node.extent, node.arity, node.index, node.constant, node.combine, node.over);
    for (const int argument : node.arguments()) add_to_key(key, argument);
  }
  for (const Output& output : outputs)
    add_to_key(key, output.node, output.extent, output.high_word.value_or(-1));
  for (const CustomOp& custom : customs) {
    key += custom.expression + '\n';
    for (const std::string& derivative : custom.derivatives) key += derivative + '\t';
  }
  return key;
}

}  // namespace stretto::detail
