// Finds the state at the start of each segment from the segments' summaries (abi.hpp), in fp32.
//
// A block takes eight columns of one state. A thread has one of their rows, and a quarter of each sum.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/abi.hpp"
#include "kernels/recurrent/elements.cuh"

namespace stretto::device::recurrent {

using namespace abi::recurrent;

STRETTO_DEVICE void chain_segments(const ChainParams& params) {
  constexpr int kParts = kChainThreads / kKeySize;
  constexpr int kTerms = kKeySize / kParts;
  constexpr int kOwnColumns = kChainColumns / kParts;
  alignas(16) __shared__ float state[kKeySize][kChainColumns];
  __shared__ float sums[kParts][kChainColumns][kKeySize];

  const ChunkedProblem& problem = params.problem;
  const unsigned across_values = problem.value_size / kChainColumns;
  const int sequence = static_cast<int>(blockIdx.x / across_values / problem.heads);
  const int head = static_cast<int>(blockIdx.x / across_values % problem.heads);
  const int row = static_cast<int>(threadIdx.x % kKeySize);
  const int part = static_cast<int>(threadIdx.x / kKeySize);
  const int first_column = static_cast<int>(blockIdx.x % across_values) * kChainColumns + part * kOwnColumns;
  const bool has_row = row < problem.key_size;
  const auto at = [&](const abi::View& view, int index, int column) {
    return static_cast<float*>(view.data) + view.offset(index, head, row, column);
  };
  wait_for_earlier_kernels();

  float own[kOwnColumns];
#pragma unroll
  for (int i = 0; i < kOwnColumns; ++i)
    own[i] = load_if(has_row && params.first_state.data != nullptr,
                     at(params.first_state, sequence, first_column + i));
#pragma unroll 1
  for (int step = 0; step < problem.segments; ++step) {
    const int segment =
        sequence * problem.segments + (params.is_reverse ? problem.segments - 1 - step : step);
    const float* of_identity =
        at(params.summaries, segment, problem.value_panels() * kPanelSize + part * kTerms);
    float factors[kTerms];
#pragma unroll
    for (int term = 0; term < kTerms; ++term)
      factors[term] =
          load_if(has_row && part * kTerms + term < problem.key_size, of_identity + term * kKeySize);
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
      state[row][part * kOwnColumns + i] = own[i];
      store_if(has_row, at(params.starts, segment, first_column + i), own[i]);
      own[i] = load_if(has_row, at(params.summaries, segment, first_column + i));
    }
    __syncthreads();
    float partial[kChainColumns] = {};
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int column = 0; column < kChainColumns; ++column)
        partial[column] += factors[term] * state[part * kTerms + term][column];
    }
#pragma unroll
    for (int column = 0; column < kChainColumns; ++column) sums[part][column][row] = partial[column];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwnColumns; ++i) {
#pragma unroll
      for (int other = 0; other < kParts; ++other) own[i] += sums[other][part * kOwnColumns + i][row];
    }
  }
#pragma unroll
  for (int i = 0; i < kOwnColumns; ++i)
    store_if(has_row && params.last_state.data != nullptr, at(params.last_state, sequence, first_column + i),
             own[i]);
}

}  // namespace stretto::device::recurrent
