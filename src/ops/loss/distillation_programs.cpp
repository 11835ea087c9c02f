#include "ops/loss/distillation_programs.hpp"

#include <array>
#include <limits>
#include <numbers>

#include "ops/loss/softmax_statistics.hpp"
#include "program/trace.hpp"
#include "support/memo.hpp"

namespace stretto::detail {
namespace {

// A logit is raised to this. Its probability is still zero, but differences of such logits are not NaN.
constexpr double kLowestLogit = -1e30;

/// Declares a model's two Scaling operands.
Scaling declare_scaling(bool has_softcap) { return {has_softcap, Number(), Number()}; }

Value logit_of(const Scaling& scaling, Value raw) {
  return maximum(scaling.squash(raw) * scaling.gain, kLowestLogit);
}

/// Constructing this declares its operands.
struct Softmax {
  explicit Softmax(bool has_softcap) : scaling(declare_scaling(has_softcap)) {}

  [[nodiscard]] Value logit() const { return logit_of(scaling, raw); }
  /// The passes that use this have few instructions to spare, and exp2 takes half as many as exp.
  [[nodiscard]] Value probability() const {
    return exp2((logit() - largest) * std::numbers::log2e - log_total * std::numbers::log2e);
  }

  Tile raw;
  Scaling scaling;
  PerRow largest;
  PerRow log_total;
};

/// log(1 + u) for u from 0 to 1, within two ulps and in a third of the instructions of log1p. The polynomial
/// is a Chebyshev fit of log(1 + u) / u.
Value log1p_of_fraction(Value u) {
  constexpr std::array kCoefficients = {-0.0295885075, 0.0783616677, -0.136747703, 0.191114306,
                                        -0.248443693,  0.333192706,  -0.499995023, 1.0};
  Value sum = 0.00525345793;
  for (const double coefficient : kCoefficients) sum = sum * u + coefficient;
  return sum * u;
}

/// Constructing this declares its operands.
struct Pair {
  explicit Pair(const DistillationForm& form) : student(form.caps_student), teacher(form.caps_teacher) {}

  [[nodiscard]] Value difference() const { return student.logit() - teacher.logit(); }
  /// The logarithm of the student's part of the mixture over the teacher's.
  [[nodiscard]] Value log_odds() const {
    return difference() - ((student.largest - teacher.largest) + (student.log_total - teacher.log_total) +
                           (log_teachers_share - log_students_share));
  }
  /// The logarithm of the mixture over the larger of its two parts.
  [[nodiscard]] Value excess() const {
    return log1p_of_fraction(exp2(abs(log_odds()) * -std::numbers::log2e));
  }
  [[nodiscard]] Value log_student_over_mixture() const {
    return minimum(log_odds(), 0) - (excess() + log_students_share);
  }
  [[nodiscard]] Value log_teacher_over_mixture() const {
    return -(maximum(log_odds(), 0) + (excess() + log_teachers_share));
  }

  Softmax student;
  Softmax teacher;
  Number log_students_share;
  Number log_teachers_share;
};

/// One model's part in the loss.
struct Role {
  bool has_softcap;
  bool other_has_softcap;
  bool finds_entropy;
  bool finds_kl;
};

Program trace_blocks(const Role& role, DType stored, Axis block) {
  return Program::build("distillation_logits", [&] {
    const Accumulator product;
    const PerColumn bias;
    const Scaling scaling = declare_scaling(role.has_softcap);
    const Tile other_raw;
    const Scaling other_scaling = declare_scaling(role.other_has_softcap);
    const auto as_stored = [&](Value raw) {
      return logit_of(scaling, stored == DType::Float32 ? raw : round_to(raw, stored));
    };
    const Value raw = product + bias;
    // Rounding and scaling keep the order, so the largest logit is found among the raw ones.
    const Value largest = as_stored(amax_as_shift(
        where(column_index() < column_count(), raw, -std::numeric_limits<double>::infinity()), block));
    const Value logit = as_stored(raw);
    const Value exponential = exp(logit - largest);
    Values results{amax_as_shift(largest), sum(exponential)};
    if (role.finds_entropy) results.push_back(sum(exponential * (logit - largest)));
    if (role.finds_kl) results.push_back(sum(exponential * (logit - logit_of(other_scaling, other_raw))));
    results.push_back(raw);
    return results;
  });
}

Program trace_combine(const Role& role) {
  return Program::build("distillation_combine", [&] {
    const Tile block_largest;
    const Tile exponentials;
    const Value gaps = role.finds_entropy ? Value(Tile()) : Value(0);
    const Value differences = role.finds_kl ? Value(Tile()) : Value(0);
    const PerRow other_largest;
    const PerRow other_log_total;
    const Value largest = amax_as_shift(block_largest);
    const Value gap = block_largest - largest;
    const Value weight = exp(gap);
    const Value total = sum(weight * exponentials);
    // As in PyTorch, there is no softmax of logits that are all minus infinity.
    const Value log_total =
        where(largest > kLowestLogit, log(total), std::numeric_limits<double>::quiet_NaN());
    const Value difference = sum(weight * differences) / total;
    return Values{largest, log_total, log_total - sum(weight * (gaps + gap * exponentials)) / total,
                  difference, difference - ((largest - other_largest) + (log_total - other_log_total))};
  });
}

BlockwiseProgram trace_logits(const Role& role, DType stored) {
  return {trace_blocks(role, stored, Axis::head(kReductionBlock)), trace_blocks(role, stored, Axis::row()),
          trace_combine(role)};
}

Program trace_mixture(const DistillationForm& form) {
  return Program::build("distillation_mixture", [&] {
    const Pair pair(form);
    const Number beta;
    const Value students = sum(pair.student.probability() * pair.log_student_over_mixture());
    const Value teachers = sum(pair.teacher.probability() * pair.log_teacher_over_mixture());
    return Values{students, exp(pair.log_students_share) * students + beta * teachers};
  });
}

Program trace_logit_gradients(const DistillationForm& form) {
  return Program::build("distillation_logit_gradients", [&] {
    const Pair pair(form);
    const PerRow expectation;
    const PerRow d_loss;
    const Number divisor;
    const Number factor;
    const Value p = pair.student.probability();
    const Value by_logit = [&] {
      if (form.divergence == Divergence::ForwardKl) return p - pair.teacher.probability();
      if (form.divergence == Divergence::ReverseKl) return p * (pair.difference() - expectation);
      return p * (pair.log_student_over_mixture() - expectation);
    }();
    return Values{by_logit * pair.student.scaling.slope(pair.student.raw) * (factor * d_loss / divisor)};
  });
}

}  // namespace

const DistillationPrograms& distillation_programs(const DistillationForm& form) {
  static Memo<DistillationPrograms> programs;
  std::string key;
  add_to_key(key, form.divergence, form.stored, form.caps_student, form.caps_teacher);
  return programs.get(key, [&] {
    const Role student{form.caps_student, form.caps_teacher, true, form.divergence == Divergence::ReverseKl};
    const Role teacher{form.caps_teacher, form.caps_student, false, form.divergence == Divergence::ForwardKl};
    return DistillationPrograms{trace_logits(student, form.stored), trace_logits(teacher, form.stored),
                                trace_mixture(form), trace_logit_gradients(form)};
  });
}

}  // namespace stretto::detail
