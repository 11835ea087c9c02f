// What the host and the kernels that use decay_gate.cuh share.
#pragma once

namespace stretto::abi::recurrent {

/// How a kernel finds the log decays: they are given, or one of DecayGate's two forms makes them.
enum class Decays { Given, Softplus, Bounded };

struct DecayGateView {
  const float* rate;  // These two are contiguous.
  const float* bias;
  float lower_bound;
};

}  // namespace stretto::abi::recurrent
