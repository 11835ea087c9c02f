// With R = X X^T and p(R) = a + b R + c R^2, a step is X <- p(R) X. The p(R) of successive steps commute, so
// a segment needs only R <- p(R) R p(R) and Q <- p(R) Q, all symmetric, and X <- Q X at its end.
#include "ops/newton_schulz.hpp"

#include <algorithm>
#include <cmath>

#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

// Rounding leaves R with small negative eigenvalues, which each step multiplies by a^2, and Q's own rounding
// grows with the product of the a. Five steps of Polar Express have 31 and 26 on either side of their
// restart.
constexpr double kLargestGain = 48;
// Steps that gain nothing still let R drift away from X.
constexpr double kLeastGainOfAStep = 1.5;
constexpr int64_t kColumnAlignment = 8;

/// Filled from the end, as the first steps see the smallest singular values and so are the least exact.
std::vector<Segment> segments_within(std::span<const Quintic> steps, double limit) {
  std::vector<Segment> segments;
  double gain = 1;
  for (size_t index = steps.size(); index-- > 0;) {
    const double own = std::max(std::abs(steps[index].a), kLeastGainOfAStep);
    if (segments.empty() || gain * own > limit) {
      segments.emplace_back();
      gain = 1;
    }
    gain *= own;
    segments.back() = steps.subspan(index, segments.back().size() + 1);
  }
  std::reverse(segments.begin(), segments.end());
  return segments;
}

Shape padded(const Engine& engine, Shape each) {
  const int64_t granularity = engine.batch_granularity();
  return {round_up(each.rows, granularity),
          round_up(each.columns, each.rows > each.columns ? granularity : kColumnAlignment)};
}

int64_t side_of(Shape each, Shape padded) { return each.rows > each.columns ? padded.columns : padded.rows; }

struct Programs {
  static constexpr double kScale = NewtonSchulz::kScale;

  Program gram = Program::trace("polar_gram", [](Accumulator product) { return product * (1 / kScale); });
  /// Gives p(R) without its a, which would take the digits of a small diagonal, and then whole as a first Q.
  Program polynomial = Program::trace(
      "polar_polynomial", [](Accumulator square, Tile r, PerRow diagonal, Number a, Number b, Number c) {
        const Value rest = b * r + c * (1 / kScale) * square;
        return Values{rest, rest * (1 / kScale) + where(column_index() == diagonal, a, 0)};
      });
  Program times_polynomial = Program::trace(
      "polar_times_polynomial",
      [](Accumulator product, Tile other, Number a) { return product * (1 / kScale) + a * other; });
  Program restart = Program::trace("polar_restart", [](Accumulator product) { return product; });
  Program number_rows = Program::trace("polar_diagonal", [](PerRow zero) { return row_index() + zero; });
};

const Programs& programs() {
  static const Programs traced;
  return traced;
}

}  // namespace

std::vector<Segment> stable_segments(std::span<const Quintic> steps) {
  constexpr double kTightening = 0.9;
  std::vector<Segment> best = segments_within(steps, kLargestGain);
  for (double limit = kLargestGain * kTightening; limit > 1;) {
    std::vector<Segment> tighter = segments_within(steps, limit);
    if (tighter.size() > best.size()) break;
    best = std::move(tighter);
    limit *= kTightening;
  }
  return best;
}

NewtonSchulz::NewtonSchulz(Engine& engine, DType dtype, Shape each, int64_t count)
    : engine_(engine),
      dtype_(dtype),
      each_(each),
      padded_(padded(engine, each)),
      count_(count),
      side_(side_of(each, padded_)),
      x_(engine.allocate(dtype, count * padded_.rows, padded_.columns)),
      diagonal_(engine.allocate(DType::Float32, side_, 1)) {
  if (padded_.rows != each.rows || padded_.columns != each.columns) engine.copy(0.0, x_);
  engine.run(programs().number_rows, Shape{side_, 1}, {0.0}, {diagonal_});
}

int64_t NewtonSchulz::bytes_each(const Engine& engine, DType dtype, Shape each) {
  const Shape whole = padded(engine, each);
  const int64_t x = whole.rows * whole.columns;
  const int64_t square = side_of(each, whole) * side_of(each, whole);
  // Either four squares are in use, or Q and a second X.
  return (x + std::max(4 * square, square + x)) * size_of(dtype);
}

void NewtonSchulz::iterate(const std::vector<Segment>& segments) {
  find_factor(segments.front());
  for (const Segment steps : std::span(segments).subspan(1)) {
    Buffer next = engine_.allocate(dtype_, x_.rows, x_.columns);
    engine_.run(programs().restart, factor_times_x(0, padded_), {count_}, {}, {next});
    x_ = std::move(next);
    find_factor(steps);
  }
}

void NewtonSchulz::finish(const Program& program, int64_t first, const Stack& out, bool reads_out,
                          const std::vector<Operand>& numbers) {
  const auto operands_for = [&](const Matrix& target) {
    std::vector<Operand> operands = numbers;
    if (reads_out) operands.insert(operands.begin(), target);
    return operands;
  };
  if (padded_.rows == each_.rows && padded_.columns == each_.columns)
    return engine_.run(program, factor_times_x(first, each_), {out.count}, operands_for(out.all), {out.all});
  for (int64_t index = 0; index < out.count; ++index) {
    const Matrix target = out.range(index, 1).all;
    engine_.run(program, factor_times_x(first + index, each_), operands_for(target), {target});
  }
}

Product NewtonSchulz::factor_times_x(int64_t index, Shape shape) const {
  const Matrix x = member(x_, index);
  const Matrix factor = member(factor_, index).transposed();
  if (is_tall()) return product(x.row_range(0, shape.rows), {factor.row_range(0, shape.columns)});
  return product(factor.row_range(0, shape.rows), {x.column_range(0, shape.columns).transposed()});
}

void NewtonSchulz::find_factor(Segment steps) {
  const Programs& all = programs();
  const Buffer r = allocate_squares();
  if (!factor_.owner) factor_ = allocate_squares();
  const Matrix wide = is_tall() ? member(x_, 0).transposed() : member(x_, 0);
  engine_.run(all.gram, product(wide, {wide}), {count_, true}, {}, {r});

  std::optional<Buffer> rest;
  Buffer spare;
  if (steps.size() > 1) {
    rest = allocate_squares();
    spare = allocate_squares();
  }
  for (const Quintic& step : steps) {
    const bool is_first = &step == &steps.front();
    run_symmetric(all.polynomial, r, r, {r, Operand::repeating(diagonal_), step.a, step.b, step.c},
                  {std::optional<Matrix>(rest), is_first ? Result(factor_) : std::nullopt});
    if (!rest) return;
    // Once rounded, these commute only nearly. In any other order the error is several times larger.
    if (!is_first) {
      run_symmetric(all.times_polynomial, factor_, *rest, {factor_, step.a}, {spare});
      std::swap(factor_, spare);
    }
    if (&step == &steps.back()) return;
    run_symmetric(all.times_polynomial, *rest, r, {r, step.a}, {spare});
    run_symmetric(all.times_polynomial, spare, *rest, {spare, step.a}, {r});
  }
}

void NewtonSchulz::run_symmetric(const Program& program, const Matrix& left, const Matrix& right,
                                 const std::vector<Operand>& operands, const std::vector<Result>& results) {
  engine_.run(program, product(member(left, 0), {member(right, 0)}), {count_, true}, operands, results);
}

Buffer NewtonSchulz::allocate_squares() { return engine_.allocate(dtype_, count_ * side_, side_); }

}  // namespace stretto::detail
