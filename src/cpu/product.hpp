// The CPU's own matrix product, whose order of summation depends only on K.
#pragma once

#include "stretto/matrix.hpp"

namespace stretto::cpu {

/// Adds `a` times the transpose of `b` to `out`, which is row-major fp32. The operands may have any strides.
/// An element's bits depend only on its row of `a` and its row of `b`. They do not depend on the position of
/// those rows, on the other rows, or on the layout.
void add_in_fixed_order(const Matrix& a, const Matrix& b, const Matrix& out);

}  // namespace stretto::cpu
