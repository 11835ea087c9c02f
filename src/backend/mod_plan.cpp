#include "backend/mod_plan.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

using abi::IntegerOp;
using abi::attention::Problem;

/// The values that an integer may take. Bounds that a double could have rounded become those of int64.
struct Range {
  static constexpr double kExact = 0x1p52;
  static constexpr double kEnd = 0x1p63;

  Range() = default;
  Range(std::initializer_list<double> extremes) {
    if (std::ranges::all_of(extremes, [](double each) { return std::abs(each) <= kExact; }))
      std::tie(low, high) = std::minmax(extremes);
  }
  static Range between(int64_t low, int64_t high) {
    return {static_cast<double>(low), static_cast<double>(high)};
  }

  [[nodiscard]] bool is_within(double first, double end) const { return low >= first && high < end; }
  [[nodiscard]] double magnitude() const { return std::max(-low, high); }

  double low = -kEnd;
  double high = kEnd;
};

Range quotient(Range x, Range y) {
  if (y.low <= 0) return {-x.magnitude(), x.magnitude()};
  return {std::floor(x.low / y.low), std::floor(x.low / y.high), std::floor(x.high / y.low),
          std::floor(x.high / y.high)};
}

Range bitwise(IntegerOp op, Range x, Range y) {
  if (op == IntegerOp::And && (x.low >= 0 || y.low >= 0))
    return {0, std::min(x.low >= 0 ? x.high : Range::kEnd, y.low >= 0 ? y.high : Range::kEnd)};
  const double end = std::exp2(std::ilogb(std::max({-x.low - 1, x.high, -y.low - 1, y.high, 1.0})) + 1);
  return {x.low >= 0 && y.low >= 0 ? 0 : -end, end - 1};
}

class RangeAnalysis {
 public:
  RangeAnalysis(const BoundMod& bound, const ModCode& code, const Problem& problem)
      : bound_(bound), steps_(code.steps), problem_(problem) {
    ranges_.reserve(steps_.size());
    for (const ModStep& step : steps_) ranges_.push_back(step.is_integer ? of_integer(step) : of_float(step));
  }

  const Range& operator[](int step) const { return ranges_[step]; }

 private:
  [[nodiscard]] Range of_integer(const ModStep& step) const {
    switch (step.op) {
      case Op::ModInput: return of_position(static_cast<ModInput>(step.index));
      case Op::IndexNumber: return Range::between(bound_.integers[step.index], bound_.integers[step.index]);
      case Op::LoadInteger:
        if (bound_.tables[step.index].dtype == DType::Int64) return {};
        return Range::between(std::numeric_limits<int>::min(), std::numeric_limits<int>::max());
      case Op::Where: {
        const Range first = given(step.argument[0], true, step.argument[1]);
        const Range second = given(step.argument[0], false, step.argument[2]);
        return {first.low, first.high, second.low, second.high};
      }
      default: return of_function(step.integer_op(), ranges_[step.argument[0]], ranges_[step.argument[1]]);
    }
  }

  /// The range after rounding toward zero, which is known only for constants and truth values.
  [[nodiscard]] Range of_float(const ModStep& step) const {
    if (step.op == Op::Constant) return {std::trunc(double{step.constant})};
    if (step.op == Op::Where) {
      const Range first = ranges_[step.argument[1]];
      const Range second = ranges_[step.argument[2]];
      return {first.low, first.high, second.low, second.high};
    }
    const bool is_truth = (step.op >= Op::Less && step.op <= Op::NotEqual) || step.is(IntegerOp::Less) ||
                          step.is(IntegerOp::Equal) ||
                          (step.op == Op::Load && bound_.tables[step.index].dtype == DType::Bool);
    return is_truth ? Range{0, 1} : Range{};
  }

  static Range of_function(IntegerOp op, Range x, Range y) {
    switch (op) {
      case IntegerOp::Add: return {x.low + y.low, x.high + y.high};
      case IntegerOp::Sub: return {x.low - y.high, x.high - y.low};
      case IntegerOp::Mul: return {x.low * y.low, x.low * y.high, x.high * y.low, x.high * y.high};
      case IntegerOp::FloorDivide: return quotient(x, y);
      case IntegerOp::FromFloat: return x;
      default: return bitwise(op, x, y);
    }
  }

  [[nodiscard]] Range of_position(ModInput input) const {
    const auto first_of = [](int64_t first, int count) {
      return Range::between(first, first + std::max(count - 1, 0));
    };
    if (input == ModInput::Batch) return first_of(0, problem_.batch);
    if (input == ModInput::Head) return first_of(0, problem_.heads);
    if (input == ModInput::Key) return first_of(0, problem_.keys);
    if (problem_.band.aligns_ends && problem_.table_size > 0)
      return Range::between(-problem_.queries, problem_.keys - 1);
    return first_of(problem_.band.first_position(problem_.queries, problem_.keys), problem_.queries);
  }

  /// The range of the step `chosen` where `condition` is as `holds` says. This is what bounds a clamped
  /// index.
  [[nodiscard]] Range given(int condition, bool holds, int chosen) const {
    const ModStep& test = steps_[condition];
    const int left = test.argument[0];
    const int right = test.argument[1];
    if (test.op == Op::Equal && steps_[right].op == Op::Constant && steps_[right].constant == 0)
      return given(left, !holds, chosen);
    Range range = ranges_[chosen];
    if (!test.is(IntegerOp::Less)) return range;
    const int smaller = holds ? left : right;
    const int larger = holds ? right : left;
    if (chosen == smaller) range.high = std::clamp(ranges_[larger].high, range.low, range.high);
    if (chosen == larger) range.low = std::clamp(ranges_[smaller].low, range.low, range.high);
    return range;
  }

  const BoundMod& bound_;
  const std::vector<ModStep>& steps_;
  const Problem& problem_;
  std::vector<Range> ranges_;
};

constexpr double kEndOfInt = 0x1p31;

void plan_load(const ModStep& step, const Tensor& table, const RangeAnalysis& ranges, StepPlan& planned) {
  double span = 0;
  for (int axis = 0; axis < step.arity; ++axis) {
    const auto size = static_cast<double>(table.sizes.at(axis));
    if (!ranges[step.argument.at(axis)].is_within(0, size)) planned.checked_axes |= 1U << axis;
    span += size * std::abs(static_cast<double>(table.strides.at(axis)));
  }
  planned.has_wide_offsets = std::max(span, static_cast<double>(table.elements())) >= kEndOfInt;
}

unsigned reciprocal_of(int64_t divisor) {
  if (divisor < 1 || divisor > std::numeric_limits<int>::max()) return 0;
  const auto own = static_cast<uint64_t>(divisor);
  return static_cast<unsigned>(((std::bit_ceil(own) << 31) + own - 1) / own);
}

}  // namespace

bool ModPlan::loads_by_position() const {
  for (int number = 0; number < count_of(steps); ++number) {
    if (code.steps[number].loads() && steps[number].varies_in_block) return true;
  }
  return false;
}

std::string ModPlan::key() const {
  std::string key;
  add_to_key(key, &code);
  for (const StepPlan& step : steps)
    add_to_key(key, step.is_wide, step.is_small, step.has_reciprocal, step.checked_axes,
               step.has_wide_offsets);
  for (const Tensor& table : bound.tables) add_to_key(key, table.dtype);
  return key;
}

ModPlan plan_mod(const BoundMod& bound, const Problem& problem, std::optional<unsigned> trained) {
  ModState& state = ModState::of(bound.mod);
  ModPlan plan{bound, trained ? state.code_with_gradients(*trained) : state.code(), {}};
  const RangeAnalysis ranges(bound, plan.code, problem);
  for (const ModStep& step : plan.code.steps) {
    constexpr int kSmall = abi::attention::kSmallInteger;
    StepPlan planned;
    planned.is_wide = step.is_integer && !ranges[count_of(plan.steps)].is_within(-kEndOfInt, kEndOfInt);
    planned.is_small = step.is(IntegerOp::ToFloat) && ranges[step.argument[0]].is_within(-kSmall, kSmall);
    planned.has_reciprocal = step.is(IntegerOp::FloorDivide) && !plan.steps[step.argument[0]].is_wide &&
                             plan.code.steps[step.argument[1]].op == Op::IndexNumber &&
                             ranges[step.argument[1]].is_within(1, kEndOfInt);
    if (step.loads()) plan_load(step, bound.tables[step.index], ranges, planned);
    planned.can_fail = planned.checked_axes != 0;
    planned.varies_in_block = step.is(ModInput::Query) || step.is(ModInput::Key);
    for (const int argument : step.arguments()) {
      planned.can_fail |= plan.steps[argument].can_fail;
      planned.varies_in_block |= plan.steps[argument].varies_in_block;
    }
    plan.steps.push_back(planned);
  }
  return plan;
}

abi::attention::ModTable table_of(const Tensor& tensor) {
  abi::attention::ModTable table{tensor.data, {}, {1, 1, 1, 1}};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    table.strides[axis] = tensor.strides.at(axis);
    table.sizes[axis] = static_cast<int>(tensor.sizes.at(axis));
  }
  return table;
}

abi::attention::ModArguments arguments_of(const BoundMod& bound) {
  abi::attention::ModArguments arguments{};
  std::ranges::transform(bound.tables, arguments.tables, table_of);
  std::ranges::transform(bound.numbers, arguments.numbers,
                         [](double each) { return static_cast<float>(each); });
  std::ranges::copy(bound.integers, arguments.integers);
  std::ranges::transform(bound.integers, arguments.reciprocals, reciprocal_of);
  return arguments;
}

}  // namespace stretto::detail
