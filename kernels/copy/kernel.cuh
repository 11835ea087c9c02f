// Copies or clears ranges of memory if a flag is set. Only the usual case, which returns at once, needs to be
// fast.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/copy/abi.hpp"

namespace stretto::device {

STRETTO_DEVICE void copy_if(const abi::CopyIf& params) {
  wait_for_earlier_kernels();
  if (*params.flag == 0) return;
  for (int index = 0; index < params.count; ++index) {
    const abi::CopyIf::Range range = params.ranges[index];
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < range.bytes; i += gridDim.x * blockDim.x)
      range.target[i] = range.source == nullptr ? 0 : range.source[i];
  }
}

}  // namespace stretto::device
