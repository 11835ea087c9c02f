// Computes all that does not depend on the state, for all chunks in parallel: M, T and the factors of
// abi.hpp.
//
// A block is one warp group. It multiplies a chunk's queries and keys once, and then takes its heads in turn.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/view.cuh"
#include "kernels/recurrent/channel_scores.cuh"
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
    const Chunk chunk = problem.chunk_in(slot);
    if (chunk.tokens() == 0) return;

    Prepare block(params);
    block.start_loads(chunk, key_head);
    // Each warp takes the gates of one head.
    const int warp = uniform_warp_index();
    const LaneGates own = block.load_gates(chunk, first_head + warp, warp < heads);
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
    float log_decay[2];
    float beta[2];
    float own_beta[2];
    float skip[2];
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

  STRETTO_DEVICE LaneGates load_gates(const Chunk& chunk, int head, bool exists) const {
    const GateViews& views = params_.gates;
    LaneGates own;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      const auto load = [&](const abi::View& view) {
        if (!exists || token >= chunk.tokens() || view.data == nullptr) return 0.0F;
        return load_element(view, view.offset(chunk.span.batch, chunk.first + token, head));
      };
      own.log_decay[i] = kIsByChannel ? 0.0F : load(views.log_decay);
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
    const auto step = [&](int i) { return exponent_of(own.log_decay[i]); };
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
      const auto write = [&](Gates& gates) {
        gates.exponent[token] = exponents[i];
        gates.beta[token] = own.beta[i];
        gates.own_beta[token] = params_.gates.own_beta.data != nullptr ? own.own_beta[i] : own.beta[i];
        gates.query_norm[token] = query_norm;
        gates.key_norm[token] = key_norm;
        gates.is_clamped[token] = own.log_decay[i] < kMinLogDecay;
      };
      write(shared_.gates[head]);
      if (params_.records.gates != nullptr) write(params_.records.gates[record]);
      shared_.weights[head][token] = own.beta[i] * key_norm;
      shared_.skips[head][token] = own.skip[i];
      factors.query[token] = power_of_two(exponents[i]) * query_norm * params_.problem.scale;
      factors.key[token] = -power_of_two(exponents[i]) * key_norm;
      factors.write[token] = power_of_two(total - exponents[i]) * own.beta[i] * key_norm;
    }
  }

  /// E diag(beta) below the diagonal, with the norm of each column's key.
  STRETTO_DEVICE float2 weights_of(int head, int pair) const {
    const float2 weights = at_columns(shared_.weights[head], pair);
    if constexpr (kIsByChannel) return below_diagonal(weights, pair);
    return times(decays_of(shared_.gates[head], pair), weights);
  }

  /// P, with its two rows times `factors` instead of the query's norm and the scale. The diagonal also gets
  /// the skip.
  STRETTO_DEVICE Accumulator<> weighted_scores(int head, const float (&factors)[2]) const {
    const Gates& gates = shared_.gates[head];
    float own[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half);
      own[half] = shared_.own_scores[row] * factors[half] * gates.own_beta[row] * gates.key_norm[row] +
                  shared_.skips[head][row];
    }
    Accumulator<> weighted;
    weighted.assign([&](int pair) {
      return plus(times(times(scores_[pair], factors[pair % 2]), weights_of(head, pair)),
                  on_diagonal(own[pair % 2], pair));
    });
    return weighted;
  }

  STRETTO_DEVICE void write_matrices(int head, abi::Index record) {
    const Gates& gates = shared_.gates[head];
    const auto query_factor = [&](int half) {
      return gates.query_norm[row_of(half)] * params_.problem.scale;
    };
    if constexpr (kRule != Rule::Plain) {
      const HalfMatrix inverse = invert(
          HalfMatrix::of([&](int pair) {
            return times(times(key_scores_[pair], -gates.key_norm[row_of(pair)]), weights_of(head, pair));
          }),
          shared_.operands);
      wait_for_staging();
      store_record(Operand<>::of([&](int pair) { return inverse[pair]; }), shared_.results + 1,
                   params_.records.inverse + record);

      // M is P + P (T - I), with queries of length one. So whatever is too small for fp16 is also negligible.
      Panel* strictly_lower = shared_.operands + 3;
      publish(HalfMatrix::of([&](int pair) { return plus(inverse[pair], on_diagonal(-1, pair)); }),
              strictly_lower);
      constexpr float kMinSquare = 1e-36F;
      const float to_unit[2] = {rsqrtf(shared_.squares[0][row_of(0)] + kMinSquare),
                                rsqrtf(shared_.squares[0][row_of(1)] + kMinSquare)};
      Accumulator<> mixing = weighted_scores(head, to_unit);
      HalfMatrix rounded = HalfMatrix::rounded(mixing);
      start_adding(mixing, rounded, DownColumns(strictly_lower));
      const float from_unit[2] = {FastMath::div(query_factor(0), to_unit[0]),
                                  FastMath::div(query_factor(1), to_unit[1])};
      finish(mixing, rounded);
      store_record(Operand<>::of([&](int pair) { return times(mixing[pair], from_unit[pair % 2]); }),
                   shared_.results, params_.records.mixing + record);
    } else {
      const auto mixing = Operand<>::rounded(weighted_scores(head, {query_factor(0), query_factor(1)}));
      wait_for_staging();
      store_record(mixing, shared_.results, params_.records.mixing + record);
    }
  }

  const PrepareParams& params_;
  Storage& shared_;
  Accumulator<> scores_;      // Q Kᵀ
  Accumulator<> key_scores_;  // K Kᵀ
};

}  // namespace stretto::device::recurrent
