// A decoding step of Mamba-3. It reads and writes the matrix once, in fp32 and without the tensor cores.
//
// A block takes 64 rows of one matrix, and a lane four columns of its warp's rows. While those come into L2,
// half of the threads turn the queries and keys, and the others find the rows' factors.
#pragma once

#include "kernels/recurrent/rotating_step.hpp"
#include "kernels/recurrent/step.cuh"

namespace stretto::device::recurrent {

/// As Optional, but its loads have no branches, so all of them are in flight together.
struct BranchlessIo {
  static STRETTO_DEVICE float load_if(bool exists, const abi::View& view, int first, int second = 0,
                                      int third = 0, int fourth = 0) {
    return PendingElement(view, view.offset(first, second, third, fourth), exists).value();
  }
  static STRETTO_DEVICE float load(const abi::View& view, int first, int second = 0, int third = 0,
                                   int fourth = 0) {
    return load_if(true, view, first, second, third, fourth);
  }
  static STRETTO_DEVICE void store(float value, const abi::View& view, int first, int second, int third,
                                   int fourth = 0) {
    store_element(view, view.offset(first, second, third, fourth), value);
  }
};

/// Adds up each entry over the warp. Returns the entry with half the lane's index.
STRETTO_DEVICE float sum_each_over_warp(float (&own)[abi::kWarpLanes / 2]) {
#pragma unroll
  for (int kept = abi::kWarpLanes / 4; kept > 0; kept /= 2) {
    const bool is_upper = (threadIdx.x & 2 * kept) != 0;
#pragma unroll
    for (int i = 0; i < abi::kWarpLanes / 4; ++i) {
      if (i >= kept) continue;
      const float lower = own[i];
      const float upper = own[i + kept];
      own[i] = (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, 2 * kept);
    }
  }
  return combine_lanes<Combine::Sum, 1, 2>(own[0]);
}

STRETTO_DEVICE void rotating_step(const RotatingStepProblem& step) {
  using Io = BranchlessIo;
  constexpr int kRows = kRotatingStepRows / (kThreads / abi::kWarpLanes);
  static_assert(kThreads == kRotatingStepRows + kMaxStepKeySize / 2);
  enum Vector { Query, Key, LastKey, Vectors };
  alignas(16) __shared__ float vectors[kMaxStepRank][Vectors][kMaxStepKeySize];
  __shared__ RotatingStepProblem::Factors factors[kMaxStepRank][kRotatingStepRows];

  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % abi::kWarpLanes;
  const unsigned parts = abi::ceil_div(step.value_size, kRotatingStepRows);
  const int member = static_cast<int>(blockIdx.x / parts / step.heads);
  const int head = static_cast<int>(blockIdx.x / parts % step.heads);
  const int of_block = static_cast<int>(blockIdx.x % parts) * kRotatingStepRows;
  const int of_warp = thread / abi::kWarpLanes * kRows;
  const bool has_columns = 4 * lane < step.key_size;
  const int rows = has_columns ? step.value_size - of_block - of_warp : 0;
  const auto at_row = [&](const abi::View& view, int i) {
    return static_cast<float*>(view.data) + view.offset(member, head, of_block + of_warp) + 4 * lane +
           i * view.row_stride;
  };
  wait_for_earlier_kernels();

  // A pair of lanes has a sector of each row.
#pragma unroll
  for (int i = 0; i < kRows; i += 2) {
    const abi::View& view = step.before.matrix;
    if (i + lane % 2 < rows)
      prefetch(view,
               view.offset(member, head, of_block + of_warp + lane % 2) + 4 * lane + i * view.row_stride);
  }
  const PendingElement log_decay(step.log_decay, step.log_decay.offset(member, head, 0));
#pragma unroll 1
  for (int row = 0; row < step.rank; ++row) {
    if (const int own = thread - kMaxStepKeySize / 2; own >= 0) {
      if (of_block + own >= step.value_size) break;
      const PendingElement value(step.value, step.value.offset(member, head, of_block + own));
      factors[row][own] = step.factors_of<Io>({member, head, row}, of_block + own);
      if (row == 0) Io::store(value.value(), step.after.value, member, head, of_block + own);
    } else if (2 * thread < step.key_size) {
      const float last_keys[2] = {Io::load(step.before.key, member, row, head, 2 * thread),
                                  Io::load(step.before.key, member, row, head, 2 * thread + 1)};
      step.turn_pair<Io>({member, head, row}, thread, of_block == 0,
                         [&](int channel, float query, float key) {
                           vectors[row][Query][channel] = query;
                           vectors[row][Key][channel] = key;
                         });
      reinterpret_cast<float2*>(vectors[row][LastKey])[thread] = {last_keys[0], last_keys[1]};
    }
  }
  float4 matrix[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const uint4 bits = load_if(i < rows, reinterpret_cast<const uint4*>(at_row(step.before.matrix, i)));
    matrix[i] = reinterpret_cast<const float4&>(bits);
  }
  __syncthreads();

  const auto vector = [&](int row, Vector which) {
    return reinterpret_cast<const float4*>(vectors[row][which])[lane];
  };
#pragma unroll 1
  for (int row = 0; row < step.rank; ++row) {
    const float4 last_key = vector(row, LastKey);
#pragma unroll
    for (int i = 0; i < kRows; ++i) add_multiple(matrix[i], factors[row][of_warp + i].of_last_key, last_key);
  }
  const float decay = expf(log_decay.value());
#pragma unroll
  for (float4& each : matrix) each = decayed(each, decay);
#pragma unroll 1
  for (int row = 0; row < step.rank; ++row) {
    const float4 key = vector(row, Key);
#pragma unroll
    for (int i = 0; i < kRows; ++i) add_multiple(matrix[i], factors[row][of_warp + i].of_key, key);
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (i < rows) __stcs(reinterpret_cast<float4*>(at_row(step.after.matrix, i)), matrix[i]);
  }

  float total = 0;
#pragma unroll 1
  for (int row = 0; row < step.rank; ++row) {
    const float4 query = vector(row, Query);
    float read[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) read[i] = has_columns ? dot(matrix[i], query) : 0.0F;
    const RotatingStepProblem::Factors& own = factors[row][of_warp + lane / 2];
    total += (sum_each_over_warp(read) + own.skipped) * own.of_out;
  }
  if (const int column = of_block + of_warp + lane / 2; lane % 2 == 0 && column < step.value_size)
    Io::store(total, step.out, member, head, column);
}

}  // namespace stretto::device::recurrent
