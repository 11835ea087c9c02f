// Chooses the configuration of paged attention's tuned kernel, from shapes alone. Whatever affects the
// results' bits is taken from the plan of the training kernel.
#pragma once

#include "backend/paged_attention.hpp"
#include "cuda/attention/plan.hpp"
#include "kernels/attention/paged_abi.hpp"

namespace stretto::cuda::attention {

struct PagedPlan {
  /// It is null if the call must take the general path, for this reason.
  const Plan<PagedConfig>* kernel;
  std::string fallback_reason;
  int parts;  // Into which each tile's keys are divided.
};

PagedPlan plan_paged(const Launcher& launcher, const PagedAttention& call);

}  // namespace stretto::cuda::attention
