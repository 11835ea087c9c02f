// The vocabulary of programs. A Value stands for a number, a value per row or per column, or a value
// per element, and operations broadcast. All maths is fp32; a comparison gives 1 or 0.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stretto/kinds.hpp"

namespace stretto {

namespace detail {
class Trace;
}

/// Exists only while a program is being traced.
class Value {
 public:
  Value(double constant);  // NOLINT(google-explicit-constructor): so that `x * 2` reads as maths.

 private:
  friend class detail::Trace;
  Value(int node, uint64_t trace) : node_(node), trace_(trace) {}

  int node_;
  uint64_t trace_;
};

Value operator-(Value x);
Value operator+(Value x, Value y);
Value operator-(Value x, Value y);
Value operator*(Value x, Value y);
Value operator/(Value x, Value y);
Value operator<(Value x, Value y);
Value operator<=(Value x, Value y);
Value operator>(Value x, Value y);
Value operator>=(Value x, Value y);
Value operator==(Value x, Value y);
Value operator!=(Value x, Value y);
Value operator!(Value x);
Value operator&&(Value x, Value y);
Value operator||(Value x, Value y);

Value abs(Value x);
Value exp(Value x);
Value exp2(Value x);
Value expm1(Value x);
Value log(Value x);
Value log2(Value x);
Value log1p(Value x);
Value sqrt(Value x);
Value rsqrt(Value x);
Value tanh(Value x);
Value erf(Value x);
Value sin(Value x);
Value cos(Value x);
Value floor(Value x);
/// Rounds to a whole number, with ties to even.
Value round(Value x);
Value sign(Value x);
Value lerp(Value start, Value end, Value weight);
Value pow(Value base, Value exponent);
Value maximum(Value x, Value y);
Value minimum(Value x, Value y);
Value where(Value condition, Value x, Value y);
Value clamp_min(Value x, Value low);
Value clamp_max(Value x, Value high);
/// Rounds to a floating dtype. Gradients pass through unrounded.
Value round_to(Value x, DType dtype);
/// The same value, through which no gradient flows.
Value detach(Value x);

Value sigmoid(Value x);
Value relu(Value x);
Value leaky_relu(Value x, Value slope);
Value elu(Value x, Value alpha = 1);
Value log_sigmoid(Value x);
Value mish(Value x);
Value silu(Value x);
Value gelu(Value x);
Value gelu_tanh(Value x);
Value softplus(Value x, Value beta = 1, Value threshold = 20);

/// Positions are fp32 too, so they are refused in problems of more than 2^24 rows or columns.
Value row_index();
Value column_index();
Value row_count();
Value column_count();

/// Makes each element zero with the given probability, and scales the rest to keep the mean. `seed` is an
/// operand that is bound to one int64. The same seed drops the same positions, so give each call a new one.
Value dropout(Value x, Value probability, Value seed);

/// A range to reduce over: a row's columns, a column's rows, or each run of `head_size` columns. A row
/// gives a value per row and a column one per column. A head's total is repeated across the head.
struct Axis {
  static constexpr Axis row() { return {Over::Row, 0}; }
  static constexpr Axis column() { return {Over::Column, 0}; }
  static constexpr Axis head(int head_size) { return {Over::Head, head_size}; }

  Over over;
  int head_size;
};

Value sum(Value x, Axis axis = Axis::row());
Value mean(Value x, Axis axis = Axis::row());
Value amax(Value x, Axis axis = Axis::row());
Value amin(Value x, Axis axis = Axis::row());
Value logsumexp(Value x, Axis axis = Axis::row());
/// The Euclidean norm. Like that of `standard_deviation`, its gradient is zero where it is zero.
Value norm(Value x, Axis axis = Axis::row());
/// These two divide by the number of values less `correction`.
Value variance(Value x, Value correction = 1, Axis axis = Axis::row());
Value standard_deviation(Value x, Value correction = 1, Axis axis = Axis::row());
/// x divided by the larger of its norm and eps.
Value normalize(Value x, Value eps, Axis axis = Axis::row());
Value softmax(Value x, Axis axis = Axis::row());
Value log_softmax(Value x, Axis axis = Axis::row());
Value rms_norm(Value x, Value eps, Axis axis = Axis::row());
Value layer_norm(Value x, Value eps, Axis axis = Axis::row());
/// Each row's value in the column that `index` names, or NaN where there is no such column.
Value pick(Value x, Value index);

/// (a, b) -> (-b, a) for the two halves of every head. One program has one head size.
Value rotate_half(Value x, int head_size);
/// (a, b) -> (-b, a) for the columns 2j and 2j + 1, as in interleaved RoPE. A program may not use both
/// rotations. A tile operand that repeats stays in the fused GEMM if it is `head_size` wide.
Value rotate_pairs(Value x, int head_size);
Value rope(Value x, Value cos, Value sin, int head_size);

/// A CUDA expression in up to four floats named x, y, z and w, with its derivative by each of them.
struct CustomOp {
  std::string expression;
  std::vector<std::string> derivatives;

  bool operator==(const CustomOp&) const = default;
};
Value custom(const CustomOp& op, const std::vector<Value>& arguments);

}  // namespace stretto
