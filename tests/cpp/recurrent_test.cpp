// Linear attention through the public headers. The Python tests hold its results to an fp64 reference.
#include <gtest/gtest.h>

#include "arena.hpp"
#include "stretto/stretto.hpp"

namespace stretto::test {
namespace {

constexpr int64_t kTokens = 11;
constexpr int64_t kHeads = 2;

/// Three packed sequences, of which one is empty, and a last token outside them.
class PackedRecurrence : public testing::Test {
 protected:
  Tensor random(std::initializer_list<int64_t> sizes) {
    Tensor tensor = Tensor::contiguous(nullptr, DType::Float32, sizes);
    tensor.data = arena.random(DType::Float32, tensor.elements(), 1).data;
    return tensor;
  }
  static Matrix as_row(const Tensor& tensor) {
    return Matrix::row_major(tensor.data, tensor.dtype, 1, tensor.elements());
  }
  Tensor like(const Tensor& tensor) {
    Tensor other = tensor;
    other.data = random({tensor.elements()}).data;
    return other;
  }

  /// Compares the gradient of an element of each input with a central difference. `inputs` are pairs of an
  /// argument and its entry in `gradients`.
  template <class Call, class Gradients>
  void expect_gradients(const Call& call, const Gradients& gradients,
                        std::initializer_list<std::pair<Tensor, std::optional<Tensor>>> inputs) {
    const RecurrenceOutputs outputs = allocate_outputs(call, arena.allocator());
    const Tensor state = outputs.final_state.value();
    const Tensor d_out = like(outputs.out);
    const Tensor d_state = like(state);
    const auto loss = [&] {
      forward({}, call, outputs);
      return product_at(as_row(outputs.out), as_row(d_out), 0, 0) +
             product_at(as_row(state), as_row(d_state), 0, 0);
    };
    backward({}, call, {d_out, d_state}, gradients);
    for (const auto& [input, gradient] : inputs) {
      constexpr double kStep = 1e-2;
      constexpr int64_t kElement = 5;
      const double value = get(as_row(input), 0, kElement);
      const auto loss_at = [&, row = as_row(input)](double changed) {
        set(row, 0, kElement, changed);
        return loss();
      };
      const double slope = (loss_at(value + kStep) - loss_at(value - kStep)) / (2 * kStep);
      set(as_row(input), 0, kElement, value);
      EXPECT_NEAR(get(as_row(gradient.value()), 0, kElement), slope, 0.01 * (1 + std::abs(slope)));
    }
  }

  Arena arena;
  std::vector<int32_t> boundaries = {0, 4, 4, 10};
  Tensor cu_seqlens = Tensor::contiguous(boundaries.data(), DType::Int32, {4});
};

TEST_F(PackedRecurrence, AgreesWithFiniteDifferences) {
  const Recurrence call{.query = random({1, 2 * kTokens, 1, 3}),
                        .key = random({1, 2 * kTokens, 1, 3}),
                        .value = random({1, 2 * kTokens, kHeads, 5}),
                        .log_decay = random({1, kTokens, kHeads, 3}),
                        .beta = random({1, kTokens, kHeads}),
                        .own_beta = random({1, kTokens, kHeads}),
                        .initial_state = random({3, kHeads, 3, 5}),
                        .cu_seqlens = cu_seqlens,
                        .normalizes = true,
                        .rank = 2,
                        .returns_final_state = true};
  const RecurrenceGradients d{like(call.query), like(call.key),  like(call.value), like(call.log_decay),
                              like(call.beta),  like(call.beta), std::nullopt,     random({3, kHeads, 3, 5})};
  expect_gradients(call, d,
                   {{call.query, d.query},
                    {call.key, d.key},
                    {call.value, d.value},
                    {call.log_decay, d.log_decay},
                    {call.beta, d.beta},
                    {call.own_beta.value(), d.own_beta},
                    {call.initial_state.value(), d.initial_state}});
}

TEST_F(PackedRecurrence, HasAConvolution) {
  const CausalConv call{.x = random({1, kTokens, 3}),
                        .weight = random({3, 6}),
                        .initial_state = random({3, 3, 6}),
                        .cu_seqlens = cu_seqlens,
                        .applies_silu = true,
                        .returns_final_state = true};
  const CausalConvGradients d{
      .x = like(call.x), .weight = like(call.weight), .initial_state = random({3, 3, 6})};
  expect_gradients(call, d,
                   {{call.x, d.x}, {call.weight, d.weight}, {call.initial_state.value(), d.initial_state}});
  boundaries[1] = kTokens + 1;
  EXPECT_THROW(forward({}, call, allocate_outputs(call, arena.allocator())), std::out_of_range);
}

}  // namespace
}  // namespace stretto::test
