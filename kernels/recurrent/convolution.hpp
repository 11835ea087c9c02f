// The pieces of work of stretto::CausalConv. See sequences.hpp.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

struct Convolution {
  Sequences sequences;
  int batch;
  int channels;
  int taps;
  bool applies_silu;
  View x;
  View weight;
  View bias;
  View initial_state;
  // In the backward pass these two are their gradients.
  View out;
  View final_state;
  float* grad_sums;  // Contiguous: the gradient of each output before its activation.

  /// One channel of one token, or of one column of a state.
  struct Place {
    int outer;  // The member of the batch, or the state's sequence.
    int position;
    int channel;
  };
  [[nodiscard]] constexpr Place place_of(Index index, int positions) const {
    return {static_cast<int>(index / channels / positions), static_cast<int>(index / channels % positions),
            static_cast<int>(index % channels)};
  }
  [[nodiscard]] constexpr float grad_sum(int member, int token, int channel) const {
    return grad_sums[(Index{member} * sequences.tokens + token) * channels + channel];
  }

  /// A token before the sequence's first is a column of its initial state.
  template <class Elements>
  [[nodiscard]] float input(int sequence, int token, int channel) const {
    const Span span = sequences.span(sequence);
    if (token >= span.first) return Optional<Elements>::load(x, span.batch, token, channel);
    return Optional<Elements>::load(initial_state, sequence, channel, token - span.first + taps);
  }

  template <class Elements>
  [[nodiscard]] float sum(int sequence, int token, int channel) const {
    float total = Optional<Elements>::load(bias, channel);
    for (int tap = 0; tap < taps; ++tap)
      total += Optional<Elements>::load(weight, channel, tap) *
               input<Elements>(sequence, token - taps + 1 + tap, channel);
    return total;
  }

  /// The gradient of what `input` gives.
  template <class Elements>
  [[nodiscard]] float grad_input(int sequence, int token, int channel) const {
    const Span span = sequences.span(sequence);
    const int column = token - span.end + taps;
    float total = column >= 0 ? Optional<Elements>::load(final_state, sequence, channel, column) : 0.0F;
    for (int tap = 0; tap < taps; ++tap) {
      const int reader = token + taps - 1 - tap;
      if (reader >= span.first && reader < span.end)
        total += Optional<Elements>::load(weight, channel, tap) * grad_sum(span.batch, reader, channel);
    }
    return total;
  }
};

/// For each element of the output. If there are `grad_sums`, it fills those instead.
struct ConvolveToken : Convolution {
  static constexpr const char* kName = "ConvolveToken";

  template <class Elements>
  void at(Index index) const {
    const auto [member, token, channel] = place_of(index, sequences.tokens);
    const int sequence = sequences.find(member, token);
    const float total = sequence < 0 ? 0.0F : sum<Elements>(sequence, token, channel);
    const float gate = applies_silu ? 1 / (1 + expf(-total)) : 1.0F;
    if (grad_sums == nullptr) return Optional<Elements>::store(total * gate, out, member, token, channel);
    const float slope = applies_silu ? gate * (1 + total * (1 - gate)) : 1.0F;
    grad_sums[index] = sequence < 0 ? 0.0F : Optional<Elements>::load(out, member, token, channel) * slope;
  }
};

/// For each element of the final states. If there is a `gradient`, it fills that of the initial states
/// instead.
struct ConvolveState : Convolution {
  static constexpr const char* kName = "ConvolveState";

  View gradient;

  template <class Elements>
  void at(Index index) const {
    const auto [sequence, column, channel] = place_of(index, taps);
    const Span span = sequences.span(sequence);
    if (gradient.data == nullptr) {
      Optional<Elements>::store(input<Elements>(sequence, span.end - taps + column, channel), final_state,
                                sequence, channel, column);
    } else {
      Optional<Elements>::store(grad_input<Elements>(sequence, span.first - taps + column, channel), gradient,
                                sequence, channel, column);
    }
  }
};

/// For each element of the input.
struct GradInput : Convolution {
  static constexpr const char* kName = "GradInput";

  View gradient;

  template <class Elements>
  void at(Index index) const {
    const auto [member, token, channel] = place_of(index, sequences.tokens);
    const int sequence = sequences.find(member, token);
    Optional<Elements>::store(sequence < 0 ? 0.0F : grad_input<Elements>(sequence, token, channel), gradient,
                              member, token, channel);
  }
};

/// For each run of tokens, each tap and each channel. One more tap stands for the bias.
struct GradTaps : Convolution {
  static constexpr const char* kName = "GradTaps";
  static constexpr int kRun = 128;

  float* partial_sums;

  template <class Elements>
  void at(Index index) const {
    const auto [run, tap, channel] = place_of(index, taps + 1);
    float total = 0;
    for (Index row = Index{run} * kRun;
         row < (Index{run} + 1) * kRun && row < Index{batch} * sequences.tokens; ++row) {
      const auto member = static_cast<int>(row / sequences.tokens);
      const auto token = static_cast<int>(row % sequences.tokens);
      const int sequence = sequences.find(member, token);
      if (sequence < 0) continue;
      total += grad_sum(member, token, channel) *
               (tap < taps ? input<Elements>(sequence, token - taps + 1 + tap, channel) : 1.0F);
    }
    partial_sums[index] = total;
  }
};

/// Adds up the runs of GradTaps, for each tap and each channel.
struct SumTaps {
  static constexpr const char* kName = "SumTaps";

  const float* partial_sums;
  Index runs;
  int channels;
  int taps;
  View grad_weight;
  View grad_bias;

  template <class Elements>
  void at(Index index) const {
    double total = 0;
    for (Index run = 0; run < runs; ++run) total += partial_sums[run * (taps + 1) * channels + index];
    const auto tap = static_cast<int>(index / channels);
    Optional<Elements>::store(static_cast<float>(total), tap < taps ? grad_weight : grad_bias,
                              static_cast<int>(index % channels), tap < taps ? tap : 0);
  }
};

}  // namespace stretto::abi::recurrent
