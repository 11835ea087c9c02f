// A matrix product in fp32 from OpenBLAS or any other CBLAS, which picks its order of summation by shape.
#pragma once

#include "stretto/matrix.hpp"

namespace stretto::cpu {

/// Adds `a` times the transpose of `b` to `out`, which is row-major fp32. No size is zero.
void add_with_blas(const Matrix& a, const Matrix& b, const Matrix& out);

}  // namespace stretto::cpu
