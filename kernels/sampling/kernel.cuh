// Runs the sampler with one cluster of blocks for each row. Before Hopper, that is one block.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/sampling/sampler.hpp"

namespace stretto::device::sampling {

using abi::sampling::Bits;
using abi::sampling::kThreads;

static_assert(kThreads == abi::kWarpLanes * abi::kWarpLanes, "each lane reads the result of one warp");

__shared__ Bits warp_results[abi::kWarpLanes];

#if __CUDA_ARCH__ >= 900
STRETTO_DEVICE int blocks() { return static_cast<int>(__clusterSizeInBlocks()); }
STRETTO_DEVICE int own_block() { return static_cast<int>(__clusterRelativeBlockRank()); }
STRETTO_DEVICE void sync_blocks() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}
STRETTO_DEVICE Bits result_in(int block, unsigned warp) {
  return *static_cast<Bits*>(__cluster_map_shared_rank(&warp_results[warp], block));
}
#else
STRETTO_DEVICE int blocks() { return 1; }
STRETTO_DEVICE int own_block() { return 0; }
STRETTO_DEVICE void sync_blocks() { __syncthreads(); }
STRETTO_DEVICE Bits result_in(int /*block*/, unsigned warp) { return warp_results[warp]; }
#endif

struct ClusterTeam : PreciseMath {
  template <class Function>
  static STRETTO_DEVICE void for_each(int count, Function function) {
    for (int index = first_index(); index < count; index += blocks() * kThreads) function(index);
    sync_blocks();
  }
  template <class Function>
  static STRETTO_DEVICE Bits sum(int count, Function function) {
    return reduce(count, function, [](Bits x, Bits y) { return x + y; });
  }
  template <class Function>
  static STRETTO_DEVICE Bits max(int count, Function function) {
    return reduce(count, function, [](Bits x, Bits y) { return x > y ? x : y; });
  }
  static STRETTO_DEVICE unsigned nearby_max(unsigned key) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(__activemask(), key);
#else
    return key;
#endif
  }

 private:
  static STRETTO_DEVICE int first_index() { return own_block() * kThreads + static_cast<int>(threadIdx.x); }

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
#pragma unroll 2
    for (int index = first_index(); index < count; index += blocks() * kThreads)
      value = combine(value, function(index));
    value = over_warp(value, combine);
    const unsigned lane = threadIdx.x % abi::kWarpLanes;
    if (lane == 0) warp_results[threadIdx.x / abi::kWarpLanes] = value;
    sync_blocks();
    value = 0;
#pragma unroll 4
    for (int block = 0; block < blocks(); ++block) value = combine(value, result_in(block, lane));
    sync_blocks();
    return over_warp(value, combine);
  }
};

STRETTO_DEVICE void sample(const abi::sampling::Params& params) {
#if __CUDA_ARCH__ >= 900
  release_next_kernel();
#endif
  wait_for_earlier_kernels();
  abi::sampling::Sampler<ClusterTeam>(params, blockIdx.x / blocks()).run();
}

}  // namespace stretto::device::sampling
