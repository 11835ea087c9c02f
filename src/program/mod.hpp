// The state behind a Mod, and the typed steps that devices evaluate. It knows no device or size.
#pragma once

#include "kernels/common/integers.hpp"
#include "program/integer.hpp"
#include "program/trace.hpp"
#include "stretto/attention_mods.hpp"
#include "support/memo.hpp"

namespace stretto::detail {

/// A node whose arguments are earlier steps. An integer is one step here, so a function of two integers has
/// two arguments.
struct ModStep : Node {
  bool is_integer = false;

  [[nodiscard]] bool is(abi::IntegerOp function) const {
    return op == Op::Integer && integer_op() == function;
  }
  [[nodiscard]] bool is(ModInput input) const {
    return op == Op::ModInput && index == static_cast<int>(input);
  }
  [[nodiscard]] abi::IntegerOp integer_op() const { return static_cast<abi::IntegerOp>(index / 2); }
  [[nodiscard]] bool loads() const { return op == Op::Load || op == Op::LoadInteger; }
};

/// The gradient of the table entry that the step `load` reads.
struct LoadGradient {
  int load;
  int gradient;
};

/// The steps up to `value` do not read ModInput::Gradient, which is the gradient of that value.
struct ModCode {
  std::vector<ModStep> steps;
  std::vector<CustomOp> customs;
  int value = 0;
  std::optional<int> grad_score;
  std::vector<LoadGradient> grad_loads;

  [[nodiscard]] bool reads(ModInput input) const;
};

class ModState {
 public:
  explicit ModState(Graph graph);

  static ModState& of(const Mod& mod) { return *mod.state_; }
  /// Like Mod::build, for a function that gives its result to Trace::add_output.
  static Mod build(const std::string& name, const std::function<void()>& add_output);

  [[nodiscard]] int tables() const { return count_of_kind(Op::Table); }
  [[nodiscard]] int numbers() const { return count_of_kind(Op::Operand); }
  [[nodiscard]] int integers() const { return count_of_kind(Op::IndexNumber); }

  [[nodiscard]] const Graph& graph() const { return graph_; }
  [[nodiscard]] const ModCode& code() const { return code_; }
  /// The code that also gives the gradients of the score and of each table whose bit is set in `trained`.
  const ModCode& code_with_gradients(unsigned trained);

 private:
  [[nodiscard]] int count_of_kind(Op op) const;

  Graph graph_;
  ModCode code_;
  Memo<ModCode> with_gradients_;
};

// These add a node to the mod that is being traced.
Value mod_score();
Integer mod_position(ModInput input);
Integer mod_index_number();
/// `op` is Op::Load or Op::LoadInteger.
Value mod_load(Op op, int table, const std::vector<Integer>& indices);

}  // namespace stretto::detail
