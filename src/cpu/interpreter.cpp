#include "cpu/interpreter.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "cpu/elements.hpp"
#include "cpu/elementwise.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cpu {

using detail::Bound;
using detail::identity;
using detail::Node;
using detail::Op;

namespace {

float reduce_range(Combine how, const float* first, const float* last) {
  if (how == Combine::Sum) return static_cast<float>(std::accumulate(first, last, 0.0));
  return std::accumulate(first, last, identity(how), [how](float x, float y) { return combine(how, x, y); });
}

void rotate_half(const float* x, int64_t count, float* out) {
  std::transform(x + count / 2, x + count, out, std::negate<>());
  std::copy_n(x, count / 2, out + count / 2);
}

}  // namespace

float combine(Combine combine, float x, float y) {
  if (combine == Combine::Sum) return x + y;
  return combine == Combine::Max ? larger(x, y) : smaller(x, y);
}

Interpreter::Interpreter(const detail::KernelCall& call, int64_t max_columns)
    : call_(call),
      graph_(call.kernel.graph),
      width_(std::max<int64_t>(max_columns, 1)),
      values_(graph_.size() * width_) {
  refuse_customs(graph_.customs);
}

void Interpreter::run(int64_t row, int64_t first_column, int64_t count,
                      std::span<const float* const> accumulators) {
  row_ = row;
  first_column_ = first_column;
  count_ = count;
  accumulators_ = accumulators;
  for (int number = 0; number < graph_.size(); ++number) {
    const Node& node = graph_[number];
    float* out = values(number);
    evaluate(node, out, has_columns(node.extent) ? count : 1);
    if (!has_columns(node.extent)) std::fill_n(out, count, out[0]);
  }
  for (int i = 0; i < count_of(graph_.outputs); ++i) store(call_.results[i], graph_.outputs[i]);
}

void Interpreter::evaluate(const Node& node, float* out, int64_t count) {
  switch (node.op) {
    case Op::Accumulator: std::copy_n(accumulators_[node.index], count, out); break;
    case Op::Operand: load(call_.operands[node.index], node.extent, out, count); break;
    case Op::Constant:
    case Op::Zero: out[0] = node.constant; break;
    case Op::RowIndex: out[0] = static_cast<float>(row_); break;
    case Op::ColumnIndex: std::iota(out, out + count, static_cast<float>(first_column_)); break;
    case Op::Reduce: reduce(node, out); break;
    case Op::RotateHalf:
    case Op::RotatePairs: {
      const float* x = values(node.argument[0]);
      const int64_t size = node.op == Op::RotatePairs ? 2 : graph_.head_size;
      for (int64_t head = 0; head < count; head += size) {
        rotate_half(x + head, node.index, out + head);
        rotate_half(x + head + node.index, size - node.index, out + head + node.index);
      }
      break;
    }
    default: {
      Arguments arguments;
      std::ranges::transform(node.argument, arguments.begin(), [&](int each) { return values(each); });
      elementwise(node, arguments, out, count);
    }
  }
}

void Interpreter::load(const Bound& operand, Extent extent, float* out, int64_t count) const {
  if (operand.number) {
    out[0] = *operand.number;
    return;
  }
  const Matrix& matrix = operand.matrix;
  int64_t row = has_rows(extent) ? row_ : 0;
  if (operand.repeats_rows) row %= matrix.rows;
  if (operand.indices) row = (*operand.indices)[row_];
  if (row < 0 || row >= matrix.rows) {
    std::fill_n(out, count, 0.0F);
    return;
  }
  for (int64_t done = 0; done < count;) {
    const int64_t first = has_columns(extent) ? (first_column_ + done) % matrix.columns : 0;
    const int64_t length = std::min(count - done, matrix.columns - first);
    load_row(matrix, row, /*first_column=*/first, /*count=*/length, out + done);
    done += length;
  }
}

void Interpreter::reduce(const Node& node, float* out) const {
  const float* x = values(node.argument[0]);
  switch (node.over) {
    case Over::Row: out[0] = reduce_range(node.combine, x, x + count_); break;
    case Over::Column: std::copy_n(x, count_, out); break;
    case Over::Head:
      for (int64_t head = 0; head < count_; head += graph_.head_size) {
        const int64_t size = std::min<int64_t>(graph_.head_size, count_ - head);
        std::fill_n(out + head, size, reduce_range(node.combine, x + head, x + head + size));
      }
      break;
  }
}

void Interpreter::store(const Bound& result, const detail::Output& output) const {
  if (has_columns(output.extent)) {
    const int64_t row = result.indices ? (*result.indices)[row_] : row_;
    if (!result.indices || (row >= 0 && row < result.matrix.rows))
      store_row(result.matrix, row, first_column_, count_, values(output.node), result.store);
    return;
  }
  const int64_t column = result.indices ? (*result.indices)[row_] : 0;
  if (column >= 0 && column < result.matrix.columns) {
    store_row(result.matrix, row_, column, 1, values(output.node), result.store);
  }
}

}  // namespace stretto::cpu
