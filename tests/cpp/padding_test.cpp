#include "stretto/padding.hpp"

#include <gtest/gtest.h>

#include "arena.hpp"

namespace stretto::test {
namespace {

Matrix listing(Arena& arena, const std::vector<double>& indices) {
  const Matrix matrix = arena.poisoned(DType::Int64, static_cast<int64_t>(indices.size()), 1);
  for (int64_t row = 0; row < matrix.rows; ++row) set(matrix, row, 0, indices[row]);
  return matrix;
}

TEST(Padding, TokensComeBackAndAGradientAtPaddingIsRefused) {
  Arena arena;
  const Context context;
  const Padding padding{listing(arena, {0, 2, 3}), listing(arena, {1}), listing(arena, {0, -1, 1, 2})};
  const Unpad unpad{arena.random(DType::Float32, 4, 5), padding};
  const UnpadOutputs tokens = allocate_outputs(unpad, arena.allocator());
  forward(context, unpad, tokens);
  EXPECT_EQ(values_of(tokens.y.row_range(1, 2)), values_of(unpad.x.row_range(2, 2)));

  const Repad repad{tokens.y, padding, unpad.x, true};
  const RepadOutputs whole = allocate_outputs(repad, arena.allocator());
  forward(context, repad, whole);
  EXPECT_EQ(values_of(whole.y), values_of(unpad.x));

  const Matrix d_whole = arena.poisoned(DType::Float32, 4, 5);
  const Matrix d_tokens = arena.poisoned(DType::Float32, 3, 5);
  backward(context, unpad, tokens, tokens.y, {d_whole});
  backward(context, repad, whole, d_whole, {d_tokens});
  EXPECT_EQ(values_of(d_tokens), values_of(tokens.y));
  EXPECT_THROW(backward(context, repad, whole, unpad.x, {d_tokens}), std::invalid_argument);
}

}  // namespace
}  // namespace stretto::test
