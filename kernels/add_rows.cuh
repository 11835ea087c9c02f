// out[indices[i]] += rows[i], without atomics, so the result repeats bit for bit.
//
// A warp takes a stretch of one row. If an earlier row has the same index it leaves the work to that one,
// and otherwise it adds up all rows of that index, in order. Scanning is quadratic, so keep to a few
// thousand rows a call.
#pragma once

#include "kernels/elements.cuh"

namespace stretto::device {

template <DType kDType>
STRETTO_DEVICE void add_rows(const abi::Binding& rows, const abi::Binding& out) {
  constexpr int kPerLane = abi::kAddRowsColumns / abi::kMapThreads;
  const int own = static_cast<int>(blockIdx.x);
  const int lane = static_cast<int>(threadIdx.x % abi::kWarpLanes);
  const int first_column =
      static_cast<int>(blockIdx.y * abi::kAddRowsColumns + (threadIdx.x - lane) * kPerLane);
  const long long index = rows.indices[own];
  if (index < 0 || index >= out.rows || first_column >= rows.columns) return;

  float totals[kPerLane] = {};
#pragma unroll 4
  for (int first = 0; first < rows.rows; first += abi::kWarpLanes) {
    unsigned matches =
        __ballot_sync(kAllLanes, first + lane < rows.rows && rows.indices[first + lane] == index);
    for (; matches != 0; matches &= matches - 1) {
      const int row = first + __ffs(static_cast<int>(matches)) - 1;
      if (row < own) return;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int column = first_column + i * abi::kWarpLanes + lane;
        if (column < rows.columns) totals[i] += load<kDType>(rows.data, row * rows.row_stride + column);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int column = first_column + i * abi::kWarpLanes + lane;
    if (column < rows.columns) static_cast<float*>(out.data)[index * out.row_stride + column] += totals[i];
  }
}

}  // namespace stretto::device
