// One warp group's part of the gradients kernel when each key channel has its own decay.
//
// It takes 64 channels of one head. The equations are those of key_gradients.cuh, but transposed, so each
// warp has 16 channels of all tokens. E is split between spans of tokens as in channel_scores.cuh. A path's
// share of the decay's gradient is found where it starts and again where it ends. Both use the same rounded
// operands, so they cancel exactly outside the path.
#pragma once

#include "kernels/common/view.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/key_gradients.cuh"
#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

/// Sums over the channels, for each token.
struct alignas(16) ChannelSums {
  enum Kind { AlongQuery, AlongKey, Written, OwnScore, Kinds };

  float of_warps[Kinds][2 * kGroupWarps][kChunkTokens];
  float totals[Kinds][kChunkTokens];
  float own_gradients[kChunkTokens];  // The diagonal of dO Zᵀ, with the norms and the scale.
  float weights[kChunkTokens];        // Beta times the key's norm.
};

/// G for one warp group, in the order of an accumulator's registers. It has no room in those.
struct ChannelExponents {
  float2 at[Accumulator<>::kPairs][kWarpGroupThreads];
};

class ChannelGradient {
 public:
  STRETTO_DEVICE ChannelGradient(const GradientParams& params, const Chunk& chunk, int head, int panel,
                                 ChannelExponents& exponents)
      : params_(params), chunk_(chunk), head_(head), panel_(panel), exponents_(exponents) {
    for_each_token(params.log_decay, [&](int i, const float* address, bool exists) {
      start_copy_if(exists, address, &exponents_at(i / 2).x + i % 2);
    });
    of_query_.clear();
    of_reading_.clear();
    of_writing_.clear();
    overlap_.clear();
    grad_scores_.clear();
  }

  STRETTO_DEVICE void add_panel(const ValueStage& values) {
    const Panel* state = values.state + panel_;
    const Panel* grad_state = values.grad_state + panel_;
    start_adding(of_query_, DownColumns(state), AlongRows(&values.grad_out));
    start_adding(of_reading_, DownColumns(state), AlongRows(&values.grad_value));
    start_adding(of_writing_, DownColumns(grad_state), AlongRows(&values.residual));
    start_adding(overlap_, DownColumns(state), DownColumns(grad_state));
    start_adding(grad_scores_, AlongRows(panel_ == 0 ? &values.grad_out : &values.grad_value),
                 AlongRows(&values.residual));
    finish(of_query_, of_reading_, of_writing_, overlap_, grad_scores_);
  }

  /// Both groups must call this, with the same two panels of `scores`.
  STRETTO_DEVICE void finish_and_store(KeyStage& stage, const Gates& gates, Panel* scores,
                                       ChannelSums& sums) {
    share_grad_scores(gates, scores, sums);
    sum_exponents();
    wait_for_both_groups();
    const Inputs inputs{stage.queries + panel_, stage.keys + panel_, scores, sums.weights};
    add_paths_of_states(inputs, gates);
    fence_sums();
    add_spans<32>(inputs, 0);
#pragma unroll
    for (int block = 0; block < kPanelBlocks; block += 2) add_spans<16>(inputs, block);
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      add_spans<8>(inputs, block);
      add_spans<4>(inputs, block);
      add_spans<2>(inputs, block);
      add_spans<1>(inputs, block);
    }
    store_decay_gradients();
    store_keys(stage, gates, sums);
  }

 private:
  struct Inputs {
    const Panel* queries;
    const Panel* keys;
    const Panel* scores;  // dO Zᵀ and -dV Zᵀ, with the norm of each row's reader.
    const float* weights;
  };

  static STRETTO_DEVICE void wait_for_both_groups() { named_barrier_sync(1, 2 * kWarpGroupThreads); }

  /// Calls `visit(index, address, exists)` for each of the thread's elements in an fp32 tensor.
  template <class Visit>
  STRETTO_DEVICE void for_each_token(const abi::View& view, Visit visit) const {
    const int channel = panel_ * kPanelSize + row_of(0);
    float* first = static_cast<float*>(view.data) +
                   view.offset(chunk_.span.batch, chunk_.first + column_of(0), head_, channel);
    const auto tokens_of = [&](int half) {
      return channel + 8 * half < params_.problem.key_size ? chunk_.tokens() - column_of(0) : 0;
    };
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 8, first += 8 * view.head_stride) {
      asm volatile("" : "+l"(first));  // Otherwise each address is multiplied out.
#pragma unroll
      for (int i = 0; i < 4; ++i)
        visit(token / 2 + i, first + view.offset(0, i % 2, 0, i / 2 * 8), token + i % 2 < tokens_of(i / 2));
    }
  }

  /// A pair of the thread, or of another `lane` of the four that share its rows.
  STRETTO_DEVICE float2& exponents_at(int pair, int lane = lane_index() % 4) const {
    return exponents_.at[pair][threadIdx.x % kWarpGroupThreads / 4 * 4 + lane];
  }

  /// Replaces each element by `first` plus the elements before it in its row.
  static STRETTO_DEVICE void sum_earlier(Accumulator<>& matrix, float first_row, float second_row) {
    float carried[2] = {first_row, second_row};
    const int lane = lane_index() % 4;
    matrix.assign([&](int pair) {
      const float2 own = matrix[pair];
      const float both = own.x + own.y;
      const float neighbour = __shfl_xor_sync(kAllLanes, both, 1);
      const float other_two = __shfl_xor_sync(kAllLanes, both + neighbour, 2);
      const float before =
          carried[pair % 2] + (lane >= 2 ? other_two : 0.0F) + (lane % 2 == 1 ? neighbour : 0.0F);
      carried[pair % 2] += both + neighbour + other_two;
      return float2{before, before + own.x};
    });
  }

  STRETTO_DEVICE void share_grad_scores(const Gates& gates, Panel* scores, ChannelSums& sums) {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = row_of(half);
      factors[half] = panel_ == 0 ? gates.query_norm[token] * params_.problem.scale : -gates.key_norm[token];
      const float own = sum_over_row(grad_scores_.own_diagonal(half)) * factors[half];
      if (is_first_in_row())
        (panel_ == 0 ? sums.own_gradients : sums.weights)[token] =
            (panel_ == 0 ? own : gates.beta[token]) * gates.key_norm[token];
      past_chunk_[half] = sum_over_row(overlap_.own_diagonal(half));
    }
    Operand<>::of([&](int pair) {
      return times(grad_scores_[pair], factors[pair % 2]);
    }).store(scores + panel_);
  }

  /// Turns the log decays into G.
  STRETTO_DEVICE void sum_exponents() {
    wait_for_copies();
    is_clamped_ = 0;
    Accumulator<> steps;
    steps.assign([&](int pair) {
      const float2 own = exponents_at(pair);
      is_clamped_ |= (own.x < kMinLogDecay ? 1U : 0U) << 2 * pair | (own.y < kMinLogDecay ? 2U : 0U)
                                                                        << 2 * pair;
      return float2{exponent_of(own.x), exponent_of(own.y)};
    });
    cute::warpgroup_fence_operand(is_clamped_);
    Accumulator<> before = steps;
    sum_earlier(before, 0, 0);
#pragma unroll
    for (int pair = 0; pair < Accumulator<>::kPairs; ++pair)
      exponents_at(pair) = plus(before[pair], steps[pair]);
  }

  /// The paths that start at S or end at S'.
  STRETTO_DEVICE void add_paths_of_states(const Inputs& inputs, const Gates& gates) {
    constexpr int kLast = Accumulator<>::kPairs - 2;
    const float totals[2] = {exponents_at(kLast, 3).y, exponents_at(kLast + 1, 3).y};
    float from_state[2] = {};
    Block queries;
    Block keys;
    leaving_.assign([&](int pair) {
      if (pair % 4 == 0) {
        __syncwarp();  // Otherwise the compiler loads all at once.
        queries = Block::load_transposed(inputs.queries, pair / 4);
        keys = Block::load_transposed(inputs.keys, pair / 4);
      }
      const float2 from_start = power_of_two(exponents_at(pair));
      const float2 to_end = power_of_two(minus({totals[pair % 2], totals[pair % 2]}, exponents_at(pair)));
      const float2 query_factors = times(at_columns(gates.query_norm, pair), params_.problem.scale);
      of_query_.set(pair, times(of_query_[pair], times(from_start, query_factors)));
      of_reading_.set(
          pair, times(times(of_reading_[pair], -1), times(from_start, at_columns(gates.key_norm, pair))));
      of_writing_.set(pair, times(of_writing_[pair], to_end));
      const float2 ending =
          plus(times(queries[pair % 4], of_query_[pair]), times(keys[pair % 4], of_reading_[pair]));
      from_state[pair % 2] += ending.x + ending.y;
      return minus(times(times(keys[pair % 4], at_columns(inputs.weights, pair)), of_writing_[pair]), ending);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half)
      from_state_[half] = sum_over_row(from_state[half]) + past_chunk_[half] * exp2f(totals[half]);
    cute::warpgroup_fence_operand(from_state_[0]);
    cute::warpgroup_fence_operand(from_state_[1]);
  }

  /// Whether the `step`-th token of a pair lies in the later one of its two spans.
  template <int kSize>
  static STRETTO_DEVICE bool is_later(int pair, int step) {
    if constexpr (kSize == 1) return step == 1;
    return ((kSize < 8 ? Fragment::lane_column() : pair / 2 * 8) & kSize) != 0;
  }
  template <int kSize>
  static STRETTO_DEVICE float2 by_span(int pair, float2 earlier, float2 later) {
    return {select(is_later<kSize>(pair, 0), later.x, earlier.x),
            select(is_later<kSize>(pair, 1), later.y, earlier.y)};
  }

  /// The decays between a pair's tokens and the last token of the earlier span.
  template <int kSize>
  STRETTO_DEVICE float2 split_decays(int pair) const {
    const float2 own = exponents_at(pair);
    if constexpr (kSize == 1) return {1, power_of_two(own.y - own.x)};
    constexpr int kPairsOfSpan = kSize < 8 ? 1 : kSize / 4;
    const int holder =
        kSize < 8 ? pair : pair / (2 * kPairsOfSpan) * 2 * kPairsOfSpan + kPairsOfSpan - 2 + pair % 2;
    const float split = exponents_at(holder, kSize == 2 ? lane_index() & 2 : (kSize == 4 ? 1 : 3)).y;
    return power_of_two(times(minus(own, {split, split}), is_later<kSize>(pair, 0) ? 1.0F : -1.0F));
  }

  /// Keeps the entries of a diagonal block that lead from an earlier span to its later one.
  template <int kSize, bool kIsTransposed>
  static STRETTO_DEVICE Block between_spans(const Block& block) {
    if constexpr (kSize >= kBlock) return block;
    if constexpr (kSize == 8)
      return {{0, kIsTransposed ? 0 : block.at[1], kIsTransposed ? block.at[2] : 0, 0}};
    const int row = Fragment::lane_row();
    const auto keeps = [&](int column) {
      return (row ^ column) / kSize == 1 && (row < column) == kIsTransposed;
    };
    const unsigned mask = (keeps(Fragment::lane_column()) ? 0xffffU : 0) |
                          (keeps(Fragment::lane_column() + 1) ? 0xffff0000U : 0);
    return {{block.at[0] & mask, 0, 0, block.at[3] & mask}};
  }

  /// The paths between spans of `kSize` tokens, in one block of 16 from `first` on, or in two whole spans.
  template <int kSize>
  STRETTO_DEVICE void add_spans(const Inputs& inputs, int first) {
    constexpr int kBlocks = kSize < kBlock ? 1 : 2 * kSize / kBlock;
    BlockSum decays[kBlocks];
    Block queries[kBlocks];
    Block keys[kBlocks];  // In an earlier span, these have the weights too.
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int pairs = 4 * (first + block);
      const Block q = Block::load_transposed(inputs.queries, first + block);
      const Block k = Block::load_transposed(inputs.keys, first + block);
      decays[block].assign([&](int i) { return split_decays<kSize>(pairs + i); });
      queries[block] = Block::of([&](int i) { return times(q[i], decays[block][i]); });
      keys[block] = Block::of([&](int i) {
        const float2 decayed = times(k[i], decays[block][i]);
        return by_span<kSize>(pairs + i, times(decayed, at_columns(inputs.weights, pairs + i)), decayed);
      });
    }
    if constexpr (kBlocks > 1) fence_sums();
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      // It is cheaper to find these again than to keep so many.
      if constexpr (kBlocks > 1)
        decays[block].assign([&](int i) { return split_decays<kSize>(4 * (first + block) + i); });
      float2 of_query[4] = {};
      float2 of_key[4] = {};
#pragma unroll
      for (int other = 0; other < kBlocks; ++other) {
        const auto scores = [&](int side) {
          return between_spans<kSize, false>(Block::load(inputs.scores + side, first + block, first + other));
        };
        const auto transposed = [&](int side) {
          return between_spans<kSize, true>(
              Block::load_transposed(inputs.scores + side, first + other, first + block));
        };
        if (kBlocks == 1 || (other < kBlocks / 2 && block >= kBlocks / 2)) {
          add_block_product(of_query, keys[other], scores(0));
          add_block_product(of_key, keys[other], scores(1));
        }
        if (kBlocks == 1 || (block < kBlocks / 2 && other >= kBlocks / 2)) {
          add_block_product(of_key, queries[other], transposed(0));
          add_block_product(of_key, keys[other], transposed(1));
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = 4 * (first + block) + i;
        const auto add = [&](Accumulator<>& sum, float2 product, bool in_later) {
          const float2 more = plus(sum[pair], times(product, decays[block][i]));
          sum.set(pair,
                  in_later ? by_span<kSize>(pair, sum[pair], more) : by_span<kSize>(pair, more, sum[pair]));
        };
        add(of_query_, of_query[i], true);
        add(of_reading_, of_key[i], true);
        add(of_writing_, of_key[i], false);
        const float2 paths = times(keys[block][i], of_key[i]);
        leaving_.set(
            pair, by_span<kSize>(pair, plus(leaving_[pair], paths),
                                 minus(minus(leaving_[pair], paths), times(queries[block][i], of_query[i]))));
      }
      fence_sums();
    }
  }

  /// Otherwise the compiler puts off all additions, and spills their terms.
  STRETTO_DEVICE void fence_sums() {
    of_query_.fence();
    of_reading_.fence();
    of_writing_.fence();
    leaving_.fence();
    __syncwarp();
  }

  STRETTO_DEVICE void store_decay_gradients() {
    sum_earlier(leaving_, from_state_[0], from_state_[1]);
    if (params_.gradients.log_decay.data == nullptr) return;
    for_each_token(params_.gradients.log_decay, [&](int i, float* address, bool exists) {
      store_if(exists, address, select((is_clamped_ >> i & 1) != 0, 0.0F, leaving_.at[i]));
    });
  }

  /// Adds each token's weight on its own output, and finishes the norms and the betas.
  STRETTO_DEVICE void store_keys(KeyStage& stage, const Gates& gates, ChannelSums& sums) {
    const Operand<> queries = Operand<>::load_transposed(stage.queries + panel_);
    const Operand<> keys = Operand<>::load_transposed(stage.keys + panel_);
    const auto sum_products = [&](ChannelSums::Kind kind, const Operand<>& left, const auto& right) {
      float2 columns[kPanelSize / 8];
#pragma unroll
      for (int i = 0; i < kPanelSize / 8; ++i)
        columns[i] = plus(times(left[2 * i], right[2 * i]), times(left[2 * i + 1], right[2 * i + 1]));
      reinterpret_cast<float2*>(sums.of_warps[kind][panel_ * kGroupWarps + warp_in_group()])[lane_index()] =
          sum_over_columns(columns);
    };
    const auto own = [&](int pair) {
      return times(at_columns(sums.own_gradients, pair), at_columns(gates.own_beta, pair));
    };
    sum_products(ChannelSums::Written, keys, of_writing_);
    sum_products(ChannelSums::OwnScore, keys, queries);
    of_query_.assign([&](int pair) { return plus(of_query_[pair], times(keys[pair], own(pair))); });
    Accumulator<> of_key;
    of_key.assign([&](int pair) {
      return plus(plus(of_reading_[pair], times(of_writing_[pair], at_columns(sums.weights, pair))),
                  times(queries[pair], own(pair)));
    });
    sum_products(ChannelSums::AlongQuery, queries, of_query_);
    sum_products(ChannelSums::AlongKey, keys, of_key);
    wait_for_both_groups();
    sum_over_warps(gates, sums);
    wait_for_both_groups();

    const auto store = [&](const Accumulator<>& gradient, const Operand<>& of, ChannelSums::Kind kind,
                           Panel* to) {
      Operand<>::of([&](int pair) {
        return minus(gradient[pair], times(of[pair], at_columns(sums.totals[kind], pair)));
      }).store_transposed(to + panel_);
    };
    store(of_query_, queries, ChannelSums::AlongQuery, stage.queries);
    store(of_key, keys, ChannelSums::AlongKey, stage.keys);
    fence_shared_memory();
    store_beta_gradients(sums);
  }

  /// Each thread of the two groups takes one total, and gives it its factor.
  STRETTO_DEVICE void sum_over_warps(const Gates& gates, ChannelSums& sums) const {
    const int kind = 2 * panel_ + warp_in_group() / 2;
    const int token = static_cast<int>(threadIdx.x % kChunkTokens);
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < 2 * kGroupWarps; ++warp) total += sums.of_warps[kind][warp][token];
    const float norm = (kind == ChannelSums::AlongQuery ? gates.query_norm : gates.key_norm)[token];
    if (kind == ChannelSums::OwnScore) {
      total *= sums.own_gradients[token];
    } else if (kind == ChannelSums::Written) {
      total *= norm;
    } else {
      total = params_.problem.normalizes ? total * norm * norm : 0.0F;
    }
    sums.totals[kind][token] = total;
  }

  STRETTO_DEVICE void store_beta_gradients(const ChannelSums& sums) const {
    const int token = static_cast<int>(threadIdx.x % kWarpGroupThreads);
    if (token >= min(chunk_.tokens(), kChunkTokens)) return;
    const float own = sums.totals[ChannelSums::OwnScore][token];
    const float beta = sums.totals[ChannelSums::Written][token] + (params_.has_own_beta ? 0.0F : own);
    const abi::View& view = panel_ == 0 ? params_.gradients.beta : params_.gradients.own_beta;
    if (view.data != nullptr)
      store_element(view, view.offset(chunk_.span.batch, chunk_.first + token, head_),
                    panel_ == 0 ? beta : own);
  }

  const GradientParams& params_;
  Chunk chunk_;
  int head_;
  int panel_;

  ChannelExponents& exponents_;
  unsigned is_clamped_;  // A bit for each of those.
  // These three treat the norms as constants, and the last lacks the weights.
  Accumulator<> of_query_;
  Accumulator<> of_reading_;
  Accumulator<> of_writing_;
  Accumulator<> overlap_;      // S dS'ᵀ
  Accumulator<> grad_scores_;  // The first group has dO Zᵀ, and the second dV Zᵀ.
  Accumulator<> leaving_;      // The paths that start at a token, less those that end there.
  float past_chunk_[2];
  float from_state_[2];  // All paths that start at S.
};

}  // namespace stretto::device::recurrent
