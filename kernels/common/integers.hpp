// Arithmetic on 64-bit integers, for programs whose values are all 32 bits wide. Host and device code share
// this file.
//
// An integer is two values, which hold the bits of its low and high word. Those are only ever moved, selected
// or passed to these functions, so their bits survive being stored as fp32. Each word of a result is a
// separate call, and the compiler merges the two calls.
#pragma once

namespace stretto::abi {

enum class IntegerOp {
  // These take the integers (a, b) and (c, d), low word first. They wrap around, and a division by zero gives
  // zero.
  Add,
  Sub,
  Mul,
  FloorDivide,
  And,
  Or,
  Xor,
  // These take one value: a whole number in fp32, or the bits of an int32.
  FromFloat,
  FromWord,
  // These return an ordinary fp32.
  Less,
  Equal,
  ToFloat,
  // This takes the seed (a, b), and a row and a column in fp32. It returns a random fp32 in [0, 1).
  Uniform,
};

namespace integers {

using Bits = unsigned long long;  // NOLINT(google-runtime-int): device code has no <cstdint>.
using Signed = long long;         // NOLINT(google-runtime-int)
constexpr int kWordBits = 32;

constexpr Bits joined(float low, float high) {
  return Bits{__builtin_bit_cast(unsigned, high)} << kWordBits | __builtin_bit_cast(unsigned, low);
}

constexpr Bits floor_divide(Signed x, Signed y) {
  if (y == 0 || y == -1) return static_cast<Bits>(x) * static_cast<Bits>(y);
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

constexpr Bits result_of(IntegerOp op, float first, Bits x, Bits y) {
  constexpr float kEnd = 0x1p63F;
  switch (op) {
    case IntegerOp::Add: return x + y;
    case IntegerOp::Sub: return x - y;
    case IntegerOp::Mul: return x * y;
    case IntegerOp::FloorDivide: return floor_divide(static_cast<Signed>(x), static_cast<Signed>(y));
    case IntegerOp::And: return x & y;
    case IntegerOp::Or: return x | y;
    case IntegerOp::Xor: return x ^ y;
    case IntegerOp::FromWord: return Signed{__builtin_bit_cast(int, first)};
    default: return first > -kEnd && first < kEnd ? static_cast<Signed>(first) : 0;
  }
}

/// A bijection in which every bit of the result depends on every bit of x. The constants are MurmurHash3's.
constexpr unsigned mixed(unsigned x) {
  x = (x ^ x >> 16) * 0x85ebca6bU;
  x = (x ^ x >> 13) * 0xc2b2ae35U;
  return x ^ x >> 16;
}

/// A hash of the seed and the position, so the backward pass finds the same number without reading a mask.
constexpr float uniform(Bits seed, Bits position) {
  constexpr unsigned kOne = 0x3f800000U;
  constexpr int kOtherBits = 9;  // The sign and the exponent.
  const auto of_row = mixed(static_cast<unsigned>(seed ^ position));
  const auto of_column = mixed(static_cast<unsigned>((seed ^ position) >> kWordBits));
  return __builtin_bit_cast(float, mixed(of_row + of_column) >> kOtherBits | kOne) - 1;
}

}  // namespace integers

/// Packs an operation, and which word of its result is wanted, into a graph node's `index`.
constexpr int integer_code(IntegerOp op, bool is_high) {
  return 2 * static_cast<int>(op) + (is_high ? 1 : 0);
}

constexpr float integer_function(int code, float a, float b = 0, float c = 0, float d = 0) {
  using integers::Signed;
  const auto op = static_cast<IntegerOp>(code / 2);
  const integers::Bits x = integers::joined(a, b);
  const integers::Bits y = integers::joined(c, d);
  if (op == IntegerOp::Less) return static_cast<Signed>(x) < static_cast<Signed>(y) ? 1.0F : 0.0F;
  if (op == IntegerOp::Uniform) return integers::uniform(x, y);
  if (op == IntegerOp::Equal) return x == y ? 1.0F : 0.0F;
  if (op == IntegerOp::ToFloat) return static_cast<float>(static_cast<Signed>(x));
  const integers::Bits result = integers::result_of(op, a, x, y);
  return __builtin_bit_cast(float, static_cast<unsigned>(result >> code % 2 * integers::kWordBits));
}

}  // namespace stretto::abi
