// Computes all that does not depend on the state, for all chunks in parallel: M, T and the factors of
// abi.hpp.
//
// A block is one warp group. It multiplies a chunk's queries and keys once, and then takes its heads in turn.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/channel_scores.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/inverse.cuh"
#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

template <Rule kRule>
class Prepare {
 public:
  static STRETTO_DEVICE void run(const PrepareParams& params) {
    wait_for_earlier_kernels();
    const ChunkedProblem& problem = params.problem;
    const unsigned parts = abi::ceil_div(problem.group, kPreparedHeads);
    const int slot = static_cast<int>(blockIdx.x / parts / problem.key_heads());
    const int key_head = static_cast<int>(blockIdx.x / parts % problem.key_heads());
    const int in_group = static_cast<int>(blockIdx.x % parts) * kPreparedHeads;
    const int heads = min(problem.group - in_group, kPreparedHeads);
    const int first_head = key_head * problem.group + in_group;
    const Chunk chunk = problem.sequences.chunk_in(slot);
    if (chunk.tokens() == 0) return;

    Prepare block(params);
    block.start_loads(chunk, key_head);
    // Each warp takes the gates of one head.
    const int warp = uniform_warp_index();
    const LaneGates own = block.load_gates(chunk, first_head + warp, warp < heads);
    block.prefetch_ahead(chunk, key_head, first_head, in_group == 0);
    if constexpr (kIsByChannel) {
      const abi::Index record = problem.record(slot, first_head);
      ChannelScores scores(*reinterpret_cast<ChannelPrepareStorage*>(dynamic_shared_memory()));
      scores.sum_decays(params, chunk, first_head, record);
      block.loaded().wait(0);
      scores.multiply(block.scores_, block.key_scores_, params.records.decayed_keys + record);
    } else {
      block.loaded().wait(0);
      block.multiply();
    }
    if (warp < heads) block.write_gates(own, warp, problem.record(slot, first_head + warp));
    block.normalize_scores();
    __syncthreads();
#pragma unroll 1
    for (int head = 0; head < heads; ++head)
      block.write_matrices(head, problem.record(slot, first_head + head));
    wait_for_staging();
  }

 private:
  static constexpr bool kIsByChannel = kRule == Rule::DeltaByChannel;
  static constexpr int kPreparedHeads = prepared_heads(kRule);
  using Storage = PrepareStorage<kPreparedHeads>;

  static STRETTO_DEVICE Storage& storage() {
    if constexpr (kIsByChannel) {
      return reinterpret_cast<ChannelPrepareStorage*>(dynamic_shared_memory())->common;
    } else {
      return *reinterpret_cast<Storage*>(dynamic_shared_memory());
    }
  }

  /// A lane's two adjacent tokens.
  struct LaneGates {
    PendingElement log_decay[2];
    PendingElement beta[2];
    PendingElement own_beta[2];
    PendingElement skip[2];
  };

  STRETTO_DEVICE explicit Prepare(const PrepareParams& params) : params_(params), shared_(storage()) {}

  STRETTO_DEVICE Barrier& loaded() const { return reinterpret_cast<Barrier&>(shared_.barrier); }
  STRETTO_DEVICE Panel* queries() const { return shared_.operands; }
  STRETTO_DEVICE Panel* keys() const { return shared_.operands + kKeyPanels; }

  STRETTO_DEVICE void start_loads(const Chunk& chunk, int key_head) const {
    if (threadIdx.x == 0) {
      loaded().init(1);
      publish_barriers();
      loaded().arrive_expecting(sizeof(shared_.operands));
      const ChunkRows rows(params_.problem.sequences, chunk);
      rows.load_keys(params_.query, key_head, queries(), loaded());
      rows.load_keys(params_.key, key_head, keys(), loaded());
    }
    __syncthreads();
  }

  STRETTO_DEVICE void prefetch_ahead(const Chunk& chunk, int key_head, int head, bool takes_keys) const {
    if (params_.tokens_ahead >= chunk.tokens()) return;
    const Chunk ahead{chunk.span, chunk.first + params_.tokens_ahead};
    const int token = static_cast<int>(threadIdx.x) - kChunkTokens;
    if (kIsByChannel && token >= 0)
      prefetch_log_decays(params_.gates.log_decay, params_.problem.key_size, ahead, token, head);
    if (takes_keys && threadIdx.x == abi::kWarpLanes) {
      const ChunkRows rows(params_.problem.sequences, ahead);
      rows.prefetch_keys(params_.query, key_head, params_.problem.key_size);
      rows.prefetch_keys(params_.key, key_head, params_.problem.key_size);
    }
  }

  STRETTO_DEVICE LaneGates load_gates(const Chunk& chunk, int head, bool exists) const {
    const GateViews& views = params_.gates;
    LaneGates own;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      const auto load = [&](const abi::View& view) {
        return PendingElement(view, view.offset(chunk.span.batch, chunk.first + token, head),
                              exists && token < chunk.tokens());
      };
      if constexpr (!kIsByChannel) own.log_decay[i] = load(views.log_decay);
      own.beta[i] = load(views.beta);
      own.own_beta[i] = load(views.own_beta);
      own.skip[i] = load(views.skip);
    }
    return own;
  }

  /// Finds Q Kᵀ, K Kᵀ and the norms.
  STRETTO_DEVICE void multiply() {
    Accumulator<> of_queries;
    start_product<kKeySize>(of_queries, AlongRows(queries()), AlongRows(queries()));
    start_product<kKeySize>(key_scores_, AlongRows(keys()), AlongRows(keys()));
    start_product<kKeySize>(scores_, AlongRows(queries()), AlongRows(keys()));
    finish(of_queries, key_scores_, scores_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float query = sum_over_row(of_queries.own_diagonal(half));
      const float key = sum_over_row(key_scores_.own_diagonal(half));
      const float own = sum_over_row(scores_.own_diagonal(half));
      if (is_first_in_row()) shared_.write_sums(row_of(half), query, key, own);
    }
    __syncthreads();
  }

  STRETTO_DEVICE float norm_of(float square) const {
    return params_.problem.normalizes ? rsqrtf(square + kNormEps) : 1.0F;
  }

  STRETTO_DEVICE void write_gates(const LaneGates& own, int head, abi::Index record) const {
    const auto log_decay = [&](int i) { return kIsByChannel ? 0.0F : own.log_decay[i].value(); };
    const auto step = [&](int i) { return exponent_of(log_decay(i)); };
    float through = step(0) + step(1);
#pragma unroll
    for (int distance = 1; distance < abi::kWarpLanes; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    const float before = __shfl_up_sync(kAllLanes, through, 1);
    const float exponents[2] = {(lane_index() > 0 ? before : 0.0F) + step(0), through};
    const float total = __shfl_sync(kAllLanes, through, abi::kWarpLanes - 1);

    Factors& factors = params_.records.factors[record];
    if (lane_index() == 0) factors.decay = exp2f(total);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      const float query_norm = norm_of(shared_.squares[0][token]);
      const float key_norm = norm_of(shared_.squares[1][token]);
      const float beta = own.beta[i].value();
      const auto write = [&](Gates& gates) {
        gates.exponent[token] = exponents[i];
        gates.beta[token] = beta;
        gates.own_beta[token] = params_.gates.own_beta.data != nullptr ? own.own_beta[i].value() : beta;
        gates.query_norm[token] = query_norm;
        gates.key_norm[token] = key_norm;
        gates.is_clamped[token] = log_decay(i) < kMinLogDecay;
      };
      write(shared_.gates[head]);
      if (params_.records.gates != nullptr) write(params_.records.gates[record]);
      shared_.weights[head][token] = beta * key_norm;
      shared_.skips[head][token] = own.skip[i].value();
      factors.query[token] = power_of_two(exponents[i]) * query_norm * params_.problem.scale;
      factors.key[token] = -power_of_two(exponents[i]) * key_norm;
      factors.write[token] = power_of_two(total - exponents[i]) * beta * key_norm;
    }
  }

  /// Keeps the scores below the diagonal, and gives their rows the factors that all heads share.
  STRETTO_DEVICE void normalize_scores() {
    constexpr float kMinSquare = 1e-36F;
    float key_factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float square = shared_.squares[0][row_of(half)];
      const float whole = norm_of(square) * params_.problem.scale;
      query_factors_[half] = kRule == Rule::Plain ? whole : rsqrtf(square + kMinSquare);
      remaining_factors_[half] = FastMath::div(whole, query_factors_[half]);
      key_factors[half] = -norm_of(shared_.squares[1][row_of(half)]);
    }
    scores_.assign(
        [&](int pair) { return below_diagonal(times(scores_[pair], query_factors_[pair % 2]), pair); });
    key_scores_.assign(
        [&](int pair) { return below_diagonal(times(key_scores_[pair], key_factors[pair % 2]), pair); });
    scores_.fence();
    if constexpr (kRule != Rule::Plain) key_scores_.fence();
  }

  /// (`scores` ∘ E) diag(beta), with the norm of each column's key.
  STRETTO_DEVICE float2 weighted(const Accumulator<>& scores, int head, int pair) const {
    const float2 weighed = times(scores[pair], at_columns(shared_.weights[head], pair));
    if constexpr (kIsByChannel) return weighed;
    // Above the diagonal, E must only be finite.
    constexpr float kMaxExponent = 127;
    const float2 exponents = exponents_between(shared_.gates[head], pair);
    return times(weighed, power_of_two({fminf(exponents.x, kMaxExponent), fminf(exponents.y, kMaxExponent)}));
  }

  /// P without `remaining_factors_`. The diagonal also gets the skip.
  STRETTO_DEVICE Accumulator<> weighted_scores(int head) const {
    const Gates& gates = shared_.gates[head];
    const auto own = [&](int half) {
      const int row = row_of(half);
      return shared_.own_scores[row] * query_factors_[half] * gates.own_beta[row] * gates.key_norm[row] +
             shared_.skips[head][row];
    };
    Accumulator<> all;
    all.assign([&](int pair) { return weighted(scores_, head, pair); });
    all.add_to_diagonal({own(0), own(1)});
    return all;
  }

  STRETTO_DEVICE void write_matrices(int head, abi::Index record) {
    if constexpr (kRule == Rule::Plain) {
      const auto mixing = Operand<>::rounded(weighted_scores(head));
      wait_for_staging();
      store_record(mixing, shared_.results, params_.records.mixing + record);
    } else {
      const HalfMatrix inverse = invert(
          HalfMatrix::of([&](int pair) { return weighted(key_scores_, head, pair); }), shared_.operands);
      // M is P + P (T - I), with queries of length one. So whatever is too small for fp16 is also negligible.
      Panel* strictly_lower = shared_.operands + 3;
      publish(without_identity(inverse), strictly_lower);
      wait_for_staging();
      Operand<>::of([&](int pair) { return inverse[pair]; }).store(shared_.results + 1);
      Accumulator<> mixing = weighted_scores(head);
      HalfMatrix rounded = HalfMatrix::rounded(mixing);
      start_adding(mixing, rounded, DownColumns(strictly_lower));
      store_staged(shared_.results + 1, params_.records.inverse + record);
      finish(mixing, rounded);
      store_record(Operand<>::of([&](int pair) { return times(mixing[pair], remaining_factors_[pair % 2]); }),
                   shared_.results, params_.records.mixing + record);
    }
  }

  const PrepareParams& params_;
  Storage& shared_;
  Accumulator<> scores_;      // Q Kᵀ
  Accumulator<> key_scores_;  // K Kᵀ
  // The product of these two is a query's norm times the scale. `scores_` has the first.
  float query_factors_[2];
  float remaining_factors_[2];
};

}  // namespace stretto::device::recurrent
