// One warp group's part of the gradients kernel: a chunk's dQ or dK, summed over the heads of a group.
//
// A query reads the state, and dO is the gradient of what it finds. In the delta rule a key reads it too,
// with the gradient -dV. So both sides do the same with their own X and gradient D, where B is (D Zᵀ ∘ E)
// diag(beta):
//
//     dX = exp(G) D Sᵀ + B K
//
// The keys also write, which adds diag(beta E(last, j)) Z dS'ᵀ, and Bᵀ X for both sides.
#pragma once

#include "kernels/recurrent/gate_gradients.cuh"
#include "kernels/recurrent/products.cuh"

namespace stretto::device::recurrent {

/// One panel of one head's values. Without the delta rule there is no dV.
struct ValueStage {
  Panel grad_out;
  Panel grad_value;
  Panel residual;
  Panel state[kKeyPanels];
  Panel grad_state[kKeyPanels];
};

/// dQ and dK overwrite these.
struct KeyStage {
  Panel queries[kKeyPanels];
  Panel keys[kKeyPanels];
};

template <bool kIsDeltaRule, bool kIsQuery, int kRank>
class KeyGradient {
 public:
  using Sums = HeadSums<kIsDeltaRule ? 2 : 1>;

  STRETTO_DEVICE KeyGradient(KeyStage& stage, float scale) : stage_(stage), scale_(kIsQuery ? scale : -1.0F) {
    if constexpr (kReads && !kIsDeltaRule) find_scores();
    if constexpr (kReads) weights_.clear();
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) total_[panel].clear();
  }

  STRETTO_DEVICE void begin_head() {
    if constexpr (kReads) grad_scores_.clear();
    from_state_[0] = from_state_[1] = to_state_[0] = to_state_[1] = past_chunk_ = 0;
  }

  STRETTO_DEVICE void add_panel(const ValueStage& values, const Gates& gates) {
    if constexpr (kReads) {
      const Panel* gradient = kIsQuery ? &values.grad_out : &values.grad_value;
      start_adding(grad_scores_, AlongRows(gradient), AlongRows(&values.residual));
      const float factors[2] = {read_factor(gates, 0), read_factor(gates, 1)};
      add_product(gradient, values.state, factors, from_state_);
      grad_scores_.fence();
    }
    if constexpr (!kIsQuery) {
      const auto factor = [&](int half) { return write_factor(gates, half) * gates.beta[row_of(half)]; };
      add_product(&values.residual, values.grad_state, {factor(0), factor(1)}, to_state_);
    }
    if constexpr (kSumsStates) {
      // The sum of S ∘ dS' is the trace of this product.
      Accumulator<> product;
      start_product<kKeySize>(product, AlongRows(values.state), AlongRows(values.grad_state));
      finish(product);
      past_chunk_ += product.own_diagonal(0) + product.own_diagonal(1);
    }
  }

  STRETTO_DEVICE void end_head(const Gates& gates, Sums& sums) {
    // The delta rule has no registers to keep the scores in.
    if constexpr (kIsDeltaRule) find_scores();
    if constexpr (kReads) add_weights(gates, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (!kIsQuery)
        store_row_sum(sums.to_state, half, to_state_[half] * write_factor(gates, half));
      norms_[half] = norm_of(gates, half);
    }
    if constexpr (kSumsStates) {
      const float sum = combine_lanes<Combine::Sum, 1, abi::kWarpLanes>(past_chunk_);
      if (lane_index() == 0) sums.past_chunk[warp_in_group()] = sum;
    }
  }

  /// Both sides must call this, with the same two panels.
  STRETTO_DEVICE void finish_and_store(Panel* weights, bool normalizes) {
    if constexpr (kReads) Operand<>::rounded(weights_).store(weights + (kIsQuery ? 0 : 1));
    fence_shared_memory();
    wait_for_other_side(0);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      const Panel* keys = stage_.keys + panel;
      if constexpr (kReads)
        start_adding(total_[panel], AlongRows(weights + (kIsQuery ? 0 : 1)), DownColumns(keys));
      if constexpr (!kIsQuery) {
        start_adding(total_[panel], DownColumns(weights), DownColumns(stage_.queries + panel));
        if constexpr (kIsDeltaRule) start_adding(total_[panel], DownColumns(weights + 1), DownColumns(keys));
      }
    }
    finish(total_[0], total_[1]);
    if (normalizes) remove_own_direction();
    wait_for_other_side(1);
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel)
      Operand<>::rounded(total_[panel]).store(own_panels() + panel);
    fence_shared_memory();
  }

 private:
  static constexpr bool kReads = kIsQuery || kIsDeltaRule;
  /// This falls to the side with less to do.
  static constexpr bool kSumsStates = kIsQuery == kIsDeltaRule;

  /// The two sides run different code, and threads that wait at one barrier must do so at one instruction. So
  /// each side has its own for each `meeting`, at which the other only arrives.
  static STRETTO_DEVICE void wait_for_other_side(int meeting) {
    named_barrier_arrive(1 + 2 * meeting + (kIsQuery ? 1 : 0), 2 * kWarpGroupThreads);
    named_barrier_sync(1 + 2 * meeting + (kIsQuery ? 0 : 1), 2 * kWarpGroupThreads);
  }
  static STRETTO_DEVICE float norm_of(const Gates& gates, int half) {
    return (kIsQuery ? gates.query_norm : gates.key_norm)[row_of(half)];
  }
  static STRETTO_DEVICE float write_factor(const Gates& gates, int half) {
    return power_of_two(gates.exponent[kChunkTokens - 1] - gates.exponent[row_of(half)]) *
           norm_of(gates, half);
  }
  STRETTO_DEVICE float read_factor(const Gates& gates, int half) const {
    return power_of_two(gates.exponent[row_of(half)]) * norm_of(gates, half) * scale_;
  }
  STRETTO_DEVICE Panel* own_panels() const { return kIsQuery ? stage_.queries : stage_.keys; }

  STRETTO_DEVICE void find_scores() {
    start_product<kKeySize>(scores_, AlongRows(own_panels()), AlongRows(stage_.keys));
    finish(scores_);
  }

  /// Adds the thread's part of each row's dot product with X to `dots`.
  STRETTO_DEVICE void add_dots(const Accumulator<>& matrix, int panel, float (&dots)[2]) const {
    const Operand<> own = Operand<>::load(own_panels() + panel);
#pragma unroll
    for (int pair = 0; pair < Operand<>::kPairs; ++pair) add_dot(dots[pair % 2], matrix[pair], own[pair]);
  }

  /// Adds diag(`factors`) `rows` `state`ᵀ to the gradient.
  STRETTO_DEVICE void add_product(const Panel* rows, const Panel* state, const float (&factors)[2],
                                  float (&dots)[2]) {
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      Accumulator<> product;
      start_product(product, AlongRows(rows), DownColumns(state + panel));
      finish(product);
      add_dots(product, panel, dots);
      Accumulator<>& total = total_[panel];
      total.assign([&](int pair) { return plus(total[pair], times(product[pair], factors[pair % 2])); });
      total.fence();
    }
  }

  /// Adds the head's B to those of the earlier heads, and sums the paths between its tokens.
  STRETTO_DEVICE void add_weights(const Gates& gates, Sums& sums) {
    auto& reader = sums.readers[kIsQuery ? 0 : 1];
    const float factors[2] = {norm_of(gates, 0) * scale_, norm_of(gates, 1) * scale_};
    float own_weights[2] = {};
    if constexpr (kIsQuery) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float own = grad_scores_.own_diagonal(half);
        const float scaled = own * factors[half] * gates.key_norm[row_of(half)];
        own_weights[half] = scaled * gates.own_beta[row_of(half)];
        store_row_sum(sums.skip, half, own);
        if constexpr (kRank == 1) store_row_sum(sums.own_beta, half, scaled * scores_.own_diagonal(half));
      }
    }
    float rows[2] = {};
    float2 columns[kPanelSize / 8] = {};
    weights_.assign([&](int pair) {
      const float2 decayed = times(times(grad_scores_[pair], factors[pair % 2]),
                                   below_diagonal<kRank>(power_of_two(exponents_between(gates, pair)), pair));
      const float2 betas = times(at_columns(gates.beta, pair), at_columns(gates.key_norm, pair));
      const float2 paths = times(decayed, scores_[pair]);
      columns[pair / 2] = pair % 2 == 0 ? paths : plus(columns[pair / 2], paths);
      add_dot(rows[pair % 2], paths, betas);
      return plus(weights_[pair], times(decayed, betas));
    });
    if constexpr (kIsQuery && kRank == 1) weights_.add_to_diagonal(own_weights);
    if constexpr (kIsQuery && kRank > 1) add_weights_within_tokens(gates, factors, sums);
    reinterpret_cast<float2*>(reader.to_tokens[warp_in_group()])[lane_index()] = sum_over_columns(columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row_sum(reader.from_tokens, half, rows[half]);
      store_row_sum(reader.from_state, half, from_state_[half] * read_factor(gates, half));
    }
  }

  /// The paths between the rows of one token.
  STRETTO_DEVICE void add_weights_within_tokens(const Gates& gates, const float (&factors)[2], Sums& sums) {
    float rows[2] = {};
#pragma unroll
    for (int pair = 0; pair < Accumulator<>::kPairs; ++pair) {
      if (pair % 4 % 3 != 0 || tokens_between<kRank>(row_of(pair), pair) != 0) continue;
      const float2 scaled =
          times(times(grad_scores_[pair], factors[pair % 2]), at_columns(gates.key_norm, pair));
      add_dot(rows[pair % 2], scaled, scores_[pair]);
      weights_.set(pair, plus(weights_[pair], times(scaled, gates.own_beta[row_of(pair)])));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) store_row_sum(sums.own_beta, half, rows[half]);
  }

  /// The gradient so far treats the norms as constants.
  STRETTO_DEVICE void remove_own_direction() {
    float along[2] = {};
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) add_dots(total_[panel], panel, along);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      along[half] = -sum_over_row(along[half]) * norms_[half] * norms_[half];
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      const Operand<> own = Operand<>::load(own_panels() + panel);
      Accumulator<>& total = total_[panel];
      total.assign([&](int pair) { return plus(total[pair], times(own[pair], along[pair % 2])); });
    }
  }

  KeyStage& stage_;
  float scale_;
  Accumulator<> total_[kKeyPanels];
  Accumulator<> scores_;   // X Kᵀ
  Accumulator<> weights_;  // The sum of B over the heads, with the norms.
  float norms_[2];

  // These belong to the current head.
  Accumulator<> grad_scores_;  // D Zᵀ
  float from_state_[2];
  float to_state_[2];
  float past_chunk_;
};

}  // namespace stretto::device::recurrent
