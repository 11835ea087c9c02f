// Plans a product with few rows as an instance of kernels/narrow/kernel.cuh.
#pragma once

#include <optional>
#include <string>

#include "backend/backend.hpp"
#include "cuda/kernel.hpp"
#include "kernels/gemm/abi.hpp"
#include "kernels/narrow/abi.hpp"

namespace stretto::cuda::narrow {

struct Plan {
  abi::narrow::Config config;
  abi::narrow::Shape shape;  // Only `has_settled_weights` is left to each call.
  int64_t blocks;
  KernelSource source;
  std::string description;
};

/// Whether the kernel can run a call for which the training GEMM has the configuration `trained`.
bool can_run(const detail::KernelCall& call, const abi::GemmConfig& trained);

/// Has no value if the training GEMM would be as fast. `is_exact` is that of Diagnostics.
std::optional<Plan> plan(const detail::KernelCall& call, const abi::GemmConfig& trained, int sm_count,
                         bool is_exact);

}  // namespace stretto::cuda::narrow
