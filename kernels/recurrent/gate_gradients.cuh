// The last step of the gradients kernel: one warp turns a head's sums into the gradients of its gates.
//
// The log decay of token t scales each path from before t to t or later. So its gradient adds up just those
// paths, and no terms that would cancel, such as a token's weight on its own output.
#pragma once

#include "kernels/common/view.cuh"
#include "kernels/recurrent/fragments.cuh"

namespace stretto::device::recurrent {

/// Each entry is the derivative of the loss by a factor on some paths through a chunk.
struct alignas(16) HeadSums {
  /// Reading the state with the queries, or with the keys.
  struct Reader {
    float from_state[kChunkTokens];   // The paths from S to a token.
    float from_tokens[kChunkTokens];  // Those from earlier tokens to it.
    /// Those from a token to each warp's later ones, without its beta and its key's norm.
    float to_tokens[kGroupWarps][kChunkTokens];
  };

  Reader readers[2];
  float to_state[kChunkTokens];  // From a token to S', without its beta.
  float own_beta[kChunkTokens];
  float skip[kChunkTokens];
  float past_chunk[kGroupWarps];  // From S to S', without the decay.
};

/// The sum of `value` over the lanes before this one, or else over those after it.
template <bool kBefore>
STRETTO_DEVICE float sum_over_other_lanes(float value) {
  const auto from = [](float own, int distance) {
    const float other =
        kBefore ? __shfl_up_sync(kAllLanes, own, distance) : __shfl_down_sync(kAllLanes, own, distance);
    return (kBefore ? lane_index() : abi::kWarpLanes - 1 - lane_index()) >= distance ? other : 0.0F;
  };
#pragma unroll
  for (int distance = 1; distance < abi::kWarpLanes; distance *= 2) value += from(value, distance);
  return from(value, 1);
}

/// A lane takes two adjacent tokens.
template <int kReaders>
STRETTO_DEVICE void store_gate_gradients(const GradientParams& params, const Gates& gates,
                                         const HeadSums& sums, const Chunk& chunk, int head) {
  const auto store = [&](const abi::View& view, int token, float value) {
    if (view.data != nullptr && token < chunk.tokens())
      store_element(view, view.offset(chunk.span.batch, chunk.first + token, head), value);
  };
  float from_state[2] = {};
  float leaving[2] = {};  // What starts at a token, less what ends there.
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    float to_tokens = 0;
#pragma unroll
    for (int index = 0; index < kReaders; ++index) {
      const HeadSums::Reader& reader = sums.readers[index];
      from_state[i] += reader.from_state[token];
      leaving[i] -= reader.from_tokens[token];
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) to_tokens += reader.to_tokens[warp][token];
    }
    const float to_later = to_tokens * gates.key_norm[token] + sums.to_state[token];
    leaving[i] += gates.beta[token] * to_later;
    store(params.gradients.beta, token, params.has_own_beta ? to_later : to_later + sums.own_beta[token]);
    store(params.gradients.own_beta, token, sums.own_beta[token]);
    store(params.gradients.skip, token, sums.skip[token]);
  }
  float past_chunk = 0;
#pragma unroll
  for (const float part : sums.past_chunk) past_chunk += part;
  const float both = past_chunk * exp2f(gates.exponent[kChunkTokens - 1]) +
                     sum_over_other_lanes<true>(leaving[0] + leaving[1]) +
                     sum_over_other_lanes<false>(from_state[0] + from_state[1]) + from_state[1];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    const float gradient = both + (i == 0 ? from_state[0] : leaving[0]);
    store(params.gradients.log_decay, token, gates.is_clamped[token] != 0 ? 0.0F : gradient);
  }
}

}  // namespace stretto::device::recurrent
