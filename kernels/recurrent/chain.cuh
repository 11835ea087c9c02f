// Finds the state at the start of each segment from the segments' summaries (abi.hpp), in fp32.
//
// A block takes 16 columns of one state. A thread keeps four of them in one row. In the products, a warp
// takes 32 rows and a quarter of each sum.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/abi.hpp"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/wide_products.cuh"

namespace stretto::device::recurrent {

using namespace abi::recurrent;

STRETTO_DEVICE void chain_segments(const ChainParams& params) {
  constexpr int kParts = kChainThreads / kKeySize;
  constexpr int kTerms = kKeySize / kParts;
  constexpr int kHalves = kChainColumns / 8;
  constexpr int kOwnColumns = kChainColumns / kParts;
  alignas(16) __shared__ float state[kHalves][kKeySize][8];
  // The padding avoids bank conflicts.
  alignas(16) __shared__ float sums[kParts][kChainColumns][kKeySize + 4];

  const ChunkedProblem& problem = params.problem;
  const unsigned across_values = abi::ceil_div(problem.value_size, kChainColumns);
  const int sequence = static_cast<int>(blockIdx.x / across_values / problem.heads);
  const int head = static_cast<int>(blockIdx.x / across_values % problem.heads);
  const int row = static_cast<int>(threadIdx.x % kKeySize);
  const int part = static_cast<int>(threadIdx.x / kKeySize);
  const int first_column = static_cast<int>(blockIdx.x % across_values) * kChainColumns + part * kOwnColumns;
  const bool has_row = row < problem.key_size;
  const bool has_own = has_row && first_column < problem.value_size;
  const auto at = [&](const abi::View& view, int index, int column) {
    return static_cast<float*>(view.data) + view.offset(index, head, row, column);
  };
  wait_for_earlier_kernels();

  float own[kOwnColumns];
#pragma unroll
  for (int i = 0; i < kOwnColumns; ++i)
    own[i] = load_if(has_own && params.first_state.data != nullptr,
                     at(params.first_state, sequence, first_column + i));
  const auto segment_at = [&](int step) {
    return sequence * problem.segments + (params.is_reverse ? problem.segments - 1 - step : step);
  };
  // Each segment's summary is loaded while the one before is applied.
  const int lane = row % abi::kWarpLanes;
  const int first_row = row / 4 * 4;  // A lane multiplies four adjacent rows, by every fourth term.
  const int first_term = part * kTerms + lane % 4;
  uint4 next_factors[kTerms / 4];
  float next_terms[kOwnColumns];
  const auto load_summary = [&](int step) {
    const bool exists = has_row && step < problem.segments;
    const float* of_identity =
        at(params.summaries, segment_at(step), problem.value_panels() * kPanelSize + first_term) +
        (first_row - row);
#pragma unroll
    for (int i = 0; i < kTerms / 4; ++i)
      next_factors[i] = load_if(exists && first_term + 4 * i < problem.key_size,
                                reinterpret_cast<const uint4*>(of_identity + 4 * i * kKeySize));
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i)
      next_terms[i] = load_if(exists && has_own, at(params.summaries, segment_at(step), first_column + i));
  };
  load_summary(0);
#pragma unroll 2
  for (int step = 0; step < problem.segments; ++step) {
    float factors[kTerms / 4][4];
#pragma unroll
    for (int i = 0; i < kTerms; ++i) factors[i / 4][i % 4] = __uint_as_float((&next_factors[i / 4].x)[i % 4]);
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      state[part * kOwnColumns / 8][row][part * kOwnColumns % 8 + i] = own[i];
      store_if(has_own, at(params.starts, segment_at(step), first_column + i), own[i]);
      own[i] = next_terms[i];
    }
    load_summary(step + 1);
    __syncthreads();
    float2 partial[kHalves][4] = {};
#pragma unroll
    for (int i = 0; i < kTerms / 4; i += 2) {
      const auto add = [&](bool of_factor, bool of_state) {
        const auto left = [&](int j, int own_row) { return part_of(factors[j][own_row], of_factor); };
#pragma unroll
        for (int product = 0; product < 2 * kHalves; ++product) {
          const int half = product % kHalves;
          const int upper = product / kHalves * 2;
          const auto right = [&](int j) {
            return part_of(state[half][first_term + 4 * j][lane / 4], of_state);
          };
          add_wide_product(partial[half][upper], partial[half][upper + 1],
                           {left(i, upper), left(i, upper + 1), left(i + 1, upper), left(i + 1, upper + 1)},
                           right(i), right(i + 1));
        }
      };
      add(false, true);
      add(true, false);
      add(true, true);
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto sums_of = [&](int i) {
        return reinterpret_cast<float4*>(&sums[part][8 * half + lane % 4 * 2 + i][first_row]);
      };
      const float2* four = partial[half];
      *sums_of(0) = {four[0].x, four[1].x, four[2].x, four[3].x};
      *sums_of(1) = {four[0].y, four[1].y, four[2].y, four[3].y};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
#pragma unroll
      for (int other = 0; other < kParts; ++other) own[i] += sums[other][part * kOwnColumns + i][row];
    }
  }
#pragma unroll
  for (int i = 0; i < kOwnColumns; ++i)
    store_if(has_own && params.last_state.data != nullptr, at(params.last_state, sequence, first_column + i),
             own[i]);
}

}  // namespace stretto::device::recurrent
