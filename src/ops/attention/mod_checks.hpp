// Refuses mods and block masks that attention's kernels could not take.
#pragma once

#include "ops/tensor_checks.hpp"
#include "stretto/attention.hpp"

namespace stretto::detail {

/// The call's tensors must have been checked.
void check_mods(const Attention& call);

/// Checks the call, and returns the shape of its output.
Tensor checked_kinds_of(const ClassifyBlocks& call);

}  // namespace stretto::detail
