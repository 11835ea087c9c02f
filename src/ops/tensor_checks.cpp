#include "ops/tensor_checks.hpp"

namespace stretto::detail {

void require_rank(const char* name, const Tensor& tensor, int rank, const char* meaning) {
  require(tensor.rank == rank, "`", name, "` has ", tensor.rank, " dimension(s), but must be ", meaning, ".");
  for (int axis = 0; axis < rank; ++axis)
    require(tensor.sizes.at(axis) >= 0, "`", name, "` has shape ", ShapeOf{tensor},
            ", but no size may be negative.");
}

void require_like(std::string_view name, const Tensor& tensor, const Tensor& wanted) {
  const bool has_shape =
      tensor.rank == wanted.rank &&
      std::equal(wanted.sizes.begin(), wanted.sizes.begin() + wanted.rank, tensor.sizes.begin());
  require(has_shape, name, " has shape ", ShapeOf{tensor}, ", but must have shape ", ShapeOf{wanted}, ".");
  require_dtype(tensor.dtype == wanted.dtype, name, " is ", tensor.dtype, ", but must be ", wanted.dtype,
                ".");
}

void require_dense(const char* name, const Tensor& tensor, const Tensor& wanted) {
  require_like(name, tensor, wanted);
  for (int axis = 0; axis < wanted.rank && wanted.elements() > 0; ++axis)
    require(tensor.sizes.at(axis) == 1 || tensor.strides.at(axis) == wanted.strides.at(axis), name,
            " must be contiguous.");
}

void require_boundaries(const char* name, const Tensor& tensor) {
  require_rank(name, tensor, 1, "a vector of boundaries, such as [0, 5, 12]");
  require_dtype(tensor.dtype == DType::Int32 || tensor.dtype == DType::Int64, "`", name, "` is ",
                tensor.dtype, ", but must be int32 or int64. Cast it.");
  require(tensor.sizes[0] > 0 && tensor.sizes[0] <= kMaxLength, "`", name, "` has ", tensor.sizes[0],
          " entries, but must have one more than there are sequences, and at most ", kMaxLength, ".");
}

}  // namespace stretto::detail
