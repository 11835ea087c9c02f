// The small kernels around the chunked ones.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/view.cuh"
#include "kernels/recurrent/abi.hpp"

namespace stretto::device::recurrent {

using abi::recurrent::kCopiedColumns;
using abi::recurrent::kThreads;

/// Whether the columns from `offset` on can move 16 bytes at a time.
STRETTO_DEVICE bool is_whole_run(const abi::View& view, abi::Index offset, DType dtype) {
  return view.dtype == dtype && view.column_stride == 1 &&
         (reinterpret_cast<abi::Index>(view.data) + offset * size_of(dtype)) % 16 == 0;
}

STRETTO_DEVICE void load_run(const abi::View& view, abi::Index offset, float (&values)[kCopiedColumns]) {
  if (is_whole_run(view, offset, DType::Float32)) return load<DType::Float32>(view.data, offset, values);
  if (is_whole_run(view, offset, DType::BFloat16)) return load<DType::BFloat16>(view.data, offset, values);
#pragma unroll
  for (int i = 0; i < kCopiedColumns; ++i) values[i] = load_element(view, offset + i * view.column_stride);
}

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
    load_run(params.from, from + part * params.from.row_stride, more);
#pragma unroll
    for (int i = 0; i < kCopiedColumns; ++i) values[i] += more[i];
  }
  if (is_whole_run(params.to, to, DType::Float32)) {
    store<DType::Float32, Store::Overwrite>(params.to.data, to, values);
  } else if (is_whole_run(params.to, to, DType::BFloat16)) {
    store<DType::BFloat16, Store::Overwrite>(params.to.data, to, values);
  } else {
#pragma unroll
    for (int i = 0; i < kCopiedColumns; ++i)
      store_element(params.to, to + i * params.to.column_stride, values[i]);
  }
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
