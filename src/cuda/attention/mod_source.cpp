#include "cuda/attention/mod_source.hpp"

#include <algorithm>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda::attention {
namespace {

using abi::IntegerOp;
using detail::ModPlan;
using detail::ModStep;
using detail::Op;

const char* element_type(DType dtype) {
  switch (dtype) {
    case DType::BFloat16: return "__nv_bfloat16";
    case DType::Float16: return "__half";
    case DType::Int32: return "int";
    case DType::Int64: return "abi::Index";
    case DType::Bool: return "unsigned char";
    default: return "float";
  }
}

/// Writes the statements of `evaluate`. Step n has the variable `vn`, a load also `placen`, and one that can
/// fail also `badn`.
class Body {
 public:
  explicit Body(const ModPlan& plan) : plan_(plan), code_(plan.code) {}

  [[nodiscard]] std::string write() const {
    std::string body;
    const auto define = [&](const std::string& variable, const std::string& value) {
      body += text("    [[maybe_unused]] const auto ", variable, " = ", value, ";\n");
    };
    for (int number = 0; number < count_of(code_.steps); ++number) {
      if (code_.steps[number].loads()) define(text("place", number), place(number));
      define(text('v', number), text("static_cast<", type_of(number), ">(", expression(number), ')'));
      if (plan_.steps[number].can_fail) define(text("bad", number), bad_index(number));
    }
    std::string entries;
    std::string gradients;
    for (const auto& [load, gradient] : code_.grad_loads) {
      entries += text("place", load, ".entry, ");
      gradients += text("place", load, ".bad.source == BadIndex::None ? v", gradient, " : 0.0F, ");
    }
    const std::string bad = bad_of(code_.value);
    return text(body, "    return {", bad, ".source == BadIndex::None ? v", code_.value,
                " : __uint_as_float(~0U), ", bad, ", ",
                code_.grad_score ? text('v', *code_.grad_score) : "0.0F", ", {", entries, "}, {", gradients,
                "}};\n");
  }

 private:
  [[nodiscard]] const char* type_of(int number) const {
    if (!code_.steps[number].is_integer) return "float";
    return plan_.steps[number].is_wide ? "abi::Index" : "int";
  }

  [[nodiscard]] std::string place(int number) const {
    const ModStep& step = code_.steps[number];
    const detail::StepPlan& planned = plan_.steps[number];
    std::string place = text("TablePlace<", planned.has_wide_offsets ? "abi::Index" : "int",
                             ">{arguments.tables[", step.index, "], ", step.index, '}');
    for (int axis = 0; axis < step.arity; ++axis)
      place += text(".at<", (planned.checked_axes >> axis & 1) != 0, ">(", axis, ", v",
                    step.argument.at(axis), ')');
    return place;
  }

  [[nodiscard]] static std::string call(const std::string& function, const ModStep& step) {
    std::string arguments;
    for (const int argument : step.arguments()) arguments += text(arguments.empty() ? "v" : ", v", argument);
    return text(function, '(', arguments, ')');
  }

  [[nodiscard]] std::string expression(int number) const {
    constexpr std::array kInputs = {"score",       "point.batch", "point.head",
                                    "point.query", "point.key",   "gradient"};
    const ModStep& step = code_.steps[number];
    switch (step.op) {
      case Op::ModInput: return kInputs.at(step.index);
      case Op::Operand: return text("arguments.numbers[", step.index, ']');
      case Op::IndexNumber: return text("arguments.integers[", step.index, ']');
      case Op::Constant:
      case Op::Zero: return float_in_source(step.constant);
      case Op::Load:
      case Op::LoadInteger:
        return text("place", number, ".read<", type_of(number), ", ",
                    element_type(plan_.bound.tables[step.index].dtype), ">()");
      case Op::Where:
        return text('v', step.argument[0], " != 0.0F ? v", step.argument[1], " : v", step.argument[2]);
      case Op::Integer: return of_integers(number);
      case Op::Custom: return call(custom_in_source(code_.customs[step.index], step.arity), step);
      default: return call(text("Math::", detail::kElementwiseOps[static_cast<int>(step.op)].name), step);
    }
  }

  /// The compiler itself does in 32 bits whatever is cast to them at once, except a division.
  [[nodiscard]] std::string of_integers(int number) const {
    const ModStep& step = code_.steps[number];
    const std::string x = text('v', step.argument[0]);
    const std::string y = text('v', step.argument[1]);
    const auto is_wide = [&](int each) { return plan_.steps[each].is_wide; };
    if (step.is(IntegerOp::Less)) return text(x, " < ", y);
    if (step.is(IntegerOp::Equal)) return text(x, " == ", y);
    if (step.is(IntegerOp::ToFloat)) return plan_.steps[number].is_small ? call("small_to_float", step) : x;
    if (plan_.steps[number].has_reciprocal)
      return text("floor_divide(", x, ", ", y, ", arguments.reciprocals[",
                  code_.steps[step.argument[1]].index, "])");
    if (step.is(IntegerOp::FloorDivide) && !is_wide(number) &&
        std::ranges::none_of(step.arguments(), is_wide))
      return call("floor_divide", step);
    return text("abi::integers::result_of(abi::IntegerOp(", static_cast<int>(step.integer_op()), "), ",
                step.is(IntegerOp::FromFloat) ? text(x, ", 0, 0") : text("0.0F, ", x, ", ", y), ')');
  }

  [[nodiscard]] std::string bad_of(int number) const {
    return plan_.steps[number].can_fail ? text("bad", number) : "BadIndex{}";
  }

  /// The side of a `where` that is not chosen spoils nothing.
  [[nodiscard]] std::string bad_index(int number) const {
    const ModStep& step = code_.steps[number];
    if (step.op == Op::Where) {
      return text("either(", bad_of(step.argument[0]), ", v", step.argument[0], " != 0.0F ? ",
                  bad_of(step.argument[1]), " : ", bad_of(step.argument[2]), ')');
    }
    std::string bad = step.loads() ? text("place", number, ".bad") : "BadIndex{}";
    for (int position = step.arity - 1; position >= 0; --position)
      bad = text("either(", bad_of(step.argument.at(position)), ", ", bad, ')');
    return bad;
  }

  const ModPlan& plan_;
  const detail::ModCode& code_;
};

}  // namespace

int cost_of(const ModPlan& plan) {
  std::vector<bool> varies;
  int cost = 0;
  for (const ModStep& step : plan.code.steps) {
    const bool is_input =
        step.op == Op::ModInput && !step.is(detail::ModInput::Batch) && !step.is(detail::ModInput::Head);
    const bool is_work = std::ranges::any_of(step.arguments(), [&](int each) { return varies[each]; });
    varies.push_back(is_input || is_work);
    cost += is_work ? 1 + (step.loads() ? step.arity : 0) : 0;
  }
  // Adding a term to a table's gradient takes about this many.
  constexpr int kTermCost = 12;
  return cost + kTermCost * count_of(plan.code.grad_loads);
}

std::string mod_struct(const char* name, const ModPlan& plan, Math math) {
  const detail::ModCode& code = plan.code;
  std::string tables;
  bool has_wide_entries = false;
  for (const detail::LoadGradient& each : code.grad_loads) {
    tables += text(code.steps[each.load].index, ", ");
    has_wide_entries |= plan.steps[each.load].has_wide_offsets;
  }
  const bool passes_gradient = code.grad_score && code.steps[*code.grad_score].is(detail::ModInput::Gradient);
  return text("struct ", name, " {\n",                                                                    //
              "  using Math = UnfusedMath<", math == Math::Precise ? "PreciseMath" : "FastMath", ">;\n",  //
              "  static constexpr bool kExists = true;\n",                                                //
              "  static constexpr bool kCanFail = ", plan.can_fail(), ";\n",                              //
              "  static constexpr bool kLoadsByPosition = ", plan.loads_by_position(), ";\n",             //
              "  static constexpr bool kPassesGradient = ", passes_gradient, ";\n",                       //
              "  static constexpr int kTrainedLoads = ", code.grad_loads.size(), ";\n",                   //
              "  using Entry = ", has_wide_entries ? "abi::Index" : "int", ";\n",                         //
              "  static constexpr int table_of(int load) {\n    constexpr int kTables[] = {", tables,
              "0};\n    return kTables[load];\n  }\n\n  static ",
              cost_of(plan) <= kMaxInlinedCost ? "STRETTO_DEVICE" : "__device__ __noinline__", " ModResult<",
              name, "> evaluate([[maybe_unused]] const ModArguments& arguments,\n",
              "      [[maybe_unused]] const ModPoint& point, [[maybe_unused]] float score, ",
              "[[maybe_unused]] float gradient) {\n", Body(plan).write(), "  }\n};\n");
}

const KernelSource& kernel_with_mod(const char* name, const char* header, const char* params_type,
                                    const char* function, int threads, const ModPlan* plan) {
  static Memo<KernelSource> sources;
  return sources.get(
      text(function, params_type, '\n', plan != nullptr ? plan->key() : ""), [&]() -> KernelSource {
        const std::string mod =
            plan != nullptr ? mod_struct("UserMod", *plan, Math::Precise) : "using UserMod = NoScoreMod;\n";
        const std::string entry =
            text("extern \"C\" __global__ void __launch_bounds__(", threads, ") stretto_attention_", name,
                 "(const __grid_constant__ ", params_type, " params) {\n  ", function, "(params);\n}\n");
        return {text("stretto_attention_", name),
                join_source(text("kernels/attention/", header, ".cuh"),
                            {"using namespace stretto::device::attention;\n", mod, entry}, false),
                threads};
      });
}

}  // namespace stretto::cuda::attention
