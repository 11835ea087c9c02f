// The tuned kernels of stretto::CausalConv, which run on any card. See short_convolution_abi.hpp.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/short_convolution_abi.hpp"

namespace stretto::device::recurrent {

using abi::recurrent::ShortConvolutionConfig;
using abi::recurrent::ShortConvolutionParams;

template <ShortConvolutionConfig kConfig>
class ShortConvolution {
 public:
  static STRETTO_DEVICE void run(const ShortConvolutionParams& params) {
    wait_for_earlier_kernels();
    constexpr int kBlockChannels = abi::recurrent::kThreads * kChannels;
    const int blocks_of_run = abi::ceil_div(params.channels, kBlockChannels);
    const int channel =
        static_cast<int>(blockIdx.x % blocks_of_run * kBlockChannels + threadIdx.x * kChannels);
    if (channel < params.channels)
      ShortConvolution(params, static_cast<int>(blockIdx.x / blocks_of_run), channel).walk();
  }

 private:
  static constexpr int kTaps = kConfig.taps;
  static constexpr int kChannels = kConfig.thread_channels();
  static constexpr int kBatch = ShortConvolutionConfig::kBatch;
  static constexpr int kLag = kTaps - 1;
  /// A token's channels, in pairs.
  struct alignas(2 * kChannels) Packed {
    unsigned pairs[kChannels / 2];
  };

  STRETTO_DEVICE ShortConvolution(const ShortConvolutionParams& params, int run, int channel)
      : params_(params), run_(run), channel_(channel) {
    const int runs = abi::ceil_div(params.sequences.tokens, kConfig.run_tokens());
    member_ = run / runs;
    first_ = run % runs * kConfig.run_tokens();
    end_ = min(first_ + kConfig.run_tokens(), params.sequences.tokens);
    load_channels(params.bias, 0, bias_);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) load_channels(params.weight, tap, weights_[tap]);
  }

  STRETTO_DEVICE void load_channels(const abi::View& view, int tap, float (&values)[kChannels]) const {
    PendingElement pending[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) pending[i] = {view, view.offset(channel_ + i, tap, 0)};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) values[i] = pending[i].value();
  }

  STRETTO_DEVICE Packed* address(const abi::View& view, int token) const {
    return reinterpret_cast<Packed*>(static_cast<unsigned short*>(view.data) +
                                     view.offset(member_, token, 0) + channel_);
  }

  static STRETTO_DEVICE void unpack_all(const Packed& packed, float (&values)[kChannels]) {
#pragma unroll
    for (int i = 0; i < kChannels; i += 2) {
      const float2 pair = unpack<kConfig.dtype>(packed.pairs[i / 2]);
      values[i] = pair.x;
      values[i + 1] = pair.y;
    }
  }

  /// Does nothing unless the token is this thread's own.
  STRETTO_DEVICE void store_all(const abi::View& view, int token, const float (&values)[kChannels]) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kChannels; i += 2)
      packed.pairs[i / 2] = pack<kConfig.dtype>(values[i], values[i + 1]);
    if (is_own(token) && view.data != nullptr) *address(view, token) = packed;
  }

  STRETTO_DEVICE bool is_own(int token) const { return token >= first_ && token < end_; }

  /// How many of the tokens before this one are in its window and its sequence, or -1 if it has no sequence.
  STRETTO_DEVICE int depth_of(int token) {
    if (token < span_.first || token >= span_.end) {
      const bool exists = token >= 0 && token < params_.sequences.tokens;
      const int sequence = exists ? params_.sequences.find(member_, token) : -1;
      if (sequence < 0) return -1;
      span_ = params_.sequences.span(sequence);
    }
    return min(token - span_.first, kLag);
  }

  STRETTO_DEVICE void walk() {
    const int last = end_ + (kConfig.is_backward ? kLag : 0);
#pragma unroll 1
    for (int token = first_ - kLag; token < last;) {
      if (token >= span_.first + kLag && token + kBatch <= span_.end) {
        take<kBatch>(token, kLag);
        token += kBatch;
      } else if (const int depth = depth_of(token); depth < kLag || token + kBatch > span_.end) {
        take<1>(token++, depth);
      }
    }
    if constexpr (kConfig.is_backward) store_sums();
  }

  template <int kTokens>
  STRETTO_DEVICE void take(int token, int depth) {
    Packed inputs[kTokens] = {};
    Packed upstream[kTokens] = {};
#pragma unroll
    for (int i = 0; i < kTokens && depth >= 0; ++i) {
      inputs[i] = *address(params_.x, token + i);
      if constexpr (kConfig.is_backward) upstream[i] = *address(params_.out, token + i);
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      float sums[kChannels];
      convolve(inputs[i], depth, sums);
      if constexpr (kConfig.is_backward) {
        differentiate(token + i, depth, upstream[i], sums);
      } else {
#pragma unroll
        for (float& sum : sums)
          sum = depth < 0 ? 0 : (kConfig.applies_silu ? sum * FastMath::sigmoid(sum) : sum);
        store_all(params_.out, token + i, sums);
      }
    }
  }

  /// Moves the window on by one token. It is cleared by selection, since another sequence may hold a NaN.
  STRETTO_DEVICE void convolve(const Packed& input, int depth, float (&sums)[kChannels]) {
#pragma unroll
    for (int tap = 0; tap < kLag; ++tap) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) window_[tap][i] = depth > 0 ? window_[tap + 1][i] : 0;
    }
    unpack_all(input, window_[kLag]);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      sums[i] = bias_[i];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) sums[i] = fmaf(weights_[tap][i], window_[tap][i], sums[i]);
    }
  }

  /// Adds a token's share to every gradient, and stores that of the input which then leaves the window.
  STRETTO_DEVICE void differentiate(int token, int depth, const Packed& upstream,
                                    const float (&sums)[kChannels]) {
    float gradients[kChannels];
    unpack_all(upstream, gradients);
    const bool counts = is_own(token) && depth >= 0;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if constexpr (kConfig.applies_silu) {
        const float gate = FastMath::sigmoid(sums[i]);
        gradients[i] *= gate * fmaf(sums[i], 1 - gate, 1);
      }
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const float before = tap < kLag ? grad_window_[tap + 1][i] : 0;
        grad_window_[tap][i] = kLag - tap <= depth ? fmaf(weights_[tap][i], gradients[i], before) : before;
        if (counts) grad_taps_[tap][i] = fmaf(gradients[i], window_[tap][i], grad_taps_[tap][i]);
      }
      if (counts) grad_taps_[kTaps][i] += gradients[i];
    }
    store_all(params_.grad_x, token - kLag, grad_window_[0]);
  }

  STRETTO_DEVICE void store_sums() const {
    if (params_.partial_sums == nullptr) return;
#pragma unroll
    for (int tap = 0; tap <= kTaps; ++tap) {
      store<DType::Float32, Store::Overwrite>(
          params_.partial_sums, (abi::Index{run_} * (kTaps + 1) + tap) * params_.channels + channel_,
          grad_taps_[tap]);
    }
  }

  const ShortConvolutionParams& params_;
  int run_;
  int channel_;
  int member_;
  int first_;
  int end_;
  abi::recurrent::Span span_ = {};  // Of the last token that had a sequence.
  float weights_[kTaps][kChannels];
  float bias_[kChannels];
  float window_[kTaps][kChannels] = {};
  float grad_window_[kTaps][kChannels] = {};
  float grad_taps_[kTaps + 1][kChannels] = {};  // The last is the bias's.
};

}  // namespace stretto::device::recurrent
