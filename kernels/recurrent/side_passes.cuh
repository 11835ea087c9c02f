// The small kernels around the chunked ones.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/abi.hpp"
#include "kernels/recurrent/runs.cuh"

namespace stretto::device::recurrent {

using abi::recurrent::kCopiedColumns;
using abi::recurrent::kThreads;

STRETTO_DEVICE void copy_tensor(const abi::recurrent::CopyParams& params) {
  wait_for_earlier_kernels();
  abi::Index rest = abi::Index{blockIdx.x} * kThreads + threadIdx.x;
  if (rest >= params.runs) return;
  const auto take = [&rest](int size) {
    const auto index = static_cast<int>(rest % size);
    rest /= size;
    return index;
  };
  const int column = take(params.sizes[2] / kCopiedColumns) * kCopiedColumns;
  const int third = take(params.sizes[1]);
  const int second = take(params.sizes[0]);
  const abi::Index from = params.from.offset(static_cast<int>(rest), second, third * params.parts, column);
  const abi::Index to = params.to.offset(static_cast<int>(rest), second, third, column);

  float values[kCopiedColumns] = {};
#pragma unroll 1
  for (int part = 0; part < params.parts && params.from.data != nullptr; ++part) {
    float more[kCopiedColumns];
    load_run(params.from, from + part * params.from.row_stride, kCopiedColumns, more);
#pragma unroll
    for (int i = 0; i < kCopiedColumns; ++i) values[i] += more[i];
  }
  store_run(params.to, to, kCopiedColumns, values);
}

STRETTO_DEVICE void clear_outside(const abi::recurrent::ClearOutsideParams& params) {
  wait_for_earlier_kernels();
  for (int index = static_cast<int>(blockIdx.x); index < params.sequences.tokens_outside();
       index += static_cast<int>(gridDim.x)) {
    const int token = params.sequences.outside(index);
    for (const auto& [view, heads, columns] : params.targets) {
      for (int i = static_cast<int>(threadIdx.x); i < heads * columns && view.data != nullptr; i += kThreads)
        store_element(view, view.offset(0, token, i / columns, i % columns), 0);
    }
  }
}

}  // namespace stretto::device::recurrent
