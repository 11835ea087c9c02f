// Stores keys and values in their pages, on any card. A warp takes one head of one token.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/attention/pages.hpp"
#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/view.cuh"

namespace stretto::device::attention {

/// The grid's second axis chooses between keys and values.
STRETTO_DEVICE void write_pages(const abi::attention::WritePagesParams& params) {
  using abi::kWarpLanes;
  using abi::attention::kPageRows;
  using abi::attention::Pages;
#if __CUDA_ARCH__ >= 900
  if (params.starts_early) release_next_kernel();
#endif
  if (!params.starts_early) wait_for_earlier_kernels();
  const abi::Index warp =
      (abi::Index{blockIdx.x} * abi::attention::kGeneralThreads + threadIdx.x) / kWarpLanes;
  if (warp >= abi::Index{params.tokens} * params.heads) return;
  const int token = static_cast<int>(warp) / params.heads;
  const int head = static_cast<int>(warp) % params.heads;
  const int slot = params.slot(token);
  wait_for_earlier_kernels();
  if (slot < 0) return;

  const abi::attention::WrittenRows& part = params.parts[blockIdx.y];
  const Pages& to = part.to;
  const int page = slot / kPageRows;
  const int row = slot % kPageRows;
  const int lane = static_cast<int>(threadIdx.x % kWarpLanes);
  const auto value = [&](int column) {
    return load_element(part.from, part.from.offset(token, head, column));
  };
  if (!to.are_quantized()) {
    // A load would have to wait for an earlier store, so several come first.
    constexpr int kAtOnce = 4;
    for (int first = lane; first < part.columns; first += kAtOnce * kWarpLanes) {
      float values[kAtOnce];
      const auto load_all = [&]<DType kDType>() {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int column = ::min(first + i * kWarpLanes, part.columns - 1);
          values[i] = load<kDType>(part.from.data, part.from.offset(token, head, column));
        }
      };
      if (part.from.dtype == DType::BFloat16) load_all.template operator()<DType::BFloat16>();
      if (part.from.dtype == DType::Float16) load_all.template operator()<DType::Float16>();
      if (part.from.dtype == DType::Float32) load_all.template operator()<DType::Float32>();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int column = first + i * kWarpLanes;
        if (column < part.columns)
          store_element(to.values, to.values.offset(page, head, row, column), values[i]);
      }
    }
    return;
  }
  unsigned largest = 0;
  for (int column = lane; column < part.columns; column += kWarpLanes)
    largest = ::max(largest, abi::magnitude_of(value(column)));
  for (int distance = 1; distance < kWarpLanes; distance *= 2)
    largest = ::max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  const float scale = Pages::scale_for(largest);
  if (lane == 0) to.scale(page, head, row) = scale;
  for (int column = lane; column < part.columns; column += kWarpLanes)
    to.code(page, head, row, column) = Pages::code_for(value(column), scale);
}

}  // namespace stretto::device::attention
