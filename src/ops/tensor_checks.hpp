// The limits and the checks of single tensors, for operations whose arguments are no matrices.
#pragma once

#include <limits>

#include "ops/arguments.hpp"
#include "stretto/tensor.hpp"

namespace stretto::detail {

/// Sums of a few lengths must fit an int.
constexpr int64_t kMaxLength = int64_t{1} << 28;
/// Tiles are counted in an int, and a grid has no more blocks than that.
constexpr int64_t kMaxRows = std::numeric_limits<int>::max();

/// Prints a tensor's sizes.
struct ShapeOf {
  const Tensor& tensor;

  friend std::ostream& operator<<(std::ostream& stream, const ShapeOf& shape) {
    stream << '[';
    for (int axis = 0; axis < shape.tensor.rank; ++axis)
      stream << (axis > 0 ? ", " : "") << shape.tensor.sizes.at(axis);
    return stream << ']';
  }
};

/// `meaning` tells the user what the dimensions are.
void require_rank(const char* name, const Tensor& tensor, int rank, const char* meaning);
/// Requires the shape and dtype of `wanted`.
void require_like(std::string_view name, const Tensor& tensor, const Tensor& wanted);
/// Requires its strides too.
void require_dense(const char* name, const Tensor& tensor, const Tensor& wanted);
/// Requires the form of `cu_seqlens`. Its values stay on the device.
void require_boundaries(const char* name, const Tensor& tensor);

}  // namespace stretto::detail
