// Reads and writes single elements of a View, whose dtype is known only at run time.
#pragma once

#include "kernels/common/math.cuh"
#include "kernels/common/view.hpp"

namespace stretto::device {

STRETTO_DEVICE float load_element(const abi::View& view, abi::Index offset) {
  switch (view.dtype) {
    case DType::BFloat16: return __bfloat162float(static_cast<const __nv_bfloat16*>(view.data)[offset]);
    case DType::Float16: return __half2float(static_cast<const __half*>(view.data)[offset]);
    case DType::Bool: return static_cast<const bool*>(view.data)[offset] ? 1.0F : 0.0F;
    default: return static_cast<const float*>(view.data)[offset];
  }
}

STRETTO_DEVICE void store_element(const abi::View& view, abi::Index offset, float value) {
  switch (view.dtype) {
    case DType::BFloat16: static_cast<__nv_bfloat16*>(view.data)[offset] = __float2bfloat16_rn(value); break;
    case DType::Float16: static_cast<__half*>(view.data)[offset] = __float2half_rn(value); break;
    default: static_cast<float*>(view.data)[offset] = value;
  }
}

}  // namespace stretto::device
