// The prepare kernel's products when each key channel has its own decay, as in Kimi Delta Attention.
//
// E then lies inside the sums over channels, and exp(-G) would overflow. So the tokens are paired in spans of
// 1, 2 ... 32, and between two such spans E is split at the last token of the earlier one. Neither factor
// exceeds one, whatever the gates are. Each warp takes 16 tokens, and only the two largest sizes cross warps.
#pragma once

#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/products.cuh"
#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

class ChannelScores {
 public:
  STRETTO_DEVICE explicit ChannelScores(ChannelPrepareStorage& shared)
      : shared_(shared), warp_(uniform_warp_index()) {}

  /// Each thread sums the log decays of one channel.
  STRETTO_DEVICE void sum_decays(const PrepareParams& params, const Chunk& chunk, int head,
                                 abi::Index record) const {
    const abi::View& view = params.gates.log_decay;
    const int channel = static_cast<int>(threadIdx.x);
    const int tokens = channel < params.problem.key_size ? chunk.tokens() : 0;
    const float* next =
        static_cast<const float*>(view.data) + view.offset(chunk.span.batch, chunk.first, head, channel);
    float log_decays[kChunkTokens];
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token, next += view.head_stride)
      log_decays[token] = load_if(token < tokens, next);
    float sum = 0;
#pragma unroll
    for (int token = 0; token < kChunkTokens; ++token)
      shared_.exponents[token][channel] = sum += exponent_of(log_decays[token]);
    params.records.channel_decays[record].at[channel] = exp2f(sum);
    __syncthreads();
  }

  /// Finds Q Kᵀ and K Kᵀ below the diagonal, both with E, and the sums of `PrepareStorage`. It also stores
  /// the mainloop's decayed queries and keys.
  STRETTO_DEVICE void multiply(Accumulator<>& scores, Accumulator<>& key_scores, DecayedKeys* record) {
    if (warp_ < 2) write_earlier_keys(2 * kBlock - 1, warp_);
    if (warp_ % 2 == 0) write_earlier_keys(kBlock * (warp_ + 1) - 1, 2 + warp_ / 2);
    __syncthreads();

    Sums sums{};
#pragma unroll 1
    for (int column = 0; column < kKeySize / kBlock; ++column) add_channels(sums, column);
    auto& common = shared_.common;
    store_staged(queries(), &record->queries);
    store_staged(keys(), &record->keys);
    store_staged(common.results, &record->written_keys);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float query = sum_over_row(sums.query_squares[half]);
      const float key = sum_over_row(sums.key_squares[half]);
      const float own = sum_over_row(sums.own_scores[half]);
      if (is_first_in_row()) common.write_sums(row_of(half), query, key, own);
    }
    gather<0>(sums, scores);
    gather<1>(sums, key_scores);
    wait_for_staging();
    __syncthreads();
  }

 private:
  static constexpr int kSmallSizes = 3;  // Spans of 1, 2 and 4 lie within the blocks of 8 x 8.

  /// In each array of two, the first entry is for the queries and the second for the keys.
  struct Sums {
    float2 small[kSmallSizes][2][2];  // For each size and each block of 8 x 8.
    float2 corner[2];                 // Spans of 8.
    float2 near[2][4];                // Spans of 16.
    float2 far[2][2][4];              // Spans of 32, for each earlier block.
    float query_squares[2];
    float key_squares[2];
    float own_scores[2];
  };

  /// The warp's tokens, in 16 channels.
  struct Channels {
    int column;
    Block queries;
    Block keys;
    BlockSum exponents;
  };

  STRETTO_DEVICE Panel* queries() const { return shared_.common.operands; }
  STRETTO_DEVICE Panel* keys() const { return shared_.common.operands + kKeyPanels; }
  STRETTO_DEVICE float2 exponents_at(int token, int column, int pair) const {
    return at_columns(shared_.exponents[token] + column * kBlock, pair);
  }
  static STRETTO_DEVICE Block scaled(const Block& block, const BlockSum& factors) {
    return Block::of([&](int pair) { return times(block[pair], factors[pair]); });
  }
  /// The decays from the warp's tokens to a later one.
  STRETTO_DEVICE BlockSum decays_to(int token, int column) const {
    BlockSum decays;
    decays.assign([&](int pair) {
      return power_of_two(minus(exponents_at(token, column, pair), exponents_at(row_of(pair), column, pair)));
    });
    return decays;
  }

  /// Writes the warp's keys, decayed up to `split`, as the `row`-th block of rows of `earlier_keys`.
  STRETTO_DEVICE void write_earlier_keys(int split, int row) const {
#pragma unroll 2
    for (int column = 0; column < kKeySize / kBlock; ++column)
      scaled(Block::load(keys(), warp_, column), decays_to(split, column))
          .store(shared_.earlier_keys, row, column);
  }

  /// The warp's queries and keys, decayed from `split`, times `kCount` blocks of `earlier_keys` from `row`
  /// on.
  template <int kCount>
  STRETTO_DEVICE void add_earlier_keys(const Channels& own, int split, int row, float2 (*sums)[2][4]) const {
    BlockSum decays;
    decays.assign([&](int pair) {
      return power_of_two(minus(own.exponents[pair], exponents_at(split, own.column, pair)));
    });
    const Block readers[2] = {scaled(own.queries, decays), scaled(own.keys, decays)};
#pragma unroll
    for (int block = 0; block < kCount; ++block) {
      const Block earlier = Block::load(shared_.earlier_keys, row + block, own.column);
#pragma unroll
      for (int side = 0; side < 2; ++side) add_block_product(sums[block][side], readers[side], earlier);
    }
  }

  /// Spans of `kSize` within the warp's tokens. One instruction multiplies eight queries and eight keys.
  template <int kSize>
  STRETTO_DEVICE void add_spans(const Channels& own, float2 (*sums)[2]) const {
    BlockSum decays;
    decays.assign([&](int pair) {
      const int token = row_of(pair);
      const int split = token / (2 * kSize) * 2 * kSize + kSize - 1;
      const float2 distance = minus(own.exponents[pair], exponents_at(split, own.column, pair));
      return power_of_two(times(distance, token > split ? 1.0F : -1.0F));
    });
    const Block q = scaled(own.queries, decays);
    const Block k = scaled(own.keys, decays);
#pragma unroll
    for (int earlier = 0; earlier < (kSize < 8 ? 2 : 1); ++earlier) {
      const int later = kSize < 8 ? earlier : 1;
      add_warp_product<kBFloat16>(sums[earlier][0], sums[earlier][1],
                                  {q.at[later], k.at[later], q.at[later + 2], k.at[later + 2]}, k.at[earlier],
                                  k.at[earlier + 2]);
    }
  }

  STRETTO_DEVICE void add_channels(Sums& sums, int column) const {
    Channels own{column, Block::load(queries(), warp_, column), Block::load(keys(), warp_, column), {}};
    own.exponents.assign([&](int pair) { return exponents_at(row_of(pair), column, pair); });
#pragma unroll
    for (int pair = 0; pair < Block::kPairs; ++pair) {
      add_dot(sums.query_squares[pair % 2], own.queries[pair], own.queries[pair]);
      add_dot(sums.key_squares[pair % 2], own.keys[pair], own.keys[pair]);
      add_dot(sums.own_scores[pair % 2], own.queries[pair], own.keys[pair]);
    }
    add_spans<1>(own, sums.small[0]);
    add_spans<2>(own, sums.small[1]);
    add_spans<4>(own, sums.small[2]);
    add_spans<8>(own, &sums.corner);
    if (warp_ % 2 == 1) add_earlier_keys<1>(own, kBlock * warp_ - 1, 2 + warp_ / 2, &sums.near);
    if (warp_ >= 2) add_earlier_keys<2>(own, 2 * kBlock - 1, 0, sums.far);

    BlockSum from_start;
    from_start.assign([&](int pair) { return power_of_two(own.exponents[pair]); });
    scaled(own.keys, decays_to(kChunkTokens - 1, column)).store(shared_.common.results, warp_, column);
    scaled(own.queries, from_start).store(queries(), warp_, column);
    scaled(own.keys, from_start).store(keys(), warp_, column);
  }

  template <int kSide>
  STRETTO_DEVICE void gather(const Sums& sums, Accumulator<>& scores) const {
    const auto within_eight = [&](int half) {
      // Two tokens first share a span of twice the size that their highest differing bit gives.
      const int bits = Fragment::lane_row() ^ Fragment::lane_column();
      return select(bits >= 4, sums.small[2][half][kSide],
                    select(bits >= 2, sums.small[1][half][kSide], sums.small[0][half][kSide]));
    };
    const float2 diagonal[4] = {within_eight(0), sums.corner[kSide], {}, within_eight(1)};
    scores.assign([&](int pair) {
      const int block = pair / 4;
      float2 found = select(block == warp_, diagonal[pair % 4], {});
      if (block % 2 == 0) found = select(block + 1 == warp_, sums.near[kSide][pair % 4], found);
      if (block < 2) found = select(warp_ >= 2, sums.far[block % 2][kSide][pair % 4], found);
      return found;
    });
  }

  ChannelPrepareStorage& shared_;
  int warp_;
};

}  // namespace stretto::device::recurrent
