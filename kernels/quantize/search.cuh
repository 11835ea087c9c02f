// The kernel for abi::ScaleSearch.
#pragma once

#include "kernels/quantize/quantize.cuh"
#include "kernels/quantize/search.hpp"

namespace stretto::device {

/// A thread quantizes a row. The threads of a warp read the same elements of the factor.
template <DType kDType, bool kHasFactor>
STRETTO_DEVICE void search_scales(const abi::ScaleSearch& params) {
  wait_for_earlier_kernels();
  const long long row = thread_in_grid();
  if (row >= static_cast<long long>(params.matrices) * params.rows) return;
  for (int column = params.last_block(); column >= 0; column -= abi::kNvFp4Block) {
    params.quantize<ValuesOf<kDType>, kHasFactor, 1>(
        {static_cast<int>(row / params.rows), static_cast<int>(row % params.rows), column});
  }
}

}  // namespace stretto::device
