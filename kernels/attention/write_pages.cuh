// Stores keys and values in their pages, on any card. A warp takes one head of one token.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/attention/pages.hpp"
#include "kernels/common/launch.cuh"
#include "kernels/common/view.cuh"

namespace stretto::device::attention {

/// The grid's second axis chooses between keys and values.
STRETTO_DEVICE void write_pages(const abi::attention::WritePagesParams& params) {
  using abi::kWarpLanes;
  using abi::attention::kPageRows;
  using abi::attention::Pages;
  wait_for_earlier_kernels();
  const abi::Index warp =
      (abi::Index{blockIdx.x} * abi::attention::kGeneralThreads + threadIdx.x) / kWarpLanes;
  if (warp >= abi::Index{params.tokens} * params.heads) return;
  const int token = static_cast<int>(warp) / params.heads;
  const int head = static_cast<int>(warp) % params.heads;
  const int slot = params.slot(token);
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
    for (int column = lane; column < part.columns; column += kWarpLanes)
      store_element(to.values, to.values.offset(page, head, row, column), value(column));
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
