// A small, ragged call of each operation, through the public headers alone.
#pragma once

#include <functional>

#include "arena.hpp"
#include "stretto/stretto.hpp"

namespace stretto::test {

struct Input {
  Matrix value;
  Matrix gradient;
};

struct Operation;
using MakeOperation = void (*)(Operation&, DType, Precision);

struct Operation {
  Operation(MakeOperation make, DType dtype, Precision precision) { make(*this, dtype, precision); }
  Operation(const Operation&) = delete;  // Its functions refer to it.

  Arena arena;
  std::vector<Input> inputs;
  Matrix result;
  Matrix upstream;
  std::function<void(const Context&)> forward;
  std::function<void(const Context&)> backward = [](const Context&) {};

  Input input(DType dtype, int64_t rows, int64_t columns, double deviation = 1);
  /// Also makes a random gradient for it.
  void set_result(const Matrix& output);
};

void mlp(Operation& call, DType dtype, Precision precision);
void with_epilogue(Operation& call, DType dtype, Precision precision);
void layer_before_attention(Operation& call, DType dtype, Precision precision);
void layer_after_attention(Operation& call, DType dtype, Precision precision);
void experts(Operation& call, DType dtype, Precision precision);
/// These have no low precision.
void norm(Operation& call, DType dtype, Precision);
void mean_loss(Operation& call, DType dtype, Precision);
void token_losses(Operation& call, DType dtype, Precision);
void weighted_loss(Operation& call, DType dtype, Precision);
void distillation(Operation& call, DType dtype, Precision);
void top_logprobs(Operation& call, DType dtype, Precision);
void logprobs(Operation& call, DType dtype, Precision);
/// These have no gradients either.
void polar_by_gram(Operation& call, DType dtype, Precision);
void polar_by_rational_step(Operation& call, DType dtype, Precision);
/// It has no gradients. With any `precision` its pages are FP8.
void paged_decoding(Operation& call, DType dtype, Precision precision);

}  // namespace stretto::test
