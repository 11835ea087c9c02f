// One warp group's part of the gradients kernel when each key channel has its own decay.
//
// It takes 64 channels of one head. The equations are those of key_gradients.cuh, but transposed, so each
// warp has 16 channels of all tokens. Blocks of tokens have frames and spans as in channel_scores.cuh. A
// path's share of the decay's gradient is found where it starts and again where it ends. Both use the same
// rounded operands, so they cancel exactly outside the path.
#pragma once

#include "kernels/common/view.cuh"
#include "kernels/recurrent/decay_gate.cuh"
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

template <Decays kDecays>
class ChannelGradient {
 public:
  STRETTO_DEVICE ChannelGradient(const GradientParams& params, const Chunk& chunk, int head,
                                 abi::Index record, int panel, ChannelExponents& exponents)
      : params_(params), chunk_(chunk), head_(head), record_(record), panel_(panel), exponents_(exponents) {
    if constexpr (kDecays == Decays::Given) {
#pragma unroll
      for (int block = 0; block < kPanelBlocks; ++block) {
        for_each_token(params.log_decay, block, [&](int i, const float* address, bool exists) {
          start_copy_if(exists, address, &exponents_at(4 * block + i / 2).x + i % 2);
        });
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int size = params.problem.key_size;
      gates_[half] = {params.gate, head * size + channel_of(half), channel_of(half) < size};
    }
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

  /// Both groups must call this, with the same two panels of `scores`. With a gate, the gradient of its
  /// argument overwrites `raw_decays`.
  STRETTO_DEVICE void finish_and_store(KeyStage& stage, Panel* raw_decays, const Gates& gates, Panel* scores,
                                       ChannelSums& sums) {
    share_grad_scores(gates, scores, sums);
    sum_exponents(raw_decays + panel_);
    wait_for_both_groups();
    const Inputs inputs{stage.queries + panel_, stage.keys + panel_, scores, sums.weights};
    const Frames frames = find_frames();
    const DecayedRows rows = decay_rows(inputs, frames, gates);
    float2 gate_sums[2] = {};  // For the bias and the rate.
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      add_paths(inputs, frames, rows, block);
      if (__builtin_expect(!frames.is_mild, false)) {
        // Unrolled, the kernel would outgrow the instruction cache.
#pragma unroll 1
        for (int size = 1; size < kBlock; size *= 2) add_spans(inputs, block, size);
      }
      store_decay_gradients(raw_decays + panel_, block, gate_sums);
    }
    if constexpr (kDecays != Decays::Given) store_gate_sums(gate_sums);
    store_keys(stage, gates, sums);
  }

 private:
  struct Inputs {
    const Panel* queries;
    const Panel* keys;
    const Panel* scores;  // dO Zᵀ and -dV Zᵀ below the diagonal, with the norm of each row's reader.
    const float* weights;
  };

  /// For each block and each of the thread's channels. Either all of the warp's blocks are mild, or none is.
  struct Frames {
    bool is_mild;
    float read[kPanelBlocks + 1][2];  // The last is the chunk's end.

    STRETTO_DEVICE float write(int block, int half) const {
      return block < 0 ? 0.0F : select(is_mild, read[block][half], read[block + 1][half]);
    }
  };

  /// The warp's channels of all tokens, in their blocks' frames.
  struct DecayedRows {
    Block queries[kPanelBlocks];
    Block reading_keys[kPanelBlocks];
    Block written_keys[kPanelBlocks];  // These have the weights too.
  };

  static STRETTO_DEVICE void wait_for_both_groups() { named_barrier_sync(1, 2 * kWarpGroupThreads); }

  STRETTO_DEVICE int channel_of(int half) const { return panel_ * kPanelSize + row_of(half); }

  /// Calls `visit(index, address, exists)` for each of the thread's elements in one block of an fp32 tensor.
  template <class Visit>
  STRETTO_DEVICE void for_each_token(const abi::View& view, int block, Visit visit) const {
    const int channel = channel_of(0);
    float* first = static_cast<float*>(view.data) +
                   view.offset(chunk_.span.batch, chunk_.first + column_of(4 * block), head_, channel);
    const auto tokens_of = [&](int half) {
      return channel + 8 * half < params_.problem.key_size ? chunk_.tokens() - column_of(4 * block) : 0;
    };
#pragma unroll
    for (int token = 0; token < kBlock; token += 8, first += 8 * view.head_stride) {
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

  /// Replaces each element by the sum of those before it in its row. That sum goes on from `carried`.
  template <int kColumns>
  static STRETTO_DEVICE void sum_earlier(Accumulator<kColumns>& matrix, float (&carried)[2]) {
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
      return below_diagonal(times(grad_scores_[pair], factors[pair % 2]), pair);
    }).store(scores + panel_);
  }

  /// Turns the log decays into G.
  STRETTO_DEVICE void sum_exponents(const Panel* raw_decays) {
    Operand<> raw;
    if constexpr (kDecays == Decays::Given) {
      wait_for_copies();
    } else {
      raw = Operand<>::load_transposed(raw_decays);
    }
    const int tokens = chunk_.tokens() - column_of(0);
    is_clamped_ = 0;
    Accumulator<> steps;
    steps.assign([&](int pair) {
      const auto gated = [&](float x, int step) {
        return select(pair / 2 * 8 + step < tokens, gates_[pair % 2].log_decay(x), 0.0F);
      };
      const float2 own = kDecays == Decays::Given ? exponents_at(pair)
                                                  : float2{gated(raw[pair].x, 0), gated(raw[pair].y, 1)};
      is_clamped_ |= (own.x < kMinLogDecay ? 1U : 0U) << 2 * pair | (own.y < kMinLogDecay ? 2U : 0U)
                                                                        << 2 * pair;
      return float2{exponent_of(own.x), exponent_of(own.y)};
    });
    // Tokens past the end must add nothing to a gate's sums.
    if (kDecays != Decays::Given && chunk_.tokens() < kChunkTokens) {
#pragma unroll 1
      for (int i = 0; i < 2 * Accumulator<>::kPairs; ++i)
        is_clamped_ |= (i / 4 * 8 + i % 2 < tokens ? 0U : 1U) << i;
    }
    cute::warpgroup_fence_operand(is_clamped_);
    Accumulator<> before = steps;
    float carried[2] = {};
    sum_earlier(before, carried);
#pragma unroll
    for (int pair = 0; pair < Accumulator<>::kPairs; ++pair)
      exponents_at(pair) = plus(before[pair], steps[pair]);
  }

  STRETTO_DEVICE Frames find_frames() const {
    float bounds[kPanelBlocks + 1][2] = {};
    bool is_mild = true;
#pragma unroll
    for (int i = 0; i < 2 * kPanelBlocks; ++i) {
      bounds[i / 2 + 1][i % 2] = exponents_at(i / 2 * 4 + 2 + i % 2, 3).y;
      is_mild &= is_mild_decay(bounds[i / 2 + 1][i % 2] - bounds[i / 2][i % 2]);
    }
    Frames frames;
    frames.is_mild = __all_sync(kAllLanes, is_mild);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      frames.read[kPanelBlocks][half] = bounds[kPanelBlocks][half];
#pragma unroll
      for (int block = kPanelBlocks - 1; block >= 0; --block) {
        const float start = bounds[block][half];
        frames.read[block][half] = rintf(frames.is_mild ? (start + bounds[block + 1][half]) / 2 : start);
      }
    }
    return frames;
  }
  STRETTO_DEVICE float2 read_decays(const Frames& frames, int pair) const {
    const float frame = frames.read[pair / 4][pair % 2];
    return power_of_two(minus(exponents_at(pair), {frame, frame}));
  }
  STRETTO_DEVICE float2 write_decays(const Frames& frames, int pair) const {
    const float frame = frames.write(pair / 4, pair % 2);
    return power_of_two(minus({frame, frame}, exponents_at(pair)));
  }

  /// It also gives the paths that start at S their norms, and sums them.
  STRETTO_DEVICE DecayedRows decay_rows(const Inputs& inputs, const Frames& frames, const Gates& gates) {
    DecayedRows rows;
    float from_state[2] = {};
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      const Block q = Block::load_transposed(inputs.queries, block);
      const Block k = Block::load_transposed(inputs.keys, block);
      BlockSum decays;
      decays.assign([&](int i) { return read_decays(frames, 4 * block + i); });
      rows.queries[block] = Block::of([&](int i) { return times(q[i], decays[i]); });
      rows.reading_keys[block] = Block::of([&](int i) { return times(k[i], decays[i]); });
      rows.written_keys[block] = Block::of([&](int i) {
        return times(times(k[i], write_decays(frames, 4 * block + i)),
                     at_columns(inputs.weights, 4 * block + i));
      });
      const auto from_start = [&](const Block& decayed, int i) {
        const float decay = power_of_two(frames.read[block][i % 2]);
        return unpack<kBFloat16>(times_in_bfloat16(decayed.at[i], pack<kBFloat16>(decay, decay)));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int pair = 4 * block + i;
        of_query_.set(
            pair, times(of_query_[pair], times(at_columns(gates.query_norm, pair), params_.problem.scale)));
        of_reading_.set(pair, times(times(of_reading_[pair], -1), at_columns(gates.key_norm, pair)));
        add_dot(from_state[i % 2], from_start(rows.queries[block], i), of_query_[pair]);
        add_dot(from_state[i % 2], from_start(rows.reading_keys[block], i), of_reading_[pair]);
      }
      rows.queries[block].fence();
      rows.reading_keys[block].fence();
      rows.written_keys[block].fence();
      __syncwarp();  // Otherwise the compiler loads all at once.
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      crossing_[half] =
          sum_over_row(from_state[half]) + past_chunk_[half] * exp2f(frames.read[kPanelBlocks][half]);
      cute::warpgroup_fence_operand(crossing_[half]);
    }
    return rows;
  }

  /// Moves a block's sums to a frame that lies `step(half)` further.
  template <class Step>
  static STRETTO_DEVICE void move(float2 (&sums)[4], Step step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = times(sums[i], power_of_two(step(i % 2)));
  }

  /// All paths but those within a block that is not mild. A block's sums begin in the frame of S or of S',
  /// and come closer to its own with each block that they take in.
  STRETTO_DEVICE void add_paths(const Inputs& inputs, const Frames& frames, const DecayedRows& rows,
                                int block) {
    float2 of_query[4];
    float2 of_reading[4];
    float2 of_writing[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      of_query[i] = of_query_[4 * block + i];
      of_reading[i] = of_reading_[4 * block + i];
      of_writing[i] = of_writing_[4 * block + i];
    }
    // Unless it is mild, the block leaves itself out. It then takes zeros from above the diagonal.
    const auto takes = [&](int other) { return other != block || frames.is_mild; };
#pragma unroll
    for (int other = 0; other <= block; ++other) {
      const auto step = [&](int half) {
        return takes(other) ? frames.write(other, half) - frames.write(other - 1, half) : 0;
      };
      const auto scores = [&](int side) {
        return Block::load(inputs.scores + side, takes(other) ? block : 0, takes(other) ? other : 1);
      };
      move(of_query, step);
      move(of_reading, step);
      add_block_product(of_query, rows.written_keys[other], scores(0));
      add_block_product(of_reading, rows.written_keys[other], scores(1));
    }
#pragma unroll
    for (int other = kPanelBlocks - 1; other >= block; --other) {
      const auto scores = [&](int side) {
        return Block::load_transposed(inputs.scores + side, takes(other) ? other : 0,
                                      takes(other) ? block : 1);
      };
      move(of_writing, [&](int half) {
        return takes(other) ? frames.read[other + 1][half] - frames.read[other][half] : 0;
      });
      add_block_product(of_writing, rows.queries[other], scores(0));
      add_block_product(of_writing, rows.reading_keys[other], scores(1));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = 4 * block + i;
      leaving_.set(i, minus(minus(times(rows.written_keys[block][i], of_writing[i]),
                                  times(rows.queries[block][i], of_query[i])),
                            times(rows.reading_keys[block][i], of_reading[i])));
      const float2 decays = read_decays(frames, pair);
      of_query_.set(pair, times(of_query[i], decays));
      of_reading_.set(pair, times(of_reading[i], decays));
      of_writing_.set(pair, times(of_writing[i], write_decays(frames, pair)));
    }
    fence_sums();
  }

  /// Chooses by whether each token of a pair lies in the earlier or the later one of two spans of `size`.
  static STRETTO_DEVICE float2 by_span(int size, int pair, float2 earlier, float2 later) {
    return {select((column_of(pair) & size) != 0, later.x, earlier.x),
            select(((column_of(pair) + 1) & size) != 0, later.y, earlier.y)};
  }

  /// The decays between a pair's tokens and the last token of the earlier span.
  STRETTO_DEVICE float2 split_decays(int size, int block, int pair) const {
    const int token = (column_of(pair) & -2 * size) + size - 1;
    const float split = (&exponents_at(4 * block + token / 8 * 2 + pair % 2, token / 2 % 4).x)[token % 2];
    const float2 distance = minus(exponents_at(4 * block + pair), {split, split});
    return power_of_two(by_span(size, pair, times(distance, -1), distance));
  }

  /// Of a block on the diagonal that has zeros on one side, it keeps the entries between two spans.
  static STRETTO_DEVICE Block between_spans(int size, Block block) {
    const auto keeps = [&](int column) {
      const int bits = Fragment::lane_row() ^ column;
      return bits >= size && bits < 2 * size;
    };
    const unsigned near = (keeps(Fragment::lane_column()) ? 0xffffU : 0) |
                          (keeps(Fragment::lane_column() + 1) ? 0xffff0000U : 0);
    const unsigned far = size == 8 ? ~0U : 0;
    return {{block.at[0] & near, block.at[1] & far, block.at[2] & far, block.at[3] & near}};
  }

  /// The paths between spans of `size` tokens in one block.
  STRETTO_DEVICE void add_spans(const Inputs& inputs, int block, int size) {
    const Block q = Block::load_transposed(inputs.queries, block);
    const Block k = Block::load_transposed(inputs.keys, block);
    BlockSum decays;
    decays.assign([&](int i) { return split_decays(size, block, i); });
    const Block queries = Block::of([&](int i) { return times(q[i], decays[i]); });
    // In an earlier span, these have the weights too.
    const Block keys = Block::of([&](int i) {
      return times(times(k[i], decays[i]),
                   by_span(size, i, at_columns(inputs.weights, 4 * block + i), {1, 1}));
    });
    const auto scores = [&](int side) {
      return between_spans(size, Block::load(inputs.scores + side, block, block));
    };
    const auto transposed = [&](int side) {
      return between_spans(size, Block::load_transposed(inputs.scores + side, block, block));
    };
    // Each of these is zero in the spans that it does not belong to.
    float2 of_query[4] = {};
    float2 of_reading[4] = {};
    float2 of_writing[4] = {};
    add_block_product(of_query, keys, scores(0));
    add_block_product(of_reading, keys, scores(1));
    add_block_product(of_writing, queries, transposed(0));
    add_block_product(of_writing, keys, transposed(1));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pair = 4 * block + i;
      of_query_.set(pair, plus(of_query_[pair], times(of_query[i], decays[i])));
      of_reading_.set(pair, plus(of_reading_[pair], times(of_reading[i], decays[i])));
      of_writing_.set(pair, plus(of_writing_[pair], times(of_writing[i], decays[i])));
      leaving_.set(i, minus(plus(leaving_[i], times(keys[i], minus(of_writing[i], of_reading[i]))),
                            times(queries[i], of_query[i])));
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

  STRETTO_DEVICE void store_decay_gradients(Panel* raw_decays, int block, float2 (&gate_sums)[2]) {
    sum_earlier(leaving_, crossing_);
    const auto gradient = [&](int i) {
      return select((is_clamped_ >> (8 * block + i) & 1) != 0, 0.0F, leaving_.at[i]);
    };
    if constexpr (kDecays == Decays::Given) {
      const abi::View& view = params_.gradients.log_decay;
      for_each_token(view, block, [&](int i, float* address, bool exists) {
        store_if(exists && view.data != nullptr, address, gradient(i));
      });
    } else {
      const Block raw = Block::load_transposed(raw_decays, block);
      Block::of([&](int pair) {
        const float2 first = times(gates_[pair % 2].slopes(raw[pair].x), gradient(2 * pair));
        const float2 second = times(gates_[pair % 2].slopes(raw[pair].y), gradient(2 * pair + 1));
        gate_sums[pair % 2] = plus(plus(gate_sums[pair % 2], first), second);
        return float2{first.x, second.x};
      }).store_transposed(raw_decays, block);
    }
  }

  STRETTO_DEVICE void store_gate_sums(const float2 (&sums)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool stores = is_first_in_row() && channel_of(half) < params_.problem.key_size;
      const abi::Index offset = record_ * params_.problem.key_size + channel_of(half);
      store_if(stores, params_.bias_sums + offset, sum_over_row(sums[half].x));
      store_if(stores, params_.rate_sums + offset, sum_over_row(sums[half].y));
    }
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
  abi::Index record_;
  int panel_;

  ChannelGate<kDecays> gates_[2];
  ChannelExponents& exponents_;
  unsigned is_clamped_;  // A bit for each of those.
  // These three treat the norms as constants, and the last lacks the weights.
  Accumulator<> of_query_;
  Accumulator<> of_reading_;
  Accumulator<> of_writing_;
  Accumulator<> overlap_;      // S dS'ᵀ
  Accumulator<> grad_scores_;  // The first group has dO Zᵀ, and the second dV Zᵀ.
  BlockSum leaving_;           // For one block, the paths that start at a token, less those that end there.
  float past_chunk_[2];
  float crossing_[2];  // All paths that lead into the current block or past it.
};

}  // namespace stretto::device::recurrent
