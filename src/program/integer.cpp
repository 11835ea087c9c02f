#include "program/integer.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "kernels/common/integers.hpp"
#include "program/trace.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

using abi::IntegerOp;

constexpr int kBits = 64;
// Three digits of this many bits cover a 64-bit integer, and fp32 holds each digit exactly.
constexpr int kWideDigitBits = 22;

Value word(IntegerOp op, bool is_high, const Values& arguments) {
  Node node{.op = Op::Integer, .arity = count_of(arguments), .index = abi::integer_code(op, is_high)};
  std::transform(arguments.begin(), arguments.end(), node.argument.begin(), Trace::node);
  return Trace::add(node);
}

Integer both_words(IntegerOp op, const Values& arguments) {
  return {word(op, false, arguments), word(op, true, arguments)};
}

Values words_of(Integer x, Integer y) { return {x.low, x.high, y.low, y.high}; }

/// `exponent` may be up to 63, where the result wraps around to -2^63.
Integer power_of_two(int exponent) {
  if (exponent == kBits - 1) return power_of_two(exponent - 1) * to_integer(2);
  return to_integer(std::ldexp(1.0, exponent));
}

/// The digit of `bits` bits that starts at bit `first`. The topmost digit of a 64-bit integer is signed.
Value digit(Integer x, int first, int bits) {
  if (first == kBits - 1) return -(x < to_integer(0));
  const Integer shifted = floor_divide(x, power_of_two(first));
  return to_float(first + bits >= kBits ? shifted : shifted & (power_of_two(bits) - to_integer(1)));
}

/// Applies `of_digit` to each digit of x, starting with the topmost, and recombines the results into an
/// integer.
Integer map_digits(Integer x, int bits, int digit_bits, const std::function<Value(Value)>& of_digit) {
  Integer total = to_integer(0);
  for (int first = (bits - 1) / digit_bits * digit_bits; first >= 0; first -= digit_bits)
    total = total * power_of_two(digit_bits) + to_integer(of_digit(digit(x, first, digit_bits)));
  return total;
}

}  // namespace

Value dropout_at(Value x, Value probability, Integer seed, Value row, Value column) {
  const Value drawn = word(IntegerOp::Uniform, false, {seed.low, seed.high, row, column});
  return x * stretto::where(drawn < probability, 0, 1 / (1 - probability));
}

Integer integer_operand(Value operand, int bits) {
  require(Trace::graph()[Trace::node(operand)].op == Op::Operand && (bits == kBits || bits == kBits / 2),
          "only an operand can be read as an integer, of 32 or 64 bits.");
  const Value low = Trace::add(Op::LowWord, {operand});
  return {low, bits == kBits ? Trace::add(Op::HighWord, {operand}) : word(IntegerOp::FromWord, true, {low})};
}

Integer to_integer(Value whole) { return both_words(IntegerOp::FromFloat, {whole}); }
Value to_float(Integer x) { return word(IntegerOp::ToFloat, false, {x.low, x.high}); }

Integer operator+(Integer x, Integer y) { return both_words(IntegerOp::Add, words_of(x, y)); }
Integer operator-(Integer x, Integer y) { return both_words(IntegerOp::Sub, words_of(x, y)); }
Integer operator*(Integer x, Integer y) { return both_words(IntegerOp::Mul, words_of(x, y)); }
Integer operator&(Integer x, Integer y) { return both_words(IntegerOp::And, words_of(x, y)); }
Integer operator|(Integer x, Integer y) { return both_words(IntegerOp::Or, words_of(x, y)); }
Integer operator^(Integer x, Integer y) { return both_words(IntegerOp::Xor, words_of(x, y)); }
Value operator<(Integer x, Integer y) { return word(IntegerOp::Less, false, words_of(x, y)); }
Value operator==(Integer x, Integer y) { return word(IntegerOp::Equal, false, words_of(x, y)); }

Integer floor_divide(Integer x, Integer y) { return both_words(IntegerOp::FloorDivide, words_of(x, y)); }

Integer where(Value condition, Integer x, Integer y) {
  return {stretto::where(condition, x.low, y.low), stretto::where(condition, x.high, y.high)};
}

Integer wrapped(Integer x, int bits) {
  require(bits != 0 && std::abs(bits) <= kBits / 2, "an integer cannot wrap around at ", bits, " bits.");
  const Integer offset = bits < 0 ? power_of_two(-bits - 1) : to_integer(0);
  return ((x + offset) & (power_of_two(std::abs(bits)) - to_integer(1))) - offset;
}

Integer sum(Integer x, int bits, int digit_bits, Axis axis) {
  require(digit_bits > 0 && digit_bits <= kWideDigitBits && bits > 0 && bits <= kBits, "an integer of ", bits,
          " bits cannot be summed in digits of ", digit_bits, ".");
  return map_digits(x, bits, digit_bits, [axis](Value each) { return sum(each, axis); });
}

Integer amax(Integer x, Axis axis) {
  // At each digit, only the elements that tied for the maximum in all higher digits are considered.
  std::optional<Value> competes;
  return map_digits(x, kBits, kWideDigitBits, [&](Value each) {
    const Value largest = amax(competes ? where(*competes, each, -1) : each, axis);
    competes = competes.value_or(1) && each == largest;
    return largest;
  });
}

Integer pick(Integer x, Value index) {
  return map_digits(x, kBits, kWideDigitBits, [index](Value each) { return pick(each, index); });
}

}  // namespace stretto::detail
