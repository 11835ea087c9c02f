// Takes every operation through the CPU back end and the GPU's planner, for the sanitizers to watch. The
// Python tests hold their results to fp64 references.
#include "operations.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "backend/diagnostics.hpp"

namespace stretto::test {
namespace {

constexpr DType kBf16 = DType::BFloat16;
constexpr MakeOperation kInAnyPrecision[] = {mlp, with_epilogue, layer_before_attention,
                                             layer_after_attention, experts};
constexpr MakeOperation kWithGemms[] = {
    mlp,          with_epilogue, layer_before_attention, layer_after_attention, experts,     mean_loss,
    token_losses, logprobs,      weighted_loss,          distillation,          top_logprobs};
constexpr MakeOperation kPolars[] = {polar_by_gram, polar_by_rational_step};

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// The result and then all gradients.
std::vector<double> run(const Operation& call, const Context& context = {}) {
  call.forward(context);
  call.backward(context);
  std::vector<double> all = values_of(call.result);
  for (const Input& input : call.inputs) {
    const std::vector<double> gradient = values_of(input.gradient);
    all.insert(all.end(), gradient.begin(), gradient.end());
  }
  return all;
}

/// Of the result times the upstream gradient, along one input's own gradient.
double slope_by_differences(const Operation& call, const Input& input, double length) {
  constexpr double kStep = 0.01;
  const std::vector<double> before = values_of(input.value);
  const auto value_at = [&](double distance) {
    for_each_element(input.value, [&](int64_t row, int64_t column) {
      const double start = before[row * input.value.columns + column];
      set(input.value, row, column, start + distance * get(input.gradient, row, column) / length);
    });
    call.forward({});
    return dot(values_of(call.result), values_of(call.upstream));
  };
  const double slope = (value_at(kStep) - value_at(-kStep)) / (2 * kStep);
  value_at(0);
  return slope;
}

class WithGradients : public testing::TestWithParam<MakeOperation> {};
class InAnyPrecision : public testing::TestWithParam<MakeOperation> {};
class Polar : public testing::TestWithParam<MakeOperation> {};
class Every : public testing::TestWithParam<MakeOperation> {};

TEST_P(WithGradients, AgreesWithFiniteDifferences) {
  const Operation call(GetParam(), DType::Float32, std::nullopt);
  run(call);
  for (const Input& input : call.inputs) {
    const double length = std::sqrt(dot(values_of(input.gradient), values_of(input.gradient)));
    EXPECT_NEAR(slope_by_differences(call, input, length) / length, 1, 0.003)
        << "input " << &input - call.inputs.data();
  }
}

TEST_P(InAnyPrecision, StaysNearBf16) {
  const Operation plain(GetParam(), kBf16, std::nullopt);
  const std::vector<double> expected = run(plain);
  for (const DType format : {DType::Fp8, DType::MxFp8}) {
    const Operation rounded(GetParam(), kBf16, format);
    std::vector<double> error = run(rounded);
    std::ranges::transform(error, expected, error.begin(), std::minus());
    const double relative = std::sqrt(dot(error, error) / dot(expected, expected));
    EXPECT_TRUE(relative > 0.005 && relative < 0.12) << relative;
  }
}

TEST_P(Polar, GivesRowsOfAboutUnitLength) {
  const Operation call(GetParam(), DType::Float32, std::nullopt);
  run(call);
  for (int64_t row = 0; row < call.result.rows; ++row)
    EXPECT_NEAR(std::sqrt(product_at(call.result, call.result, row, row)), 1, 0.35);
}

TEST_P(Every, RecoversFromEachAllocationFailing) {
  const Operation call(GetParam(), kBf16, std::nullopt);
  int64_t granted = 0;
  int64_t refused = -1;
  const Context context{.allocate = [&](size_t bytes) {
    if (granted++ == refused) throw std::bad_alloc();
    return std::shared_ptr<void>(std::memset(operator new(bytes), -1, bytes),
                                 [](void* memory) { operator delete(memory); });
  }};
  const std::vector<double> expected = run(call, context);
  const int64_t allocations = granted;
  ASSERT_GT(allocations, 0);
  for (refused = 0; refused < allocations; ++refused) {
    granted = 0;
    EXPECT_THROW(run(call, context), std::bad_alloc) << "allocation " << refused;
  }
  EXPECT_TRUE(run(call) == expected);
}

TEST_P(Every, PlansFusedKernelsOnlyForHopper) {
  for (const int architecture : {80, 90}) {
    for (const Precision precision : {Precision(), Precision(DType::Fp8)}) {
      const Operation call(GetParam(), kBf16, precision);
      detail::Diagnostics diagnostics{.tuning = {}, .architecture = architecture};
      const std::vector<detail::KernelReport>& kernels = diagnostics.dry_run.emplace();
      run(call, {.device = Device::Cuda, .diagnostics = &diagnostics});
      const auto is_fused = [](const auto& kernel) { return kernel.kind == "gemm"; };
      EXPECT_EQ(std::ranges::any_of(kernels, is_fused), architecture == 90);
      EXPECT_TRUE(std::isnan(get(call.result, 0, 0)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, WithGradients, testing::ValuesIn(kWithGemms));
INSTANTIATE_TEST_SUITE_P(Norm, WithGradients, testing::Values(norm));
INSTANTIATE_TEST_SUITE_P(, InAnyPrecision, testing::ValuesIn(kInAnyPrecision));
INSTANTIATE_TEST_SUITE_P(, Polar, testing::ValuesIn(kPolars));
INSTANTIATE_TEST_SUITE_P(Trained, Every, testing::ValuesIn(kWithGemms));
INSTANTIATE_TEST_SUITE_P(Polar, Every, testing::ValuesIn(kPolars));

}  // namespace
}  // namespace stretto::test
