// Writes a planned mod as the struct that kernels/attention/mod.cuh describes.
#pragma once

#include "backend/mod_plan.hpp"
#include "cuda/codegen.hpp"
#include "cuda/kernel.hpp"

namespace stretto::cuda::attention {

/// The operations that a mod takes for each score, apart from those that a whole block shares.
int cost_of(const detail::ModPlan& plan);
/// A costlier mod is called and not inlined, and so cannot run in the tuned kernels.
constexpr int kMaxInlinedCost = 100;

/// The definition of `struct <name>`.
std::string mod_struct(const char* name, const detail::ModPlan& plan, Math math);

/// A kernel `stretto_attention_<name>` that passes its `params_type` to `function` from `header` in
/// kernels/attention/. `function` may name the struct `UserMod`, which is NoScoreMod if `plan` is null.
const KernelSource& kernel_with_mod(const char* name, const char* header, const char* params_type,
                                    const char* function, int threads, const detail::ModPlan* plan);

}  // namespace stretto::cuda::attention
