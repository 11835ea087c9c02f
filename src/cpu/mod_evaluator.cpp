#include "cpu/mod_evaluator.hpp"

#include <algorithm>
#include <limits>
#include <numeric>

#include "cpu/elements.hpp"
#include "cpu/elementwise.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cpu {

using abi::IntegerOp;
using abi::attention::BadIndex;
using detail::ModInput;
using detail::ModStep;
using detail::Op;

ModEvaluator::ModEvaluator(detail::ModPlan plan) : plan_(std::move(plan)), results_(plan_.steps.size()) {
  refuse_customs(plan_.code.customs);
}

std::span<const float> ModEvaluator::run(const abi::attention::ModPoint& first, int count,
                                         std::span<const float> scores) {
  first_ = first;
  count_ = count;
  scores_ = scores;
  for (int number = 0; number <= plan_.code.value; ++number) evaluate(number);
  std::vector<float>& values = results_[plan_.code.value].floats;
  for (int i = 0; i < count && plan_.can_fail(); ++i) {
    if (bad_index(i)) values[i] = std::numeric_limits<float>::quiet_NaN();
  }
  return values;
}

std::optional<BadIndex> ModEvaluator::bad_index(int i) const {
  return plan_.can_fail() ? results_[plan_.code.value].bad[i] : std::nullopt;
}

std::span<const float> ModEvaluator::run_backward(std::span<const float> gradients,
                                                  const std::vector<bool>& visible,
                                                  std::vector<std::vector<double>>& sums) {
  gradients_ = gradients;
  for (int number = plan_.code.value + 1; number < count_of(results_); ++number) evaluate(number);
  for (const auto& [load, gradient] : plan_.code.grad_loads) {
    std::vector<double>& sum = sums[plan_.code.steps[load].index];
    for (int i = 0; i < count_; ++i) {
      const int64_t entry = results_[load].entries[i];
      if (visible[i] && entry >= 0) sum[entry] += results_[gradient].floats[i];
    }
  }
  return results_[plan_.code.grad_score.value()].floats;
}

void ModEvaluator::evaluate(int number) {
  const ModStep& step = plan_.code.steps[number];
  const detail::StepPlan& planned = plan_.steps[number];
  Results& out = results_[number];
  if (step.is_integer) {
    out.integers.resize(count_);
  } else {
    out.floats.resize(count_);
  }
  if (planned.can_fail) inherit_bad_indices(step, out);

  if (step.arity == 0 && !step.loads()) {
    evaluate_input(step, out);
  } else if (step.loads()) {
    load(step, planned.checked_axes, out);
  } else if (step.is_integer || step.op == Op::Integer) {
    evaluate_integer(step, out);
  } else {
    Arguments arguments;
    std::ranges::transform(step.argument, arguments.begin(),
                           [&](int each) { return results_[each].floats.data(); });
    elementwise(step, arguments, out.floats.data(), count_);
  }
  if (planned.is_wide) return;
  for (int64_t& each : out.integers) each = static_cast<int32_t>(each);
}

void ModEvaluator::evaluate_input(const ModStep& step, Results& out) const {
  if (step.op == Op::IndexNumber) {
    std::ranges::fill(out.integers, plan_.bound.integers[step.index]);
  } else if (step.op != Op::ModInput) {
    std::ranges::fill(out.floats, step.op == Op::Operand ? static_cast<float>(plan_.bound.numbers[step.index])
                                                         : step.constant);
  } else if (!step.is_integer) {
    std::ranges::copy(step.is(ModInput::Score) ? scores_ : gradients_, out.floats.begin());
  } else if (step.is(ModInput::Key)) {
    std::iota(out.integers.begin(), out.integers.end(), first_.key);
  } else if (step.is(ModInput::Query)) {
    std::ranges::fill(out.integers, first_.query);
  } else {
    std::ranges::fill(out.integers, step.is(ModInput::Batch) ? first_.batch : first_.head);
  }
}

void ModEvaluator::evaluate_integer(const ModStep& step, Results& out) const {
  const Results& x = results_[step.argument[0]];
  const Results& y = results_[step.argument[1]];
  for (int i = 0; i < count_; ++i) {
    if (step.op == Op::Where) {
      out.integers[i] = (x.floats[i] != 0 ? y : results_[step.argument[2]]).integers[i];
    } else if (step.is(IntegerOp::ToFloat)) {
      out.floats[i] = static_cast<float>(x.integers[i]);
    } else if (!step.is_integer) {
      out.floats[i] = static_cast<float>(step.is(IntegerOp::Less) ? x.integers[i] < y.integers[i]
                                                                  : x.integers[i] == y.integers[i]);
    } else if (step.is(IntegerOp::FromFloat)) {
      out.integers[i] =
          static_cast<int64_t>(abi::integers::result_of(IntegerOp::FromFloat, x.floats[i], 0, 0));
    } else {
      out.integers[i] =
          static_cast<int64_t>(abi::integers::result_of(step.integer_op(), 0, x.integers[i], y.integers[i]));
    }
  }
}

/// A bad index reads entry zero of its axis. A made-up value could turn the gradient of a `where` into NaN.
void ModEvaluator::load(const ModStep& step, unsigned checked_axes, Results& out) const {
  const Tensor& table = plan_.bound.tables[step.index];
  const bool is_empty = table.elements() == 0;
  out.entries.resize(count_);
  for (int i = 0; i < count_; ++i) {
    int64_t offset = 0;
    int64_t entry = 0;
    bool is_bad = false;
    for (int axis = 0; axis < step.arity; ++axis) {
      const int64_t size = table.sizes.at(axis);
      int64_t index = results_[step.argument.at(axis)].integers[i];
      const bool is_checked = (checked_axes >> axis & 1) != 0;
      if (is_checked && (index < -size || index >= size)) {
        out.bad[i] =
            out.bad[i].value_or(BadIndex{BadIndex::None, static_cast<signed char>(step.index),
                                         static_cast<signed char>(axis), static_cast<int>(size), index});
        is_bad = true;
        continue;
      }
      if (is_checked && index < 0) index += size;
      offset += index * table.strides.at(axis);
      entry = entry * size + index;
    }
    out.entries[i] = is_bad ? -1 : entry;
    if (!step.is_integer) {
      out.floats[i] = is_empty ? 0.0F : SingleElements::load(table.data, table.dtype, offset);
    } else if (table.dtype == DType::Int64) {
      out.integers[i] = is_empty ? 0 : static_cast<const int64_t*>(table.data)[offset];
    } else {
      out.integers[i] = is_empty ? 0 : static_cast<const int32_t*>(table.data)[offset];
    }
  }
}

/// The side of a `where` that is not chosen spoils nothing.
void ModEvaluator::inherit_bad_indices(const ModStep& step, Results& out) const {
  out.bad.assign(count_, std::nullopt);
  for (int position = 0; position < step.arity; ++position) {
    const int argument = step.argument.at(position);
    for (int i = 0; i < count_ && plan_.steps[argument].can_fail; ++i) {
      const bool counts = step.op != Op::Where || position == 0 ||
                          (results_[step.argument[0]].floats[i] != 0) == (position == 1);
      if (counts && !out.bad[i]) out.bad[i] = results_[argument].bad[i];
    }
  }
}

}  // namespace stretto::cpu
