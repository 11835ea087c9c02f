// Reads and writes runs of adjacent columns of a View, in as few accesses as its layout allows.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/view.cuh"

namespace stretto::device::recurrent {

/// Whether `kCount` columns from `offset` on are one aligned vector of this dtype.
template <int kCount>
STRETTO_DEVICE bool is_whole_run(const abi::View& view, abi::Index offset, int count, DType dtype) {
  const int alignment = min(kCount * size_of(dtype), 16);
  return view.dtype == dtype && view.column_stride == 1 && count >= kCount &&
         (reinterpret_cast<abi::Index>(view.data) + offset * size_of(dtype)) % alignment == 0;
}

/// The values from `count` on are zero.
template <int kCount>
STRETTO_DEVICE void load_run(const abi::View& view, abi::Index offset, int count, float (&values)[kCount]) {
  if (is_whole_run<kCount>(view, offset, count, DType::Float32))
    return load<DType::Float32>(view.data, offset, values);
  if (is_whole_run<kCount>(view, offset, count, DType::BFloat16))
    return load<DType::BFloat16>(view.data, offset, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = i < count ? load_element(view, offset + i * view.column_stride) : 0;
}

template <int kCount>
STRETTO_DEVICE void store_run(const abi::View& view, abi::Index offset, int count,
                              const float (&values)[kCount]) {
  if (is_whole_run<kCount>(view, offset, count, DType::Float32))
    return store<DType::Float32, Store::Overwrite>(view.data, offset, values);
  if (is_whole_run<kCount>(view, offset, count, DType::BFloat16))
    return store<DType::BFloat16, Store::Overwrite>(view.data, offset, values);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) store_element(view, offset + i * view.column_stride, values[i]);
  }
}

}  // namespace stretto::device::recurrent
