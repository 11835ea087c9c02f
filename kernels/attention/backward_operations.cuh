// The operations of a consumer group in attention's backward pass, with no order of their own.
//
// Scores are computed transposed, with keys as rows. So P and dS feed dV += Pᵀ dO and dK += dSᵀ Q from
// registers. dS also goes through shared memory, since a piece of dQ = dS K needs all keys of the block.
//
// loops.hpp says what each operation reads and writes. It must change with them.
#pragma once

#include "kernels/attention/backward_loader.cuh"
#include "kernels/attention/backward_score_mod.cuh"
#include "kernels/attention/loops.hpp"

namespace stretto::device::attention {

template <class P>
class BackwardOperations {
 public:
  /// Whether P is rounded before dS is computed, which takes more registers. Otherwise the weights are P
  /// itself, but for dropout's sign.
  static constexpr bool kRoundsEarly = P::kConfig.variant.has_softcap || P::kConfig.is_wide();

 protected:
  using Storage = BackwardStorage<P>;
  static constexpr BackwardConfig kConfig = P::kConfig;
  static constexpr Variant kVariant = kConfig.variant;
  static constexpr DType kDType = kVariant.dtype;
  static constexpr int kQueries = kConfig.block_queries;
  using Scores = Accumulator<kQueries>;
  using Rounded = Operand<kQueries>;
  using Piece = Accumulator<kPanelColumns>;

  /// The group's 64 keys begin at `first_key` of the block.
  STRETTO_DEVICE BackwardOperations(const BackwardParams& params, int warp, int first_key)
      : params_(params), group_(warp / kGroupWarps), first_key_(first_key) {}

  static STRETTO_DEVICE Storage& shared() { return shared_storage<Storage>(); }
  STRETTO_DEVICE const BackwardItem& item() const { return shared().items[entry_.stage]; }

  // ---- Work items.

  /// Returns the item's steps.
  STRETTO_DEVICE int begin_item() {
    shared().queue.wait(entry_);
    return uniform(item().steps);
  }
  STRETTO_DEVICE void end_item() {
    shared().queue.release_as_warp(entry_.stage);
    entry_.step();
  }
  /// This barrier has passed, but the assembler moves no wait across its branch.
  STRETTO_DEVICE void branch_on_passed_barrier() { shared().queue.wait(entry_); }
  STRETTO_DEVICE void wait_for_keys_and_values() {
    shared().value_ring.wait(key_position_);
    shared().key_ring.wait(key_position_);
    key_position_.step();
    if constexpr (kConfig.held_columns > 0) {
      load_operand(value_, shared().value, first_key_);
      value_.fence();
    }
  }
  static STRETTO_DEVICE void release_keys() { shared().key_ring.release_as_warp(0); }
  static STRETTO_DEVICE void release_values() { shared().value_ring.release_as_warp(0); }

  /// Stores the group's rows of dK or dV. No product may be left that reads dS.
  template <int kColumns>
  STRETTO_DEVICE void store_gradient(Accumulator<kColumns>& sum, Destination to, const View& view,
                                     float factor) {
    // The next step's dS will have this buffer, and this warp's rows of it are nobody else's.
    shared().grad_scores_ring.acquire(read_);
    auto& tile = shared().grad_scores[read_.stage];
    char* staging = tile.bytes + tile.offset(first_key_ + thread_in_group() / abi::kWarpLanes * 16, 0) +
                    group_ * kStagingBytes;
    to.data += 2 * first_key_ * view.row_stride;
    to.rows -= first_key_;
    store_rows<kDType, kColumns>(to, view.row_stride, staging,
                                 [&](int row, int column) { return sum(row, column) * factor; });
  }
  template <int kColumns>
  STRETTO_DEVICE void store_grad_key(Accumulator<kColumns>& sum) {
    store_gradient(sum, item().grad_key, params_.grad_key, params_.problem.scale);
  }
  template <int kColumns>
  STRETTO_DEVICE void store_grad_value(Accumulator<kColumns>& sum) {
    store_gradient(sum, item().grad_value, params_.grad_value,
                   kVariant.has_dropout ? params_.problem.dropout.rescale : 1.0F);
  }

  // ---- Products. `kAge` is 0 for the stage of Q or of dO that was opened last, and 1 for the one before.

  STRETTO_DEVICE void open_query() {
    shared().query_ring.wait(query_position_);
    earlier_query_stage_ = query_stage_;
    query_stage_ = query_position_.stage;
    query_position_.step();
    // Shared memory answers slowly beside the products, so these are read long before their use.
    flags_ = shared().steps[query_stage_].flags;
    has_offsets_ = shared().statistics[query_stage_][2 * kQueries];
  }
  STRETTO_DEVICE void open_grad_out() {
    shared().grad_out_ring.wait(grad_out_position_);
    earlier_grad_out_stage_ = grad_out_stage_;
    grad_out_stage_ = grad_out_position_.stage;
    grad_out_position_.step();
  }
  template <int kAge>
  STRETTO_DEVICE void release_query() {
    shared().query_ring.release_as_warp(query_stage<kAge>());
  }
  template <int kAge>
  STRETTO_DEVICE void release_grad_out() {
    shared().grad_out_ring.release_as_warp(grad_out_stage<kAge>());
  }

  STRETTO_DEVICE void start_scores(Scores& scores) {
    start_product<kDType, kVariant.head_size>(scores, along_rows(shared().key, first_key_),
                                              along_rows(shared().query[query_stage_]), false);
  }
  STRETTO_DEVICE void start_grad_probabilities(Scores& gradients) {
    const auto values = along_rows(shared().value, first_key_);
    const auto grad_out = along_rows(shared().grad_out[grad_out_stage_]);
    if constexpr (kConfig.held_columns > 0) {
      start_product<kDType, kVariant.value_size>(
          gradients, PartlyHeld<kConfig.held_columns, decltype(values)>{value_, values}, grad_out, false);
    } else {
      start_product<kDType, kVariant.value_size>(gradients, values, grad_out, false);
    }
  }
  template <int kAge>
  STRETTO_DEVICE void start_grad_value(Accumulator<kVariant.value_size>& sum, const Rounded& probabilities,
                                       bool adds) {
    start_product<kDType, kQueries>(sum, probabilities,
                                    down_columns(shared().grad_out[grad_out_stage<kAge>()]), adds);
  }
  template <int kAge>
  STRETTO_DEVICE void start_grad_key(Accumulator<kVariant.head_size>& sum, const Rounded& grad_scores,
                                     bool adds) {
    start_product<kDType, kQueries>(sum, grad_scores, down_columns(shared().query[query_stage<kAge>()]),
                                    adds);
  }

  /// Waits for the oldest dS that has not been released, from which `start_piece` starts a piece of dQ.
  STRETTO_DEVICE void open_grad_scores() { shared().grad_scores_ring.wait(read_); }
  STRETTO_DEVICE void start_piece(Piece& piece, int index) {
    constexpr int kRowPieces = kQueries / kGroupRows;
    start_product<kDType, kConfig.block_keys>(
        piece, down_columns(shared().grad_scores[read_.stage], kRowPieces > 1 ? index * kGroupRows : 0),
        down_columns(shared().key, kRowPieces > 1 ? 0 : index * kPanelColumns), false);
  }
  STRETTO_DEVICE void release_grad_scores() {
    shared().grad_scores_ring.release_as_warp(read_.stage);
    read_.step();
  }

  // ---- Arithmetic.

  /// The first values that `compute_probabilities` needs. A load takes long while a product reads shared
  /// memory.
  STRETTO_DEVICE float4 load_first_statistics() const { return own_statistics(0)[0]; }

  /// Turns scores into the probabilities that dV needs, and leaves in `scores` the weights that dS needs: the
  /// probabilities times the soft cap's slope, and negative where dropout removed them. With a `score_mod`
  /// the scores stay as they are. See backward_score_mod.cuh.
  STRETTO_DEVICE void compute_probabilities(Scores& scores, Rounded& probabilities,
                                            float4 first_statistics) const {
    if constexpr (!kVariant.has_score_mod) {
      compute_weights(scores, probabilities, first_statistics);
    } else if constexpr (kConfig.is_wide()) {
      score_mod_step().compute_probabilities(scores, probabilities);
    }
  }

  STRETTO_DEVICE void compute_weights(Scores& scores, Rounded& probabilities, float4 first_statistics) const {
    const BackwardStep& step = shared().steps[query_stage_];
    if constexpr (kVariant.has_softcap) cap_scores(scores, params_.problem.scale / params_.problem.softcap);
    if (__builtin_expect(
            __any_sync(kAllLanes, (flags_ & BackwardStep::kIsMasked) != 0 || has_offsets_ != 0.0F), 0)) {
      if (!kVariant.has_softcap && __any_sync(kAllLanes, has_offsets_ != 0.0F))
        subtract_offsets(scores, step);
      mask(scores, step);
    }
    const float scale = exponent_scale<kVariant.has_softcap>(params_.problem);
    const uint2 kept = kept_columns(step);
    for_each_pair(0, first_statistics, probabilities, [&](int row, int column, float log_sum) {
      float& score = scores(row, column);
      const float probability = fast_exp2(fmaf(score, scale, -log_sum));
      // Saturation gives a masked score a slope of zero.
      score = kVariant.has_softcap ? probability * __saturatef(fmaf(-score, score, 1.0F)) : probability;
      if (((row == 0 ? kept.x : kept.y) >> column & 1) == 0) {
        score = -score;
        return 0.0F;
      }
      return probability;
    });
    if constexpr (kRoundsEarly) probabilities.fence();
    scores.fence();
    // This barrier has passed. Its branch keeps the assembler from waiting for dP before the exponentials.
    if constexpr (!kConfig.is_wide()) shared().key_ring.wait({0, key_position_.parity ^ 1});
  }

  /// dS = P ⊙ (dP - delta), without the scale, which dQ and dK get at their ends.
  STRETTO_DEVICE void compute_grad_scores(Scores& weights, Scores& gradients, Rounded& probabilities,
                                          Rounded& grad_scores) {
    if constexpr (kVariant.has_score_mod) {
      score_mod_step().compute_grad_scores(weights, gradients, probabilities, grad_scores);
    } else {
      multiply_weights(weights, gradients, probabilities, grad_scores);
    }
  }

  STRETTO_DEVICE void multiply_weights(Scores& weights, Scores& gradients, Rounded& probabilities,
                                       Rounded& grad_scores) {
    for_each_pair(kQueries, own_statistics(kQueries)[0], grad_scores, [&](int row, int column, float delta) {
      const float weight = weights(row, column);
      if constexpr (kVariant.has_dropout) {
        const float rescale = weight > 0.0F ? params_.problem.dropout.rescale : 0.0F;
        return fabsf(weight) * fmaf(gradients(row, column), rescale, -delta);
      } else {
        return weight * (gradients(row, column) - delta);
      }
    });
    grad_scores.fence();
    if constexpr (!kRoundsEarly) {
#pragma unroll
      for (float& weight : weights.at) weight = kVariant.has_dropout && weight < 0.0F ? 0.0F : weight;
      round_to_operand<kDType>(weights, probabilities);
    }
  }

  /// Records whether the latest step finishes its dQ.
  STRETTO_DEVICE void note_step() { finishing_ = finishing_ << 1 | (flags_ & BackwardStep::kFinishes); }

  STRETTO_DEVICE void publish_grad_scores(const Rounded& grad_scores) {
    note_step();
    shared().grad_scores_ring.acquire(written_);
    store_operand(grad_scores, shared().grad_scores[written_.stage], first_key_);
    fence_shared_memory();
    shared().grad_scores_ring.publish_as_warp(written_.stage);
    written_.step();
  }

  STRETTO_DEVICE void publish_weights(const Scores& weights) {
    shared().weights_ring.acquire(weights_position_);
    store_registers(weights, shared().weights);
    shared().weights_ring.publish_as_warp(0);
    weights_position_.step();
  }
  STRETTO_DEVICE void take_weights(Scores& weights) {
    shared().weights_ring.wait(weights_position_);
    weights = load_registers<kQueries>(shared().weights);
    shared().weights_ring.release_as_warp(0);
    weights_position_.step();
  }

  /// Waits until the group's buffer for a piece of dQ is free, or holds the sum of the earlier key blocks.
  STRETTO_DEVICE void open_sum() {
    shared().piece_ordered[group_].wait(piece_parity_);
    piece_parity_ ^= 1;
  }
  /// Hands a piece of dQ to the group's PieceWriter, or finishes it. `age` counts the steps that have been
  /// recorded since the piece's own.
  STRETTO_DEVICE void write_piece(Piece& piece, int age) {
    const PieceOrder& order = shared().orders[group_];
    float4* buffer = shared().pieces[group_];
    if (__any_sync(kAllLanes, (finishing_ >> age & 1) == 0)) {
      store_registers(piece, buffer);
    } else {
      Piece total = piece;
      if (__any_sync(kAllLanes, order.adds != 0)) {
        const Piece earlier = load_registers<kPanelColumns>(buffer);
#pragma unroll
        for (int i = 0; i < Piece::kRegisters; ++i) total.at[i] += earlier.at[i];
        __syncwarp();
      }
      store_rows<kDType, kPanelColumns>(
          order.grad_query, params_.grad_query.row_stride,
          reinterpret_cast<char*>(part_of_warp<kPanelColumns>(buffer)),
          [&](int row, int column) { return total(row, column) * params_.problem.scale; });
    }
    arrive_as_warp(shared().piece_done[group_]);
  }

  const BackwardParams& params_;
  const int group_;

 private:
  template <int kAge>
  STRETTO_DEVICE int query_stage() const {
    static_assert(kAge == 0 || kAge == 1);
    return kAge == 0 ? query_stage_ : earlier_query_stage_;
  }
  template <int kAge>
  STRETTO_DEVICE int grad_out_stage() const {
    static_assert(kAge == 0 || kAge == 1);
    return kAge == 0 ? grad_out_stage_ : earlier_grad_out_stage_;
  }

  /// This thread's entries in the vector at `offset` of the step's statistics. They lie four vectors apart.
  STRETTO_DEVICE const float4* own_statistics(int offset) const {
    return reinterpret_cast<const float4*>(shared().statistics[query_stage_] + offset +
                                           ColumnVectorLayout<kQueries>{}(Scores::column_of(0)));
  }

  /// Rounds `value(row, column, the column's entry)` for each of the thread's elements, with the entries of
  /// `own_statistics(offset)`, which begin with `first`.
  template <class Value>
  STRETTO_DEVICE void for_each_pair(int offset, float4 first, Rounded& rounded, Value value) const {
#pragma unroll
    for (int column = 0; column < Scores::kOwnColumns; column += 4) {
      float4 loaded = first;
      if (column > 0) loaded = own_statistics(offset)[column];
      const float entries[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const float left = value(row, column + i, entries[i]);
          rounded.at[column + i + row] = pack<kDType>(left, value(row, column + i + 1, entries[i + 1]));
        }
      }
    }
  }

  STRETTO_DEVICE void mask(Scores& scores, const BackwardStep& step) const {
    if constexpr (kVariant.has_mask_mod) {
      const uint2 visible = visible_columns();
      mask_row(scores, 0, visible.x);
      mask_row(scores, 1, visible.y);
    } else {
#pragma unroll
      for (int row = 0; row < 2; ++row) mask_row(scores, row, own_columns_in<kQueries>(band_of(row, step)));
    }
  }

  /// The queries that see the key in one of the thread's rows, and perhaps some past the end.
  STRETTO_DEVICE Interval band_of(int row, const BackwardStep& step) const {
    const int key = first_key_ + Scores::row_of(row);
    return {key - step.highest, key < step.keys ? key - step.lowest : -1};
  }

  /// The bits of the scores that exist and are visible, in each of the thread's rows.
  STRETTO_DEVICE uint2 visible_columns() const {
    if constexpr (kVariant.has_mask_mod) {
      return own_columns_in(mods_of(params_).mask,
                            shared().modded_steps[query_stage_].slots[first_key_ / kCellRows]);
    } else {
      const BackwardStep& step = shared().steps[query_stage_];
      const unsigned existing = own_columns_in<kQueries>({0, step.queries - 1});
      return {own_columns_in<kQueries>(band_of(0, step)) & existing,
              own_columns_in<kQueries>(band_of(1, step)) & existing};
    }
  }

  /// The bits of the scores that dropout keeps, in each of the thread's rows. Unrolled, this would spill.
  STRETTO_DEVICE uint2 kept_columns(const BackwardStep& step) const {
    if constexpr (!kVariant.has_dropout) return {~0U, ~0U};
    constexpr int kAtOnce = abi::kWarpLanes / 4;
    const int first_key = item().key_block * kConfig.block_keys + first_key_;
    unsigned kept[2] = {};
#pragma unroll 1
    for (int first = kQueries - abi::kWarpLanes; first >= 0; first -= abi::kWarpLanes) {
      const unsigned own_hash = Dropout::row_hash(step.head_hash, step.query_row + first + lane_index());
      kept[0] <<= kAtOnce;
      kept[1] <<= kAtOnce;
#pragma unroll 4
      for (int column = 0; column < kAtOnce; ++column) {
        const unsigned hash = __shfl_sync(kAllLanes, own_hash, Scores::column_of(column));
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          if (params_.problem.dropout.keeps(hash, first_key + Scores::row_of(row))) kept[row] |= 1U << column;
        }
      }
    }
    return {kept[0], kept[1]};
  }

  STRETTO_DEVICE ScoreModStep<P> score_mod_step() const {
    const bool is_masked = __any_sync(kAllLanes, (flags_ & BackwardStep::kIsMasked) != 0);
    return {params_,
            shared().steps[query_stage_],
            shared().modded_steps[query_stage_].origin,
            own_statistics(0),
            own_statistics(kQueries),
            item().key_block * kConfig.block_keys + first_key_,
            has_offsets_ != 0.0F,
            is_masked,
            is_masked ? visible_columns() : uint2{~0U, ~0U},
            kept_columns(shared().steps[query_stage_])};
  }

  static STRETTO_DEVICE void subtract_offsets(Scores& scores, const BackwardStep& step) {
#pragma unroll
    for (int column = 0; column < Scores::kOwnColumns; ++column) {
      const float offset = step.statistics[min(Scores::column_of(column), step.queries - 1)].offset;
      scores(0, column) -= offset;
      scores(1, column) -= offset;
      // One load at a time, as this rare path must not cost registers.
      __syncwarp();
    }
  }

  const int first_key_;
  Operand<max(kConfig.held_columns, kWgmmaK)> value_;  // An array cannot be empty.
  int query_stage_ = 0;
  int flags_;
  float has_offsets_;
  unsigned finishing_ = 0;  // Bit n tells whether the step n before the latest finishes its dQ.
  int grad_out_stage_ = 0;
  int piece_parity_ = 0;
  int earlier_query_stage_ = 0;
  int earlier_grad_out_stage_ = 0;
  RingPosition<Storage::kQueueStages> entry_;
  RingPosition<1> key_position_;
  RingPosition<kConfig.query_stages> query_position_;
  RingPosition<kConfig.gradient_stages> grad_out_position_;
  RingPosition<Storage::kScoreStages> written_;
  RingPosition<Storage::kScoreStages> read_;
  RingPosition<1> weights_position_;
};

}  // namespace stretto::device::attention
