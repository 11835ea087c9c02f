// Exact 64-bit integers in a program. kernels/common/integers.hpp describes their representation.
#pragma once

#include "stretto/value.hpp"

namespace stretto::detail {

struct Integer {
  Value low;
  Value high;
};

/// Reads an operand exactly, without converting it to fp32. It must be bound to an int32 or int64 matrix, and
/// `bits` is 32 or 64 to match.
Integer integer_operand(Value operand, int bits);
/// `whole` must be a whole number.
Integer to_integer(Value whole);
Value to_float(Integer x);

Integer operator+(Integer x, Integer y);
Integer operator-(Integer x, Integer y);
Integer operator*(Integer x, Integer y);
Integer operator&(Integer x, Integer y);
Integer operator|(Integer x, Integer y);
Integer operator^(Integer x, Integer y);
Value operator<(Integer x, Integer y);
Value operator==(Integer x, Integer y);

Integer floor_divide(Integer x, Integer y);
Integer where(Value condition, Integer x, Integer y);
/// Wraps x around as a cast to an integer type of |bits| bits would. A negative `bits` means a signed type.
Integer wrapped(Integer x, int bits);

/// Sums exactly, in digits of `digit_bits` bits. The sum of each digit must fit in fp32. x must fit in `bits`
/// bits, and `bits` must be 64 if x may be negative.
Integer sum(Integer x, int bits, int digit_bits, Axis axis);
Integer amax(Integer x, Axis axis);
Integer pick(Integer x, Value index);

/// The dropout of stretto/value.hpp, for an element whose position is given.
Value dropout_at(Value x, Value probability, Integer seed, Value row, Value column);

}  // namespace stretto::detail
