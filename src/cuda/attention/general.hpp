// Launches kernels/attention/general.cuh. `reason` says why the tuned kernels cannot take the call.
#pragma once

#include <string>

#include "cuda/attention/mods.hpp"

namespace stretto::cuda::attention {

void launch_general(Launcher& launcher, const detail::AttentionForwardParams& params, PassMods& mods,
                    const std::string& reason);
void launch_general(Launcher& launcher, const detail::AttentionBackwardParams& params, PassMods& mods,
                    const std::string& reason);

}  // namespace stretto::cuda::attention
