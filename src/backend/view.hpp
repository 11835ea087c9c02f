// Describes a Tensor to a hand-written kernel.
#pragma once

#include <optional>

#include "kernels/common/view.hpp"
#include "stretto/tensor.hpp"

namespace stretto::detail {

/// The dimensions are aligned with the first of [batch, head, row, column], and any of size one is broadcast.
abi::View view_of(const Tensor& tensor);
/// An absent tensor has no data.
abi::View view_of(const std::optional<Tensor>& tensor);

}  // namespace stretto::detail
