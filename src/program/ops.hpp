// The primitive operations of a program. Everything else is written in terms of them.
#pragma once

#include <string_view>

namespace stretto::detail {

// Each elementwise operation, with its name and number of arguments. docs/extending.md says what else a new
// one needs. First, Second and Pack are for a word that holds the bits of two adjacent 16-bit elements, and
// have no gradient.
#define STRETTO_ELEMENTWISE_OPS(X)      \
  X(Neg, neg, 1)                        \
  X(Abs, abs, 1)                        \
  X(Exp, exp, 1)                        \
  X(Exp2, exp2, 1)                      \
  X(Expm1, expm1, 1)                    \
  X(Log, log, 1)                        \
  X(Log2, log2, 1)                      \
  X(Log1p, log1p, 1)                    \
  X(Sqrt, sqrt, 1)                      \
  X(Rsqrt, rsqrt, 1)                    \
  X(Reciprocal, reciprocal, 1)          \
  X(Tanh, tanh, 1)                      \
  X(Erf, erf, 1)                        \
  X(Sin, sin, 1)                        \
  X(Cos, cos, 1)                        \
  X(Sigmoid, sigmoid, 1)                \
  X(Relu, relu, 1)                      \
  X(RoundBFloat16, round_bfloat16, 1)   \
  X(RoundFloat16, round_float16, 1)     \
  X(Floor, floor, 1)                    \
  X(Round, round, 1)                    \
  X(Detach, detach, 1)                  \
  X(FirstBFloat16, first_bfloat16, 1)   \
  X(SecondBFloat16, second_bfloat16, 1) \
  X(FirstFloat16, first_float16, 1)     \
  X(SecondFloat16, second_float16, 1)   \
  X(PackBFloat16, pack_bfloat16, 2)     \
  X(PackFloat16, pack_float16, 2)       \
  X(Add, add, 2)                        \
  X(Sub, sub, 2)                        \
  X(Mul, mul, 2)                        \
  X(Div, div, 2)                        \
  X(Pow, pow, 2)                        \
  X(Maximum, maximum, 2)                \
  X(Minimum, minimum, 2)                \
  X(Less, lt, 2)                        \
  X(LessEqual, le, 2)                   \
  X(Equal, eq, 2)                       \
  X(NotEqual, ne, 2)                    \
  X(Where, where, 3)

enum class Op : unsigned char {
#define STRETTO_ENUMERATOR(op, name, arity) op,
  STRETTO_ELEMENTWISE_OPS(STRETTO_ENUMERATOR)
#undef STRETTO_ENUMERATOR
      Accumulator,
  Operand,
  Constant,
  Zero,  // An absent value. Unlike the constant 0, it cancels a product even with infinity.
  RowIndex,
  ColumnIndex,
  RowCount,
  ColumnCount,
  Reduce,
  // If the node's index is not zero, that many first columns of a head and the rest are rotated separately.
  RotateHalf,
  RotatePairs,
  Custom,
  Integer,  // One word of the result of a function in kernels/common/integers.hpp.
  LowWord,  // This and HighWord are the raw bits of an integer operand.
  HighWord,
  // A function with a gradient that the user wrote. Its arguments are (value, input, gradient, upstream). It
  // evaluates to `value`, which receives this node's gradient. `input` receives `gradient`, an expression in
  // which the placeholder `upstream` stands for this node's gradient.
  WithGradient,
  Upstream,
  // Only attention's mods have the rest. An integer among them is one node, which stands for both words.
  ModInput,     // The node's index is a ModInput.
  IndexNumber,  // The node's index counts these, and for the next three it counts the tables.
  Table,        // Only declares a table.
  Load,         // Its arguments are the low words of its indices.
  LoadInteger,
};

enum class ModInput { Score, Batch, Head, Query, Key, Gradient };

struct ElementwiseOp {
  std::string_view name;
  int arity;
  Op op;
};

/// Indexed by Op.
inline constexpr ElementwiseOp kElementwiseOps[] = {
#define STRETTO_ENTRY(op, name, arity) {#name, arity, Op::op},
    STRETTO_ELEMENTWISE_OPS(STRETTO_ENTRY)
#undef STRETTO_ENTRY
};

}  // namespace stretto::detail
