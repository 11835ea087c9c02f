// The maths between the q, k and v projections and attention.
//
// Each backward program handles one of the three. Its first operands are z or its rotation, the upstream
// gradient, and the sum of z * dz so far. Its first results are dz, that sum with this part added, and the
// bias's gradient. z is a projection's output before its norm and RoPE.
#pragma once

#include "ops/layer/rope.hpp"

namespace stretto::detail {

struct QkvPrograms {
  /// (product; bias, cos, sin, the widths of q and k) -> q, k and v.
  Program project;
  /// (product; bias, cos, sin, q's gain, k's gain, offset, q's width, eps) -> q and k, and z.
  Program project_and_norm_heads;
  /// (z, cos, sin, gain, offset, eps) -> q or k, with a norm of the whole row.
  Program norm_rope;

  Program value_backward;
  /// This one also takes cos and sin.
  Program rope_backward;
  /// These two also take cos, sin, the gain, its offset and eps. They also give the gain's gradient for each
  /// column.
  Program head_norm_rope_backward;
  Program norm_rope_backward;
};

const QkvPrograms& qkv_programs(const Rope& rope);

}  // namespace stretto::detail
