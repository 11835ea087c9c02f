// The functions of stretto/value.hpp, in terms of primitive operations. Where a function is not
// differentiable, it is written so that the derived gradient matches PyTorch's.
#include "stretto/value.hpp"

#include <limits>
#include <numbers>

#include "program/gelu.hpp"
#include "program/integer.hpp"
#include "program/trace.hpp"
#include "program/user_text.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto {

using detail::Node;
using detail::Op;
using detail::Trace;

namespace {

Value reduce(Combine combine, Value x, Axis axis, int mark = 0) {
  if (axis.over == Over::Head) Trace::graph().set_head_size(axis.head_size);
  Node node = Node::reduction(combine, axis.over, Trace::node(x));
  node.index = mark;
  return Trace::add(node);
}

Value length_of(Axis axis) {
  if (axis.over == Over::Head) return axis.head_size;
  return axis.over == Over::Row ? column_count() : row_count();
}

/// The value to subtract before exp. The result does not depend on it, so neither does the gradient.
Value stabilising_shift(Value x, Axis axis) {
  const Value largest = detail::amax_as_shift(x, axis);
  return where(abs(largest) == std::numeric_limits<double>::infinity(), 0, largest);
}

/// A square root whose gradient at zero is zero, where that of sqrt is infinite.
Value root_of(Value squares) { return where(squares == 0, 0, sqrt(where(squares == 0, 1, squares))); }

}  // namespace

Value::Value(double constant) : Value(Trace::add(Node::constant_of(static_cast<float>(constant)))) {}

Value operator-(Value x) { return Trace::add(Op::Neg, {x}); }
Value operator+(Value x, Value y) { return Trace::add(Op::Add, {x, y}); }
Value operator-(Value x, Value y) { return Trace::add(Op::Sub, {x, y}); }
Value operator*(Value x, Value y) { return Trace::add(Op::Mul, {x, y}); }
Value operator/(Value x, Value y) { return Trace::add(Op::Div, {x, y}); }
Value operator<(Value x, Value y) { return Trace::add(Op::Less, {x, y}); }
Value operator<=(Value x, Value y) { return Trace::add(Op::LessEqual, {x, y}); }
Value operator>(Value x, Value y) { return y < x; }
Value operator>=(Value x, Value y) { return y <= x; }
Value operator==(Value x, Value y) { return Trace::add(Op::Equal, {x, y}); }
Value operator!=(Value x, Value y) { return Trace::add(Op::NotEqual, {x, y}); }
Value operator!(Value x) { return x == 0; }
Value operator&&(Value x, Value y) { return where(x, y != 0, 0); }
Value operator||(Value x, Value y) { return where(x, 1, y != 0); }

Value abs(Value x) { return Trace::add(Op::Abs, {x}); }
Value exp(Value x) { return Trace::add(Op::Exp, {x}); }
Value exp2(Value x) { return Trace::add(Op::Exp2, {x}); }
Value expm1(Value x) { return Trace::add(Op::Expm1, {x}); }
Value log(Value x) { return Trace::add(Op::Log, {x}); }
Value log2(Value x) { return Trace::add(Op::Log2, {x}); }
Value log1p(Value x) { return Trace::add(Op::Log1p, {x}); }
Value sqrt(Value x) { return Trace::add(Op::Sqrt, {x}); }
Value rsqrt(Value x) { return Trace::add(Op::Rsqrt, {x}); }
Value tanh(Value x) { return Trace::add(Op::Tanh, {x}); }
Value erf(Value x) { return Trace::add(Op::Erf, {x}); }
Value sin(Value x) { return Trace::add(Op::Sin, {x}); }
Value cos(Value x) { return Trace::add(Op::Cos, {x}); }
Value floor(Value x) { return Trace::add(Op::Floor, {x}); }
Value round(Value x) { return Trace::add(Op::Round, {x}); }
Value sign(Value x) { return (x > 0) - (x < 0); }
Value maximum(Value x, Value y) { return Trace::add(Op::Maximum, {x, y}); }
Value minimum(Value x, Value y) { return Trace::add(Op::Minimum, {x, y}); }
Value where(Value condition, Value x, Value y) { return Trace::add(Op::Where, {condition, x, y}); }
Value clamp_min(Value x, Value low) { return where(x < low || low != low, low, x); }
Value clamp_max(Value x, Value high) { return where(x > high || high != high, high, x); }
Value detach(Value x) { return Trace::add(Op::Detach, {x}); }

Value lerp(Value start, Value end, Value weight) {
  // Measuring from the nearer end makes the weights 0 and 1 exact.
  return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight));
}

Value pow(Value base, Value exponent) {
  const Node power = Trace::graph()[Trace::node(exponent)];
  if (power.op == Op::Constant) {
    if (power.constant == 1) return base;
    if (power.constant == 2) return base * base;
    if (power.constant == 3) return base * base * base;
    if (power.constant == 4) return pow(base * base, 2);
    if (power.constant == 0.5F) return sqrt(base);
    if (power.constant == -0.5F) return rsqrt(base);
    if (power.constant == -1 || power.constant == -2) return 1 / pow(base, -power.constant);
  }
  return Trace::add(Op::Pow, {base, exponent});
}

Value round_to(Value x, DType dtype) {
  require(is_floating(dtype), "round_to was given ", dtype, ", but needs float32, bfloat16 or float16.");
  if (dtype == DType::Float32) return x;
  return Trace::add(dtype == DType::BFloat16 ? Op::RoundBFloat16 : Op::RoundFloat16, {x});
}

Value sigmoid(Value x) { return Trace::add(Op::Sigmoid, {x}); }
Value relu(Value x) { return Trace::add(Op::Relu, {x}); }
Value leaky_relu(Value x, Value slope) { return where(x > 0, x, x * slope); }
Value elu(Value x, Value alpha) { return where(x > 0, x, alpha * expm1(where(x > 0, 0, x))); }
Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
Value mish(Value x) { return x * tanh(softplus(x)); }
Value silu(Value x) { return x * sigmoid(x); }
Value gelu(Value x) { return x * (0.5 + 0.5 * erf(x * (1 / std::numbers::sqrt2))); }
Value gelu_tanh(Value x) { return x * sigmoid(detail::gelu_tanh_logit(x)); }

Value softplus(Value x, Value beta, Value threshold) {
  const Value linear = x * beta > threshold;
  // The branch not taken must stay finite, or its gradient would be zero times infinity.
  return where(linear, x, log1p(exp(where(linear, 0, x * beta))) / beta);
}

Value row_index() { return Trace::add(Op::RowIndex); }
Value column_index() { return Trace::add(Op::ColumnIndex); }
Value row_count() { return Trace::add(Op::RowCount); }
Value column_count() { return Trace::add(Op::ColumnCount); }

Value dropout(Value x, Value probability, Value seed) {
  constexpr int kSeedBits = 64;
  return detail::dropout_at(x, probability, detail::integer_operand(seed, kSeedBits), row_index(),
                            column_index());
}

Value sum(Value x, Axis axis) { return reduce(Combine::Sum, x, axis); }
Value mean(Value x, Axis axis) { return sum(x, axis) / length_of(axis); }
Value amax(Value x, Axis axis) { return reduce(Combine::Max, x, axis); }
Value amin(Value x, Axis axis) { return reduce(Combine::Min, x, axis); }

Value detail::amax_as_shift(Value x, Axis axis) { return reduce(Combine::Max, detach(x), axis, kOnlyAShift); }

Value logsumexp(Value x, Axis axis) {
  const Value shift = stabilising_shift(x, axis);
  return log(sum(exp(x - shift), axis)) + shift;
}

Value norm(Value x, Axis axis) { return root_of(sum(x * x, axis)); }

Value variance(Value x, Value correction, Axis axis) {
  const Value centred = x - mean(x, axis);
  return sum(centred * centred, axis) / maximum(length_of(axis) - correction, 0);
}

Value standard_deviation(Value x, Value correction, Axis axis) {
  return root_of(variance(x, correction, axis));
}
Value normalize(Value x, Value eps, Axis axis) { return x / clamp_min(norm(x, axis), eps); }

Value softmax(Value x, Axis axis) {
  const Value weight = exp(x - stabilising_shift(x, axis));
  return weight / sum(weight, axis);
}

Value log_softmax(Value x, Axis axis) {
  const Value shifted = x - stabilising_shift(x, axis);
  return shifted - log(sum(exp(shifted), axis));
}

Value rms_norm(Value x, Value eps, Axis axis) { return x * rsqrt(mean(x * x, axis) + eps); }
Value layer_norm(Value x, Value eps, Axis axis) { return rms_norm(x - mean(x, axis), eps, axis); }

Value pick(Value x, Value index) {
  const Value picked = where(index >= 0 && index < column_count(), sum(where(column_index() == index, x, 0)),
                             std::numeric_limits<double>::quiet_NaN());
  Trace::graph().picks.push_back({Trace::node(index), Trace::node(picked)});
  return picked;
}

Value rotate_half(Value x, int head_size) {
  require(head_size % 2 == 0, "rotate_half needs an even head size, but got ", head_size, ".");
  Trace::graph().set_head_size(head_size);
  return Trace::add(Op::RotateHalf, {x});
}

Value detail::rotate_half_in_parts(Value x, int head_size, int width) {
  Trace::graph().set_head_size(head_size);
  return Trace::add(
      {.op = Op::RotateHalf, .arity = 1, .argument = {Trace::node(x)}, .index = width % head_size});
}

Value rotate_pairs(Value x, int head_size) {
  require(head_size % 2 == 0, "rotate_pairs needs an even head size, but got ", head_size, ".");
  Trace::graph().set_head_size(head_size);
  return Trace::add(Op::RotatePairs, {x});
}

Value rope(Value x, Value cos, Value sin, int head_size) { return x * cos + rotate_half(x, head_size) * sin; }

Value custom(const CustomOp& op, const std::vector<Value>& arguments) {
  detail::require_expression(op.expression);
  for (const std::string& derivative : op.derivatives) detail::require_expression(derivative);
  const std::string quote = detail::in_quotes(op.expression);
  require(!arguments.empty() && arguments.size() <= detail::kMaxArguments, "the custom operation ", quote,
          " was given ", arguments.size(), " arguments, but takes 1 to ", detail::kMaxArguments, ".");
  require(op.derivatives.empty() || op.derivatives.size() == arguments.size(), "the custom operation ", quote,
          " has ", op.derivatives.size(), " derivatives but ", arguments.size(),
          " arguments. Give one for each.");

  Node node{.op = Op::Custom, .arity = count_of(arguments), .index = Trace::graph().add_custom(op)};
  for (int i = 0; i < node.arity; ++i) node.argument.at(i) = Trace::node(arguments[i]);
  return Trace::add(node);
}

}  // namespace stretto
