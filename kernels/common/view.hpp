// Tensors of four dimensions, and the boundaries of packed sequences. Host and device code share this file.
#pragma once

#include "kernels/common/abi.hpp"

namespace stretto::abi {

/// A tensor of [batch, head, row, column]. Strides count elements.
struct View {
  void* data;
  Index batch_stride;
  Index head_stride;
  Index row_stride;
  Index column_stride;
  DType dtype;

  [[nodiscard]] constexpr Index offset(int batch, int head, int row, int column = 0) const {
    return batch * batch_stride + head * head_stride + row * row_stride + column * column_stride;
  }
};

/// A bad entry of `cu_seqlens`.
struct BoundaryFault {
  int argument;  // Zero for no fault, 1 for `cu_seqlens` and 2 for `cu_seqlens_k`.
  int index;
  Index value;
  Index min;
  Index max;
};

/// The boundaries of packed sequences along one axis of `total` rows.
struct Boundaries {
  View values;
  int count;
  int total;

  /// The start of the axis comes before the first boundary, and its end after the last.
  [[nodiscard]] constexpr Index at(int index) const {
    if (index < 0 || index >= count) return index < 0 ? 0 : total;
    const Index offset = values.offset(index, 0, 0);
    if (values.dtype == DType::Int64) return static_cast<const Index*>(values.data)[offset];
    return static_cast<const int*>(values.data)[offset];
  }
};

}  // namespace stretto::abi
