// Fast powers of two, in which the tuned kernels keep their decays.
#pragma once

#include "kernels/common/math.cuh"

namespace stretto::device::recurrent {

constexpr float kLog2E = 1.4426950408889634F;

STRETTO_DEVICE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

}  // namespace stretto::device::recurrent
