// Runs the general path of linear attention, which sequences.hpp describes, on any card.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/convolution.hpp"
#include "kernels/recurrent/rotating_step.hpp"
#include "kernels/recurrent/rotation_gradients.hpp"
#include "kernels/recurrent/runs.cuh"
#include "kernels/recurrent/state_update.hpp"
#include "kernels/recurrent/token_loop.hpp"
#include "kernels/recurrent/trapezoid.hpp"

namespace stretto::device::recurrent {

/// A team is a block of threads.
struct BlockTeam {
  static STRETTO_DEVICE float load(const abi::View& view, abi::Index offset) {
    return load_element(view, offset);
  }
  static STRETTO_DEVICE void store(const abi::View& view, abi::Index offset, float value) {
    store_element(view, offset, value);
  }
  template <int kCount>
  static STRETTO_DEVICE void load(const abi::View& view, abi::Index offset, int count,
                                  float (&values)[kCount]) {
    load_run(view, offset, count, values);
  }
  template <int kCount>
  static STRETTO_DEVICE void store(const abi::View& view, abi::Index offset, int count,
                                   const float (&values)[kCount]) {
    store_run(view, offset, count, values);
  }
  template <class Function>
  static STRETTO_DEVICE void for_each(int count, Function function) {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += abi::recurrent::kThreads)
      function(index);
    __syncthreads();
  }
};

template <class Work>
STRETTO_DEVICE void for_each_index(const abi::recurrent::ForEach<Work>& params) {
  wait_for_earlier_kernels();
  const abi::Index threads = abi::Index{gridDim.x} * abi::recurrent::kThreads;
  for (abi::Index index = abi::Index{blockIdx.x} * abi::recurrent::kThreads + threadIdx.x;
       index < params.count; index += threads)
    params.work.template at<BlockTeam>(index);
}

STRETTO_DEVICE void token_loop(const abi::recurrent::TokenLoopParams& params) {
  wait_for_earlier_kernels();
  abi::recurrent::TokenLoop<BlockTeam>(params, static_cast<int>(blockIdx.x)).run();
}

}  // namespace stretto::device::recurrent
