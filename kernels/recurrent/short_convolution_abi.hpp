// What the host and the tuned kernels of stretto::CausalConv share.
//
// A thread walks a few adjacent channels along a run of tokens, and keeps the last inputs in registers. It
// also reads the tokens before its run, and in the backward pass those after it, that share a window with it.
#pragma once

#include "kernels/recurrent/convolution.hpp"

namespace stretto::abi::recurrent {

constexpr int kMaxShortTaps = 4;

struct ShortConvolutionConfig {
  DType dtype;
  int taps;
  bool applies_silu;
  bool is_backward;

  /// The tokens whose loads are in flight together.
  static constexpr int kBatch = 8;

  [[nodiscard]] constexpr int thread_channels() const { return is_backward ? 4 : 8; }
  [[nodiscard]] constexpr int tokens_read() const { return is_backward ? 128 : 64; }
  [[nodiscard]] constexpr int run_tokens() const {
    return tokens_read() - (is_backward ? 2 : 1) * (taps - 1);
  }
};

struct ShortConvolutionParams : Convolution {
  View grad_x;          // It may be absent.
  float* partial_sums;  // As GradTaps leaves them, or null if no weight needs a gradient.
};

}  // namespace stretto::abi::recurrent
