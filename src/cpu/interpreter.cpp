#include "cpu/interpreter.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "cpu/elements.hpp"
#include "kernels/common/integers.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cpu {

using detail::Bound;
using detail::identity;
using detail::Node;
using detail::Op;

namespace {

// Unlike std::max and std::min these keep a NaN, as PyTorch does.
float larger(float x, float y) { return x > y || x != x ? x : y; }
float smaller(float x, float y) { return x < y || x != x ? x : y; }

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
  if (!graph_.customs.empty()) {
    refuse("the custom operation \"", graph_.customs.front().expression,
           "\" is CUDA code, but the tensors are on the ",
           "CPU. Move them to a GPU, or in Python give the operation a `cpu` function.");
  }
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
    default: elementwise(node, out, count);
  }
}

void Interpreter::elementwise(const Node& node, float* out, int64_t count) const {
  const float* first = values(node.argument[0]);
  const float* second = values(node.argument[1]);
  const auto unary = [&](auto function) { std::transform(first, first + count, out, function); };
  const auto binary = [&](auto function) { std::transform(first, first + count, second, out, function); };
  switch (node.op) {
    case Op::Neg: return unary(std::negate<>());
    case Op::Abs: return unary([](float x) { return std::fabs(x); });
    case Op::Exp: return unary([](float x) { return std::exp(x); });
    case Op::Exp2: return unary([](float x) { return std::exp2(x); });
    case Op::Expm1: return unary([](float x) { return std::expm1(x); });
    case Op::Log: return unary([](float x) { return std::log(x); });
    case Op::Log2: return unary([](float x) { return std::log2(x); });
    case Op::Log1p: return unary([](float x) { return std::log1p(x); });
    case Op::Sqrt: return unary([](float x) { return std::sqrt(x); });
    case Op::Reciprocal: return unary([](float x) { return 1 / x; });
    case Op::Rsqrt: return unary([](float x) { return 1 / std::sqrt(x); });
    case Op::Tanh: return unary([](float x) { return std::tanh(double{x}); });
    case Op::Erf: return unary([](float x) { return std::erf(x); });
    case Op::Sin: return unary([](float x) { return std::sin(x); });
    case Op::Cos: return unary([](float x) { return std::cos(x); });
    case Op::Sigmoid: return unary([](float x) { return 1 / (1 + std::exp(-x)); });
    case Op::Relu: return unary([](float x) { return larger(x, 0); });
    case Op::RoundBFloat16: return unary([](float x) { return round_to(DType::BFloat16, x); });
    case Op::RoundFloat16: return unary([](float x) { return round_to(DType::Float16, x); });
    case Op::Floor: return unary([](float x) { return std::floor(x); });
    case Op::Round: return unary([](float x) { return std::nearbyint(x); });
    case Op::Detach: return unary(std::identity());
    case Op::FirstBFloat16: return unary([](float x) { return unpacked(DType::BFloat16, x, 0); });
    case Op::SecondBFloat16: return unary([](float x) { return unpacked(DType::BFloat16, x, 1); });
    case Op::PackBFloat16: return binary([](float x, float y) { return packed(DType::BFloat16, x, y); });
    case Op::FirstFloat16: return unary([](float x) { return unpacked(DType::Float16, x, 0); });
    case Op::SecondFloat16: return unary([](float x) { return unpacked(DType::Float16, x, 1); });
    case Op::PackFloat16: return binary([](float x, float y) { return packed(DType::Float16, x, y); });
    case Op::Add: return binary(std::plus<>());
    case Op::Sub: return binary(std::minus<>());
    case Op::Mul: return binary(std::multiplies<>());
    case Op::Div: return binary(std::divides<>());
    case Op::Pow: return binary([](float x, float y) { return std::pow(x, y); });
    case Op::Maximum: return binary([](float x, float y) { return larger(x, y); });
    case Op::Minimum: return binary([](float x, float y) { return smaller(x, y); });
    case Op::Less: return binary(std::less<>());
    case Op::LessEqual: return binary(std::less_equal<>());
    case Op::Equal: return binary(std::equal_to<>());
    case Op::NotEqual: return binary(std::not_equal_to<>());
    case Op::Where: {
      const float* third = values(node.argument[2]);
      for (int64_t i = 0; i < count; ++i) out[i] = first[i] != 0 ? second[i] : third[i];
      return;
    }
    case Op::Integer: {
      // A node's unused arguments are node 0, and its function ignores them.
      const float* third = values(node.argument[2]);
      const float* fourth = values(node.argument[3]);
      for (int64_t i = 0; i < count; ++i)
        out[i] = abi::integer_function(node.index, first[i], second[i], third[i], fourth[i]);
      return;
    }
    default:
      throw std::logic_error(text("the CPU back end has no operation number ", static_cast<int>(node.op)));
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
