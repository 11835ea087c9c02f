#include "cuda/codegen.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "cuda/jit/compile.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::Graph;
using detail::Node;
using detail::Op;

namespace {

template <class Enum>
std::string enumerator(const char* type, std::initializer_list<const char*> names, Enum value) {
  return text(type, "::", names.begin()[static_cast<int>(value)]);
}

std::string literal(const abi::Access& access) {
  return text("{", enumerator("Extent", {"Number", "PerRow", "PerColumn", "Tile"}, access.extent), ", ",
              name_in_source(access.dtype), ", ", access.immediate, ", ", access.repeats_rows, ", ",
              access.repeats_columns, ", ", access.indexed, ", ",
              enumerator("Store", {"Overwrite", "Add", "IfNonZero"}, access.store), ", ", access.pass, ", ",
              access.quantized_rowwise, ", ", access.quantized_columnwise, ", ", access.is_only_quantized,
              "}");
}

std::string literal(const abi::Reduction& reduction) {
  return text("{", enumerator("Combine", {"Sum", "Max", "Min"}, reduction.combine), ", ",
              enumerator("Over", {"Row", "Column", "Head"}, reduction.over), ", ", reduction.pass, "}");
}

template <class Entry>
std::string table(const char* type, const char* name, const std::vector<Entry>& entries) {
  std::string rows;
  for (const Entry& entry : entries) rows += text("\n      ", literal(entry), ",");
  return text("  static constexpr int k", name, "s = ", entries.size(), ";\n  static constexpr abi::", type,
              " k", name, "[", abi::at_least_one(count_of(entries)), "] = {", rows, "};\n");
}

/// Writes the statements of `evaluate`. With a rotation, a value that varies along the row has a variable
/// for each side of a pair.
class Body {
 public:
  explicit Body(const Graph& graph)
      : graph_(graph), reductions_(graph.reductions()), has_two_points_(pairs_neighbours(graph)) {}

  [[nodiscard]] std::string write() const {
    const int sides = has_two_points_ ? 2 : sides_of(graph_);
    std::string body;
    for (int number = 0; number < graph_.size(); ++number) {
      const Node& node = graph_[number];
      for (int side = 0; side < sides && node.op == Op::Reduce; ++side) {
        body += text("    ", field(text("summand[", reduction_of(number), "]"), side), " = ",
                     variable(node.argument[0], side), ";\n");
      }
      for (int side = 0; side < (has_columns(node.extent) ? sides : 1); ++side) {
        body += text("    [[maybe_unused]] const float ", variable(number, side), " = ",
                     expression(number, side), ";\n");
      }
    }
    for (int i = 0; i < count_of(graph_.outputs); ++i) {
      for (int side = 0; side < sides; ++side) {
        body += text("    ", field(text("result[", i, "]"), side), " = ",
                     variable(graph_.outputs[i].node, side), ";\n");
      }
    }
    return body;
  }

 private:
  [[nodiscard]] std::string field(const std::string& name, int side) const {
    return has_two_points_ ? text(side == 0 ? "p." : "next.", name, "[0]") : text("p.", name, '[', side, ']');
  }

  [[nodiscard]] std::string variable(int node, int side) const {
    return text('v', node, side == 1 && has_columns(graph_[node].extent) ? "_partner" : "");
  }

  [[nodiscard]] int64_t reduction_of(int node) const {
    return std::find(reductions_.begin(), reductions_.end(), node) - reductions_.begin();
  }

  /// Writes a call of `function` with the given `arguments` and then the node's own.
  [[nodiscard]] std::string call(const std::string& function, const Node& node, int side,
                                 std::string arguments = "") const {
    for (const int argument : node.arguments())
      arguments += text(arguments.empty() ? "" : ", ", variable(argument, side));
    return text(function, '(', arguments, ')');
  }

  [[nodiscard]] std::string expression(int number, int side) const {
    const Node& node = graph_[number];
    switch (node.op) {
      case Op::Accumulator: return field(text("accumulator[", node.index, "]"), side);
      case Op::Operand: return field(text("operand[", node.index, "]"), side);
      case Op::Constant:
      case Op::Zero: return float_in_source(node.constant);
      case Op::RowIndex: return "p.row";
      case Op::ColumnIndex: return field("column", side);
      case Op::Reduce: return text("p.reduced[", reduction_of(number), "]");
      case Op::RotateHalf:
      case Op::RotatePairs: return text(side == 0 ? "-" : "", variable(node.argument[0], 1 - side));
      case Op::Integer: return call("abi::integer_function", node, side, text(node.index));
      case Op::Custom: return call(custom_in_source(graph_.customs[node.index], node.arity), node, side);
      default:
        return call(text("Math::", detail::kElementwiseOps[static_cast<int>(node.op)].name), node, side);
    }
  }

  const Graph& graph_;
  std::vector<int> reductions_;
  bool has_two_points_;
};

}  // namespace

int sides_of(const Graph& graph) { return graph.has(Op::RotateHalf) ? 2 : 1; }

int side_run_of(const Graph& graph) {
  return std::gcd(graph.head_size, graph.rotated_width()) / sides_of(graph);
}

bool pairs_neighbours(const Graph& graph) { return graph.has(Op::RotatePairs); }

std::string name_in_source(DType dtype) {
  return enumerator(
      "DType", {"Float32", "BFloat16", "Float16", "Int32", "Int64", "Bool", "Fp8", "MxFp8", "NvFp4"}, dtype);
}

std::string float_in_source(float value) {
  if (!std::isfinite(value))
    return text("__uint_as_float(0x", std::hex, std::bit_cast<uint32_t>(value), "U)");
  std::ostringstream digits;
  digits.imbue(std::locale::classic());
  digits.precision(std::numeric_limits<float>::max_digits10);
  digits << std::showpoint << value << 'F';
  return digits.str();
}

std::string custom_in_source(const CustomOp& op, int arity) {
  std::string parameters;
  for (int i = 0; i < arity; ++i) parameters += text(i > 0 ? ", " : "", "[[maybe_unused]] float ", "xyzw"[i]);
  return text("[](", parameters, ") { return static_cast<float>(", op.expression, "); }");
}

std::string program_struct(const std::string& name, const Graph& graph, const ProgramAccess& access,
                           Math math) {
  std::vector<abi::Reduction> reductions;
  for (const int node : graph.reductions()) {
    const int pass = access.reduction_passes.empty() ? 0 : access.reduction_passes.at(reductions.size());
    reductions.push_back({graph[node].combine, graph[node].over, pass});
  }
  return text("struct ", name, " {\n",                                                        //
              "  using Math = ", math == Math::Precise ? "PreciseMath" : "FastMath", ";\n",   //
              "  static constexpr int kAccumulators = ", graph.accumulators, ";\n",           //
              "  static constexpr int kHeadSize = ", graph.head_size, ";\n",                  //
              "  static constexpr int kSides = ", sides_of(graph), ";\n",                     //
              "  static constexpr int kRotatedWidth = ", graph.rotated_width(), ";\n",        //
              "  static constexpr bool kPairsNeighbours = ", pairs_neighbours(graph), ";\n",  //
              table("Access", "Operand", access.operands), table("Access", "Result", access.results),
              table("Reduction", "Reduction", reductions),  //
              "\n  template <class Point>\n  static STRETTO_DEVICE void evaluate(Point& p",
              pairs_neighbours(graph) ? ", Point& next" : "", ") {\n", Body(graph).write(), "  }\n};\n");
}

std::string join_source(const std::string& header, const std::vector<std::string>& parts, bool bit_exact) {
  std::string source = text(bit_exact ? kBitExactMarker : "", "#include <", header, ">\n\n",
                            "using namespace stretto;\nusing namespace stretto::device;\n");
  for (const std::string& part : parts) source += '\n' + part;
  return source;
}

}  // namespace stretto::cuda
