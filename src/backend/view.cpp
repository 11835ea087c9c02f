#include "backend/view.hpp"

namespace stretto::detail {

abi::View view_of(const Tensor& tensor) {
  const auto stride = [&](int axis) {
    return axis < tensor.rank && tensor.sizes.at(axis) > 1 ? tensor.strides.at(axis) : 0;
  };
  return {tensor.data, stride(0), stride(1), stride(2), stride(3), tensor.dtype};
}

abi::View view_of(const std::optional<Tensor>& tensor) { return tensor ? view_of(*tensor) : abi::View{}; }

}  // namespace stretto::detail
