// GEMMs without an epilogue, from cuBLAS, which is loaded on first use.
#pragma once

#include "backend/backend.hpp"

namespace stretto::cuda {

/// The size that NVIDIA recommends for Hopper.
constexpr int64_t kCublasWorkspaceBytes = 32 << 20;

/// As Backend::matmul. The context's device must be current.
void cublas_matmul(const Context& context, const Matrix& a, const Matrix& b, const Matrix& out, Store store,
                   void* workspace);

}  // namespace stretto::cuda
