// What the host and the kernels of step.cuh share.
#pragma once

#include "kernels/recurrent/decay_gate_abi.hpp"
#include "kernels/recurrent/state_update.hpp"
#include "kernels/recurrent/token_loop.hpp"

namespace stretto::abi::recurrent {

constexpr int kStepThreads = 256;
constexpr int kStepColumns = 64;
constexpr int kMaxStepKeySize = 128;

/// A step reads none of the fields for a backward pass or for scratch memory.
struct StepParams : TokenLoopParams {
  DecayGateView gate;
};

}  // namespace stretto::abi::recurrent
