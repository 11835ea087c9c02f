// Computes all that does not depend on the state, for all chunks in parallel: M, T and the factors of
// abi.hpp.
//
// The kernel is persistent, and a block is one warp group. It multiplies a chunk's queries and keys once, and
// then takes their heads in turn while the next ones load.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/channel_scores.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/inverse.cuh"
#include "kernels/recurrent/lower_blocks.cuh"

namespace stretto::device::recurrent {

template <Rule kRule, Decays kDecays, int kRank>
class Prepare {
 public:
  static STRETTO_DEVICE void run(const PrepareParams& params) {
    check_shared_start();
    Prepare block(params);
    if (threadIdx.x == 0) {
      block.loaded().init(1);
      publish_barriers();
    }
    __syncthreads();
    wait_for_earlier_kernels();
    Item item = block.item_from(blockIdx.x);
    block.start_loads(item);
#pragma unroll 1
    for (int parity = 0; item.chunk.tokens() > 0; parity ^= 1) item = block.take(item, parity);
    wait_for_staging();
  }

 private:
  static constexpr bool kIsByChannel = kRule == Rule::DeltaByChannel;
  static constexpr int kPreparedHeads = prepared_heads(kRule);
  using Storage = PrepareStorage<kRule>;

  /// With `shared_storage`, this one would spill.
  static STRETTO_DEVICE ChannelPrepareStorage& channel_storage() {
    return *reinterpret_cast<ChannelPrepareStorage*>(dynamic_shared_memory());
  }
  static STRETTO_DEVICE Storage& storage() {
    if constexpr (kIsByChannel) {
      return channel_storage().common;
    } else {
      return shared_storage<Storage>();
    }
  }

  /// A lane's two adjacent tokens.
  struct LaneGates {
    PendingElement log_decay[2];
    PendingElement beta[2];
    PendingElement own_beta[2];
    PendingElement skip[2];
  };

  /// A chunk, and some heads of one group.
  struct Item {
    unsigned index;
    Chunk chunk;
    abi::Index first_record;
    int key_head;
    int first_head;
    int heads;
  };

  STRETTO_DEVICE explicit Prepare(const PrepareParams& params) : params_(params), shared_(storage()) {}

  STRETTO_DEVICE Barrier& loaded() const { return reinterpret_cast<Barrier&>(shared_.barrier); }
  STRETTO_DEVICE Panel* queries() const { return shared_.operands; }
  STRETTO_DEVICE Panel* keys() const { return shared_.operands + kKeyPanels; }

  /// The block's first item from `index` on that has tokens, or else one that has none.
  STRETTO_DEVICE Item item_from(unsigned index) const {
    const ChunkedProblem& problem = params_.problem;
    Item item = {};
    for (; index < params_.items && item.chunk.tokens() == 0; index += gridDim.x) {
      unsigned rest = item.index = index;
      const int in_group = params_.parts.take_from(rest) * kPreparedHeads;
      item.key_head = params_.key_heads.take_from(rest);
      item.first_head = item.key_head * problem.group + in_group;
      item.heads = min(problem.group - in_group, kPreparedHeads);
      item.first_record = problem.record(rest, item.first_head);
      if (problem.sequences.starts != nullptr) {
        item.chunk = problem.sequences.chunk_in(static_cast<int>(rest));
      } else {
        item.chunk.first = params_.chunks.take_from(rest) * kChunkTokens;
        item.chunk.span = {static_cast<int>(rest), 0, problem.sequences.tokens};
      }
    }
    return item;
  }

  /// The gates only go to L2.
  STRETTO_DEVICE void start_loads(const Item& item) const {
    const Chunk& chunk = item.chunk;
    if (chunk.tokens() == 0) return;
    if (uniform_warp_index() == kGroupWarps - 1 && cute::elect_one_sync()) {
      loaded().arrive_expecting(sizeof(shared_.operands));
      const ChunkRows rows(params_.problem.sequences, chunk);
      rows.load_keys(params_.query, item.key_head, queries(), loaded());
      rows.load_keys(params_.key, item.key_head, keys(), loaded());
    }
    const GateViews& views = params_.gates;
    if constexpr (kIsByChannel) {
      constexpr int kElementBytes = kDecays == Decays::Given ? 4 : 2;
      prefetch_rows<kKeySize * kElementBytes>(views.log_decay, params_.problem.key_size, chunk,
                                              item.first_head);
    }
    const int row = static_cast<int>(threadIdx.x % kChunkTokens);
    const auto prefetch_gate = [&](const abi::View& view) {
      if (row < chunk.tokens())
        prefetch(view, view.offset(chunk.span.batch, (chunk.first + row) / kRank, item.first_head));
    };
    if (threadIdx.x < kChunkTokens) {
      prefetch_gate(views.beta);
    } else if constexpr (!kIsByChannel) {
      prefetch_gate(views.log_decay);
    }
  }

  /// Returns the next item.
  STRETTO_DEVICE Item take(const Item& item, int parity) {
    // Each warp takes the gates of one head.
    const int warp = uniform_warp_index();
    LaneGates own;
    if (warp < item.heads) load_gates(own, item.chunk, item.first_head + warp);
    if constexpr (kIsByChannel) {
      ChannelScores<kDecays> scores(channel_storage());
      scores.sum_decays(params_, item.chunk, item.first_head);
      loaded().wait(parity);
      wait_for_staging();
      scores.multiply(scores_, key_scores_, params_.records, item.first_record);
      fence_shared_memory();
    } else {
      loaded().wait(parity);
      multiply();
    }
    if (warp < item.heads) write_gates(own, warp, item.first_record + warp);
    const Item next = item_from(item.index + gridDim.x);
    if constexpr (!kIsByChannel) start_loads(next);
    find_row_factors();
    __syncthreads();
    if constexpr (kIsByChannel) start_loads(next);
#pragma unroll 1
    for (int head = 0; head < (kIsByChannel ? 1 : item.heads); ++head)
      write_matrices(shared_.heads[head], item.first_record + head);
    return next;
  }

  STRETTO_DEVICE void load_gates(LaneGates& own, const Chunk& chunk, int head) const {
    const auto load = [&](const abi::View& view, PendingElement* two, bool is_for_all_rows = true) {
      const abi::Index first = view.offset(chunk.span.batch, (chunk.first + 2 * lane_index()) / kRank, head);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = 2 * lane_index() + i;
        two[i] = {view, first + i / kRank * view.head_stride,
                  row < chunk.tokens() && (is_for_all_rows || row % kRank == 0)};
      }
    };
    const GateViews& views = params_.gates;
    if constexpr (!kIsByChannel) load(views.log_decay, own.log_decay, false);
    load(views.beta, own.beta);
    if (views.own_beta.data != nullptr) load(views.own_beta, own.own_beta);
    if constexpr (kRule == Rule::Plain) load(views.skip, own.skip);
  }

  /// Finds Q Kᵀ, K Kᵀ and the norms.
  STRETTO_DEVICE void multiply() {
    float squares[2][2] = {};
    Accumulator<> scores;
    if (kRule != Rule::Plain || params_.problem.normalizes) {
      Accumulator<> of_queries;
      Accumulator<> of_keys;
      start_product<kKeySize>(of_queries, AlongRows(queries()), AlongRows(queries()));
      start_product<kKeySize>(of_keys, AlongRows(keys()), AlongRows(keys()));
      if constexpr (kRule != Rule::Plain)
        start_product<kKeySize>(scores, AlongRows(queries()), AlongRows(keys()));
      finish<kRule != Rule::Plain ? 1 : 0>(of_queries, of_keys);
      key_scores_ = Triangle::of(of_keys);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        squares[0][half] = Triangle::of(of_queries).diagonal(half);
        squares[1][half] = key_scores_.diagonal(half);
      }
    }
    if constexpr (kRule == Rule::Plain)
      start_product<kKeySize>(scores, AlongRows(queries()), AlongRows(keys()));
    finish(scores);
    scores_ = Triangle::of(scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (holds_diagonal())
        shared_.write_sums(row_of(half), squares[0][half], squares[1][half], scores_.diagonal(half));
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

    const auto write = [](float* vector, auto value_at) {
      reinterpret_cast<float2*>(vector)[lane_index()] = {value_at(0), value_at(1)};
    };
    const auto norms_of = [&](int side) {
      return float2{norm_of(shared_.squares[side][2 * lane_index()]),
                    norm_of(shared_.squares[side][2 * lane_index() + 1])};
    };
    const float query_norms[2] = {norms_of(0).x, norms_of(0).y};
    const float key_norms[2] = {norms_of(1).x, norms_of(1).y};
    const float betas[2] = {own.beta[0].value(), own.beta[1].value()};
    const auto own_beta = [&](int i) {
      return params_.gates.own_beta.data != nullptr ? own.own_beta[i].value() : betas[i];
    };
    const auto weight = [&](int i) { return betas[i] * key_norms[i]; };

    ScoreFactors& of_scores = shared_.heads[head];
    write(of_scores.exponent, [&](int i) { return exponents[i]; });
    write(of_scores.weights, weight);
    write(of_scores.own_weights, [&](int i) { return own_beta(i) * key_norms[i]; });
    if constexpr (kRule == Rule::Plain) write(of_scores.skips, [&](int i) { return own.skip[i].value(); });
#pragma unroll
    for (int warp = 0; warp < kGroupWarps; ++warp) {
      const float split = __shfl_sync(kAllLanes, through, max(warp * kBlock / 2 - 1, 0));
      const auto decayed = [&](int i) {
        return select(2 * lane_index() < warp * kBlock, weight(i) * power_of_two(split - exponents[i]), 0.0F);
      };
      if (2 * lane_index() < Triangle::kEarlierColumns) write(of_scores.earlier[warp], decayed);
    }

    Factors& factors = params_.records.factors[record];
    if (lane_index() == 0) factors.decay = exp2f(total);
    write(factors.query,
          [&](int i) { return power_of_two(exponents[i]) * query_norms[i] * params_.problem.scale; });
    write(factors.key, [&](int i) { return -power_of_two(exponents[i]) * key_norms[i]; });
    write(factors.write, [&](int i) { return power_of_two(total - exponents[i]) * weight(i); });
    if (params_.records.gates == nullptr) return;
    Gates& gates = params_.records.gates[record];
    write(gates.exponent, [&](int i) { return exponents[i]; });
    write(gates.beta, [&](int i) { return betas[i]; });
    write(gates.own_beta, own_beta);
    write(gates.query_norm, [&](int i) { return query_norms[i]; });
    write(gates.key_norm, [&](int i) { return key_norms[i]; });
#pragma unroll
    for (int i = 0; i < 2; ++i) gates.is_clamped[2 * lane_index() + i] = log_decay(i) < kMinLogDecay;
  }

  /// Finds the factors of the rows that all heads share.
  STRETTO_DEVICE void find_row_factors() {
    constexpr float kMinSquare = 1e-36F;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float square = shared_.squares[0][row_of(half)];
      const float whole = norm_of(square) * params_.problem.scale;
      query_factors_[half] = kRule == Rule::Plain ? whole : rsqrtf(square + kMinSquare);
      remaining_factors_[half] = FastMath::div(whole, query_factors_[half]);
      key_factors_[half] = -norm_of(shared_.squares[1][row_of(half)]);
    }
  }

  /// Finds diag(`factors`) (`scores` ∘ E) diag(beta) below the diagonal, with the norm of each column's key.
  /// Before the warp's own block, E is a product of a row's and a column's factor, and neither exceeds one.
  STRETTO_DEVICE Triangle weighted(const Triangle& scores, const float (&factors)[2],
                                   const ScoreFactors& head, const float (&diagonal)[2]) const {
    const int first = kBlock * warp_in_group();
    const auto decay_from = [&](float earlier, int half) {
      return kIsByChannel ? 1.0F : power_of_two(head.exponent[row_of(half)] - earlier);
    };
    const float split = head.exponent[max(first - 1, 0)];
    const float of_rows[2] = {factors[0] * decay_from(split, 0), factors[1] * decay_from(split, 1)};
    Triangle all;
    all.earlier.assign([&](int pair) {
      return times(times(scores.earlier[pair], of_rows[pair % 2]),
                   at_columns(head.earlier[warp_in_group()], pair));
    });
    all.own.assign([&](int pair) {
      const float2 exponents = at_columns(head.exponent + first, pair);
      const float2 weighed =
          times(times(scores.own[pair], factors[pair % 2]), at_columns(head.weights + first, pair));
      return with_diagonal(
          times(weighed, {decay_from(exponents.x, pair % 2), decay_from(exponents.y, pair % 2)}), pair,
          diagonal[pair % 2]);
    });
    return all;
  }

  /// P without `remaining_factors_`. The diagonal also gets the skip.
  STRETTO_DEVICE Triangle weighted_scores(const ScoreFactors& head) const {
    const auto own = [&](int half) {
      const int row = row_of(half);
      const float score = shared_.own_scores[row] * query_factors_[half] * head.own_weights[row];
      return kRule == Rule::Plain ? score + head.skips[row] : score;
    };
    Triangle all = weighted(scores_, query_factors_, head, {own(0), own(1)});
#pragma unroll
    for (int half = 0; half < 2 && kRank > 1; ++half) {
      const int pair = 3 * half;
      const float2 weights = at_columns(head.own_weights + kBlock * warp_in_group(), pair);
      const float2 within = plus(times(times(scores_.own[pair], query_factors_[half]), weights),
                                 on_diagonal(head.skips[row_of(half)]));
      all.own.set(pair,
                  select(tokens_between<kRank>(row_of(half) % kBlock, pair) == 0, within, all.own[pair]));
    }
    return all;
  }

  STRETTO_DEVICE void write_matrices(const ScoreFactors& head, abi::Index record) {
    if constexpr (kRule == Rule::Plain) {
      const Triangle mixing = weighted_scores(head);
      wait_for_staging();
      stage_blocks(Operand<Triangle::kEarlierColumns>::rounded(mixing.earlier), shared_.workspace);
      stage_blocks(Block::rounded(mixing.own), shared_.workspace, warp_in_group());
      store_staged_blocks(shared_.workspace, params_.records.mixing + record);
    } else {
      const HalfMatrix inverse = invert(weighted(key_scores_, key_factors_, head, {0, 0}), shared_.workspace);
      // M is P + P (T - I), with queries of length one. So whatever is too small for fp16 is also negligible.
      Panel* strictly_lower = shared_.workspace + 3;
      publish(without_identity(inverse), strictly_lower);
      stage_blocks(Operand<>::of([&](int pair) { return inverse[pair]; }), shared_.workspace + 1);
      const Triangle scores = weighted_scores(head);
      Accumulator<> mixing;
      mixing.assign([&](int pair) {
        const float2 earlier = pair < Triangle::kEarlierPairs ? scores.earlier[pair] : float2{};
        return pair % 4 == 2 ? earlier : select(pair / 4 == warp_in_group(), scores.own[pair % 4], earlier);
      });
      HalfMatrix rounded = HalfMatrix::rounded(mixing);
      start_adding(mixing, rounded, DownColumns(strictly_lower));
      store_staged_blocks(shared_.workspace + 1, params_.records.inverse + record);
      finish(mixing, rounded);
      stage_blocks(Operand<>::of([&](int pair) { return times(mixing[pair], remaining_factors_[pair % 2]); }),
                   shared_.workspace + 2);
      store_staged_blocks(shared_.workspace + 2, params_.records.mixing + record);
    }
  }

  const PrepareParams& params_;
  Storage& shared_;
  Triangle scores_;      // Q Kᵀ
  Triangle key_scores_;  // K Kᵀ
  // The product of these two is a query's norm times the scale.
  float query_factors_[2];
  float remaining_factors_[2];
  float key_factors_[2];
};

}  // namespace stretto::device::recurrent
