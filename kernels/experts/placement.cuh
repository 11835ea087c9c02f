#pragma once

#include "kernels/experts/placement.hpp"
#include "kernels/launch.cuh"

namespace stretto::device {

STRETTO_DEVICE void place(const abi::Placement& placement) {
  wait_for_earlier_kernels();
  placement.carry_out(blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

}  // namespace stretto::device
