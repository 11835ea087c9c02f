#include "ops/polar_batch.hpp"

#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

constexpr int64_t kColumnAlignment = 8;

Shape padded(const Engine& engine, Shape each) {
  const int64_t granularity = engine.batch_granularity();
  return {round_up(each.rows, granularity),
          round_up(each.columns, each.rows > each.columns ? granularity : kColumnAlignment)};
}

}  // namespace

PolarBatch::PolarBatch(Engine& engine, DType dtype, Shape each, int64_t count)
    : engine_(engine),
      each_(each),
      padded_(padded(engine, each)),
      count_(count),
      x_(engine.allocate(dtype, count * padded_.rows, padded_.columns)),
      positions_(engine.allocate(DType::Float32, padded_wide(engine, each).rows, 1)) {
  static const Program number_rows =
      Program::trace("polar_diagonal", [](PerRow zero) { return row_index() + zero; });
  if (padded_.rows != each.rows || padded_.columns != each.columns) engine.copy(0.0, x_);
  engine.run(number_rows, Shape{side(), 1}, {0.0}, {positions_});
}

Shape PolarBatch::padded_wide(const Engine& engine, Shape each) {
  const Shape whole = padded(engine, each);
  return each.rows > each.columns ? Shape{whole.columns, whole.rows} : whole;
}

void PolarBatch::apply(const Factor& factor) {
  static const Program restart = Program::trace("polar_restart", [](Accumulator product) { return product; });
  Buffer next = engine_.allocate(dtype(), x_.rows, x_.columns);
  engine_.run(restart, factor_times_x(factor, 0, padded_), {count_}, {}, {next});
  x_ = std::move(next);
}

void PolarBatch::finish(const Program& program, const Factor& factor, int64_t first, const Stack& out,
                        bool reads_out, const std::vector<Operand>& numbers) {
  const auto operands_for = [&](int64_t index, const Matrix& target) {
    std::vector<Operand> operands(3, std::nullopt);
    if (factor.diagonal) {
      const Matrix diagonal = member(*factor.diagonal, index);
      operands[0] = member(x_, index).row_range(0, target.rows).column_range(0, target.columns);
      if (is_tall()) {
        operands[2] = diagonal.row_range(0, target.columns).transposed();
      } else {
        operands[1] = diagonal.row_range(0, target.rows);
      }
    }
    if (reads_out) operands.emplace_back(target);
    operands.insert(operands.end(), numbers.begin(), numbers.end());
    return operands;
  };
  // The members of a batch would have to share a value for each column.
  const bool is_one_product =
      padded_.rows == each_.rows && padded_.columns == each_.columns && !(factor.diagonal && is_tall());
  if (is_one_product) {
    return engine_.run(program, factor_times_x(factor, first, each_), {out.count},
                       operands_for(first, out.all), {out.all});
  }
  for (int64_t index = 0; index < out.count; ++index) {
    const Matrix target = out.range(index, 1).all;
    engine_.run(program, factor_times_x(factor, first + index, each_), operands_for(first + index, target),
                {target});
  }
}

Product PolarBatch::factor_times_x(const Factor& factor, int64_t index, Shape shape) const {
  const Matrix x = member(x_, index);
  const Matrix stored = member(factor.squares, index);
  const Matrix q = factor.is_transposed ? stored.transposed() : stored;
  if (is_tall()) return product(x.row_range(0, shape.rows), {q.row_range(0, shape.columns)});
  return product(q.row_range(0, shape.rows), {x.column_range(0, shape.columns).transposed()});
}

}  // namespace stretto::detail
