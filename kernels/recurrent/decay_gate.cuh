// The gate of stretto::DecayGate, for the kernels that apply it themselves.
#pragma once

#include "kernels/recurrent/decay_gate_abi.hpp"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/powers.cuh"

namespace stretto::device::recurrent {

using abi::recurrent::Decays;

/// The gate of one channel of one head.
template <Decays kDecays>
class ChannelGate {
 public:
  ChannelGate() = default;
  /// `index` counts the channels of all heads.
  STRETTO_DEVICE ChannelGate(const abi::recurrent::DecayGateView& view, int index, bool exists)
      : bound_(view.lower_bound) {
    if constexpr (kDecays != Decays::Given) {
      rate_ = load_if(exists, view.rate + index);
      bias_ = load_if(exists, view.bias + index);
    }
  }

  STRETTO_DEVICE float log_decay(float x) const {
    if constexpr (kDecays == Decays::Given) return x;
    if constexpr (kDecays == Decays::Bounded)
      return bound_ * FastMath::reciprocal(1 + power_of_two((x + bias_) * (-kLog2E * rate_)));
    return -rate_ * softplus(x + bias_);
  }

  /// The derivatives of the log decay by `x`, and by the rate.
  STRETTO_DEVICE float2 slopes(float x) const {
    const float biased = x + bias_;
    if constexpr (kDecays == Decays::Bounded) {
      const float small = FastMath::exp(-fabsf(rate_ * biased));
      const float large = FastMath::reciprocal(1 + small);
      const float slope = bound_ * small * large * large;
      return {slope * rate_, slope * biased};
    }
    return {-rate_ * FastMath::sigmoid(biased), -softplus(biased)};
  }

 private:
  static STRETTO_DEVICE float softplus(float x) {
    // The fast logarithm has only an absolute accuracy near one, and a slow decay needs a relative one.
    constexpr float kSeriesBelow = 1.0F / 64;
    constexpr float kLn2 = 0.6931471805599453F;
    const float small = FastMath::exp(-fabsf(x));
    float logarithm;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(1 + small));
    const bool is_tiny = small < kSeriesBelow;
    return fmaf(is_tiny ? small : logarithm, is_tiny ? fmaf(small, fmaf(small, 1.0F / 3, -0.5F), 1) : kLn2,
                fmaxf(x, 0));
  }

  float rate_;
  float bias_;
  float bound_;
};

}  // namespace stretto::device::recurrent
