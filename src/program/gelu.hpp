// The tanh form of GELU as a gate, like SiLU: x * sigmoid(gelu_tanh_logit(x)).
#pragma once

#include <numbers>

#include "stretto/value.hpp"

namespace stretto::detail {

/// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
inline Value gelu_tanh_logit(Value x) {
  constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  return x * (kScale + kScale * kCubic * (x * x));
}

}  // namespace stretto::detail
