// Attention through the public headers. The Python tests hold its results to an fp64 reference.
#include <gtest/gtest.h>

#include <algorithm>

#include "arena.hpp"
#include "backend/diagnostics.hpp"
#include "stretto/stretto.hpp"

namespace stretto::test {
namespace {

constexpr int64_t kHeads = 4;
constexpr int64_t kTokens = 11;
constexpr int64_t kSize = 8;

/// Two packed sequences and a last row outside them, with two heads on each KV head.
class PackedAttention : public testing::Test {
 protected:
  Tensor random(DType dtype, int64_t heads) {
    void* data = arena.random(dtype, kTokens * heads, kSize).data;
    return Tensor::contiguous(data, dtype, {1, kTokens, heads, kSize}).transposed(1, 2);
  }
  static Matrix as_matrix(const Tensor& tensor) {
    return Matrix::row_major(tensor.data, tensor.dtype, tensor.elements(), 1);
  }
  Attention call_in(DType dtype) {
    return {.query = random(dtype, kHeads),
            .key = random(dtype, kHeads / 2),
            .value = random(dtype, kHeads / 2),
            .cu_seqlens = Tensor::contiguous(boundaries.data(), DType::Int32, {3}),
            .softcap = 2.0,
            .is_causal = true};
  }

  Arena arena;
  std::vector<int32_t> boundaries = {0, 3, 10};
};

TEST_F(PackedAttention, AgreesWithFiniteDifferences) {
  const Attention call = call_in(DType::Float32);
  const AttentionOutputs outputs = allocate_outputs(call, arena.allocator());
  EXPECT_EQ(outputs.out.strides[1], kSize);
  const Tensor upstream = random(DType::Float32, kHeads);
  const auto loss = [&] {
    forward({}, call, outputs);
    return product_at(as_matrix(outputs.out).transposed(), as_matrix(upstream).transposed(), 0, 0);
  };
  const double before = loss();
  const Attention d = call_in(DType::Float32);
  backward({}, call, outputs, {.out = upstream}, {.query = d.query, .key = d.key, .value = d.value});

  constexpr double kStep = 1e-2;
  constexpr int64_t kElement = 45;
  for (const auto& [input, gradient] :
       {std::pair(call.query, d.query), {call.key, d.key}, {call.value, d.value}}) {
    const double value = get(as_matrix(input), kElement, 0);
    set(as_matrix(input), kElement, 0, value + kStep);
    EXPECT_NEAR((loss() - before) / kStep, get(as_matrix(gradient), kElement, 0), 0.01);
    set(as_matrix(input), kElement, 0, value);
  }
}

TEST_F(PackedAttention, TakesModsAndGivesATableItsGradient) {
  const Mod biased =
      Mod::trace("biased", [](mod::Score score, mod::Position at, mod::Table bias, Number gain) {
        return score * gain + bias(at.head, minimum(abs(at.query - at.key), 2));
      });
  const Mod dilated = Mod::trace("dilated", [](mod::Position at, mod::IndexNumber step) {
    return (at.query - at.key + 3000000000) % step != 1;
  });
  const auto table = [&] {
    return Tensor::contiguous(arena.random(DType::Float32, kHeads, 3).data, DType::Float32, {kHeads, 3});
  };
  const Tensor bias = table();
  const Tensor gradient = table();
  Attention call = call_in(DType::Float32);
  call.score_mod = BoundMod{biased, {bias}, {0.5}};
  call.mask_mod = BoundMod{.mod = dilated, .integers = {3}};
  const AttentionOutputs outputs = allocate_outputs(call, arena.allocator());
  const Tensor upstream = random(DType::Float32, kHeads);
  const auto loss = [&] {
    forward({}, call, outputs);
    return product_at(as_matrix(outputs.out).transposed(), as_matrix(upstream).transposed(), 0, 0);
  };
  const double before = loss();
  backward({}, call, outputs, {.out = upstream}, {.tables = {gradient}});

  // The mask hides the distance 1.
  EXPECT_EQ(get(as_matrix(gradient), 1, 0), 0);
  EXPECT_NE(get(as_matrix(gradient), 2, 0), 0);
  constexpr double kStep = 1e-2;
  set(as_matrix(bias), 2, 0, get(as_matrix(bias), 2, 0) + kStep);
  EXPECT_NEAR((loss() - before) / kStep, get(as_matrix(gradient), 2, 0), 0.01);

  call.score_mod->tables[0].sizes[1] = 2;
  EXPECT_THROW(loss(), std::out_of_range);
  call.score_mod->numbers.clear();
  EXPECT_THROW(loss(), std::invalid_argument);
}

TEST_F(PackedAttention, ClassifiesAMasksBlocks) {
  const Mod causal = Mod::trace("causal", [](mod::Position at) { return at.key <= at.query; });
  const ClassifyBlocks call{.mask_mod = BoundMod{causal}, .queries = 256, .keys = 200};
  const BlockKinds found = allocate_outputs(call, arena.allocator());
  forward({}, call, found);
  const auto* kinds = static_cast<const int*>(found.kinds.data);
  EXPECT_EQ(std::vector(kinds, kinds + 4),
            (std::vector{BlockKinds::kPartial, BlockKinds::kEmpty, BlockKinds::kFull, BlockKinds::kPartial}));
}

TEST(Mods, DoNotMixWithEpilogues) {
  EXPECT_THROW(Program::trace("wrong", [](Tile x, mod::Score score) { return x + score; }),
               std::invalid_argument);
  EXPECT_THROW(Mod::trace("wrong", [](mod::Score score) { return score + row_index(); }),
               std::invalid_argument);
}

TEST_F(PackedAttention, RefusesFallingBoundaries) {
  const Attention call = call_in(DType::Float32);
  boundaries[1] = 11;
  EXPECT_THROW(forward({}, call, allocate_outputs(call, arena.allocator())), std::out_of_range);
}

TEST_F(PackedAttention, PlansTheTunedKernelsOnlyForSixteenBits) {
  for (const DType dtype : {DType::BFloat16, DType::Float32}) {
    const Attention call = call_in(dtype);
    const AttentionOutputs outputs = allocate_outputs(call, arena.allocator());
    detail::Diagnostics diagnostics;
    const auto& kernels = diagnostics.dry_run.emplace();
    const Context context{.device = Device::Cuda, .diagnostics = &diagnostics};
    forward(context, call, outputs);
    backward(context, call, outputs, {.lse = outputs.lse}, {.key = call_in(dtype).key});
    EXPECT_EQ(std::ranges::count(kernels, "attention", &detail::KernelReport::kind), is_half(dtype) ? 2 : 0);
  }
}

}  // namespace
}  // namespace stretto::test
