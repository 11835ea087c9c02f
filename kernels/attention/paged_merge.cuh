// Joins paged attention's results over the parts of a request's keys. A thread takes one element, and sums
// the parts in order.
#pragma once

#include "kernels/attention/paged_abi.hpp"
#include "kernels/attention/row_math.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

STRETTO_DEVICE void merge_parts(const MergeParams& params) {
  release_next_kernel();
  wait_for_earlier_kernels();
  const abi::Index elements = abi::Index{params.rows} * params.columns;
  const abi::Index element = abi::Index{blockIdx.x} * kGeneralThreads + threadIdx.x;
  if (element >= elements) return;
  const int row = static_cast<int>(element / params.columns);
  float largest = -infinity();
#pragma unroll 8
  for (int part = 0; part < params.parts; ++part)
    largest = fmaxf(largest, params.part_lses[part * params.rows + row]);
  const float base = largest == -infinity() ? 0.0F : largest;
  float total = 0.0F;
  float sum = 0.0F;
#pragma unroll 8
  for (int part = 0; part < params.parts; ++part) {
    const float weight = fast_exp2((params.part_lses[part * params.rows + row] - base) * kLog2E);
    total += weight;
    sum = fmaf(weight, params.part_outs[part * elements + element], sum);
  }
  store_element(params.out, element, total == 0.0F ? 0.0F : sum / total);
  if (element % params.columns == 0) params.lse[row] = base + logf(total);
}

}  // namespace stretto::device::attention
