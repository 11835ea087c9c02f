// Chooses the tuned attention kernels' tiles, and the order in which their blocks take work. A choice that
// affects the results' bits depends only on the head sizes.
#pragma once

#include <optional>
#include <string>

#include "cuda/attention/mods.hpp"
#include "cuda/attention/schedules.hpp"

namespace stretto::cuda::attention {

/// Why a call must take the general path, if it must.
std::optional<std::string> fallback_reason(const Launcher& launcher, const Attention& call,
                                           const PassMods& mods);

ForwardConfig forward_config(const Variant& variant);
BackwardConfig backward_config(const Variant& variant);
/// The class of a variant's work on each score, by which its tables are chosen.
ScoreCost score_cost_of(const Variant& variant, int mod_operations = 0);

template <class Config>
struct Plan {
  Config config;
  KernelSource source;
  std::string description;
};

const Plan<ForwardConfig>& plan_forward(const Launcher& launcher, const Attention& call,
                                        const PassMods& mods);
const Plan<BackwardConfig>& plan_backward(const Launcher& launcher, const Attention& call,
                                          const PassMods& mods);
/// The kernel of kernels/attention/backward_prepare.cuh for a backward plan.
const KernelSource& prepare_source(const Plan<BackwardConfig>& plan);

/// See BackwardParams::kv_parts. It depends on the batch, and so may the last bits of dK and dV.
int kv_parts(const Problem& problem, const BackwardConfig& config);

/// The lanes of each section but the last, and the fewest that the last one has. See TileOrder.
struct Sections {
  int lanes;
  int last_lanes;
};

Sections forward_sections(const Problem& problem);
Sections backward_sections(const Problem& problem, const BackwardConfig& config);

}  // namespace stretto::cuda::attention
