// A projection, its residual and a norm's statistics as one GEMM kernel, checked against plain loops.
#include <algorithm>
#include <bit>
#include <cmath>
#include <iostream>
#include <limits>
#include <random>

#include <stretto/stretto.hpp>

#include "memory.hpp"

namespace {

constexpr int64_t kTokens = 300;
constexpr int64_t kWidth = 520;
constexpr int64_t kDepth = 72;

/// A bf16 number is the upper half of a float.
std::vector<uint16_t> random_bf16(int64_t count) {
  static std::mt19937 generator(0);
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values)
    value = std::bit_cast<uint32_t>(std::normal_distribution<float>()(generator)) >> 16;
  return values;
}

double widen(uint16_t value) { return std::bit_cast<float>(uint32_t{value} << 16); }

bool is_near(double found, double exact) { return std::abs(found - exact) <= 1e-4 * (1 + std::abs(exact)); }

bool run_example() {
  using stretto::DType;
  const std::vector<uint16_t> x = random_bf16(kTokens * kDepth);
  const std::vector<uint16_t> weight = random_bf16(kWidth * kDepth);
  const std::vector<uint16_t> residual = random_bf16(kTokens * kWidth);
  const std::vector<uint16_t> gain = random_bf16(kWidth);

  Memory memory;
  constexpr float kUnwritten = std::numeric_limits<float>::quiet_NaN();
  const stretto::Matrix scaled =
      memory.upload(std::vector(kTokens * kWidth, kUnwritten), DType::Float32, kTokens);
  const stretto::Matrix mean_square =
      memory.upload(std::vector(kTokens, kUnwritten), DType::Float32, kTokens);

  stretto::linear(
      memory.context(), memory.upload(x, DType::BFloat16, kTokens),
      memory.upload(weight, DType::BFloat16, kWidth),
      [](auto product, auto residual, auto gain) {
        const auto h = product + residual;
        return std::tuple{h * gain, mean(h * h)};
      },
      {scaled, mean_square}, memory.upload(residual, DType::BFloat16, kTokens),
      memory.upload(gain, DType::BFloat16, 1));
  stretto::check(memory.context());

  const std::vector<float> found_scaled = memory.download(scaled);
  const std::vector<float> found_mean_square = memory.download(mean_square);
  bool right = true;
  for (int64_t token = 0; token < kTokens; ++token) {
    double squares = 0;
    for (int64_t column = 0; column < kWidth; ++column) {
      double h = widen(residual[token * kWidth + column]);
      for (int64_t k = 0; k < kDepth; ++k)
        h += widen(x[token * kDepth + k]) * widen(weight[column * kDepth + k]);
      squares += h * h;
      right = right && is_near(found_scaled[token * kWidth + column], h * widen(gain[column]));
    }
    right = right && is_near(found_mean_square[token], squares / kWidth);
  }
  std::cout << "On the " << (memory.on_gpu() ? "GPU" : "CPU") << " the results are "
            << (right ? "right" : "WRONG") << ".\n";
  return right;
}

}  // namespace

int main() {
  try {
    return run_example() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
