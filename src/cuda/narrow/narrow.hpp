// Runs a decoding step's products in the narrow GEMM of kernels/narrow/, which gives the training GEMM's
// bits.
#pragma once

#include "cuda/launcher.hpp"
#include "cuda/narrow/plan.hpp"

namespace stretto::cuda::narrow {

/// Returns null if the call is to run in the training GEMM, whose configuration for it is `trained`.
const Plan* plan_for(const Launcher& launcher, const detail::KernelCall& call,
                     const abi::GemmConfig& trained);

/// `partials` are those that the training GEMM would write.
void run(Launcher& launcher, const detail::KernelCall& call, const Plan& plan,
         const std::vector<detail::Buffer>& partials);

}  // namespace stretto::cuda::narrow
