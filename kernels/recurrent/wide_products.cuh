// Products of fp32 values on the tensor cores. Each factor is split into two TF32 parts, which have 21 bits.
#pragma once

#include "kernels/common/math.cuh"

namespace stretto::device::recurrent {

/// The leading part of a value, or else the rest.
STRETTO_DEVICE unsigned part_of(float value, bool is_leading) {
  constexpr unsigned kLeadingBits = 0xffffe000;
  const unsigned leading = __float_as_uint(value) & kLeadingBits;
  return is_leading ? leading : __float_as_uint(value - __uint_as_float(leading));
}

/// Adds a product of 16 x 8 and 8 x 8, whose first eight rows go to `upper`. A lane has the terms of its
/// index in a row of four lanes, and those four further on. Of `a`, it has the upper and the lower row of
/// each in turn.
STRETTO_DEVICE void add_wide_product(float2& upper, float2& lower, uint4 a, unsigned b_first,
                                     unsigned b_second) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second));
}

}  // namespace stretto::device::recurrent
