// The CPU's implementation of each elementwise operation in program/ops.hpp.
#pragma once

#include "program/graph.hpp"

namespace stretto::cpu {

// Unlike std::max and std::min these keep a NaN, as PyTorch does.
inline float larger(float x, float y) { return x > y || x != x ? x : y; }
inline float smaller(float x, float y) { return x < y || x != x ? x : y; }

using Arguments = std::array<const float*, detail::kMaxArguments>;

/// Applies the node's operation to `count` values of each argument.
void elementwise(const detail::Node& node, const Arguments& arguments, float* out, int64_t count);

/// Throws if there is any, since the CPU cannot run them.
void refuse_customs(const std::vector<CustomOp>& customs);

}  // namespace stretto::cpu
