// Runs the sampler with one block for each row.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/sampling/sampler.hpp"

namespace stretto::device::sampling {

using abi::sampling::Bits;
using abi::sampling::kThreads;

static_assert(kThreads == abi::kWarpLanes * abi::kWarpLanes, "each lane reads the result of one warp");

__shared__ Bits warp_results[abi::kWarpLanes];

struct BlockTeam : PreciseMath {
  template <class Function>
  static STRETTO_DEVICE void for_each(int count, Function function) {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += kThreads) function(index);
    __syncthreads();
  }
  template <class Function>
  static STRETTO_DEVICE Bits sum(int count, Function function) {
    return reduce(count, function, [](Bits x, Bits y) { return x + y; });
  }
  template <class Function>
  static STRETTO_DEVICE Bits max(int count, Function function) {
    return reduce(count, function, [](Bits x, Bits y) { return x > y ? x : y; });
  }

 private:
  template <class Combine>
  static STRETTO_DEVICE Bits over_warp(Bits value, Combine combine) {
    for (int distance = abi::kWarpLanes / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }

  /// Every thread gets the result.
  template <class Function, class Combine>
  static STRETTO_DEVICE Bits reduce(int count, Function function, Combine combine) {
    Bits value = 0;
#pragma unroll 4
    for (int index = static_cast<int>(threadIdx.x); index < count; index += kThreads)
      value = combine(value, function(index));
    value = over_warp(value, combine);
    const unsigned lane = threadIdx.x % abi::kWarpLanes;
    if (lane == 0) warp_results[threadIdx.x / abi::kWarpLanes] = value;
    __syncthreads();
    value = warp_results[lane];
    __syncthreads();
    return over_warp(value, combine);
  }
};

STRETTO_DEVICE void sample(const abi::sampling::Params& params) {
  wait_for_earlier_kernels();
  abi::sampling::Sampler<BlockTeam>(params, blockIdx.x).run();
}

}  // namespace stretto::device::sampling
