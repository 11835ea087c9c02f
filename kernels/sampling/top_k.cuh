// Runs `list_top_k` with one warp for each row.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/sampling/top_k.hpp"

namespace stretto::device::sampling {

struct WarpTeam {
  using Bits = abi::sampling::Bits;

  template <class Function>
  static STRETTO_DEVICE void for_each(int count, Function function) {
    __syncwarp();
    for (int index = lane(); index < count; index += abi::kWarpLanes) function(index);
    __syncwarp();
  }

  template <class Function>
  static STRETTO_DEVICE Bits max(int count, Function function) {
    const auto larger = [](Bits x, Bits y) { return x > y ? x : y; };
    Bits value = 0;
#pragma unroll 4
    for (int index = lane(); index < count; index += abi::kWarpLanes) value = larger(value, function(index));
    for (int distance = abi::kWarpLanes / 2; distance > 0; distance /= 2)
      value = larger(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  static STRETTO_DEVICE int lane() { return static_cast<int>(threadIdx.x) % abi::kWarpLanes; }
};

STRETTO_DEVICE void top_k(const abi::sampling::TopK& params) {
  wait_for_earlier_kernels();
  const abi::Index row = abi::Index{blockIdx.x} * abi::sampling::kTopKRows + threadIdx.x / abi::kWarpLanes;
  if (row < *params.row_count) abi::sampling::list_top_k<WarpTeam>(params, row);
}

}  // namespace stretto::device::sampling
