// The operations of a consumer group in attention's forward pass, with no order of their own.
//
// loops.hpp says what each one reads and writes. It must change with them.
#pragma once

#include "kernels/attention/forward_loader.cuh"
#include "kernels/attention/loops.hpp"
#include "kernels/attention/softmax.cuh"
#include "kernels/sm90/scheduled_loop.cuh"

namespace stretto::device::attention {

template <class P>
class ForwardOperations {
  using Storage = ForwardStorage<P>;
  static constexpr ForwardConfig kConfig = P::kConfig;
  static constexpr Variant kVariant = kConfig.variant;
  using Scores = Accumulator<kConfig.block_keys>;
  using Softmax = OnlineSoftmax<!kVariant.has_softcap || kVariant.has_score_mod>;
  using ScoreMod = typename P::ScoreMod;

 public:
  /// What lasts for one pass over the table.
  struct Pass {
    int block;     // Of stage 0.
    bool adds;     // Stage 1 is not at its tile's first block.
    int finished;  // The queue's entry for the tile that stage 1 ends, if it ends one.
    Scores scores = fresh_accumulator<kConfig.block_keys>();
    float2 factors = {};
  };

  STRETTO_DEVICE ForwardOperations(const ForwardParams& params, int warp)
      : params_(params), warp_(warp), group_(warp / kGroupWarps), turns_(group_) {}

  // ---- Tiles.

  /// Returns false if no tile is left.
  STRETTO_DEVICE bool begin_tile() {
    shared().queue.wait(entry_);
    blocks_ = uniform(shared().tiles[entry_.stage].blocks);
    if (blocks_ == 0) return false;
    unmasked_ = {uniform(unit(entry_.stage).unmasked.first), uniform(unit(entry_.stage).unmasked.last)};
    shared().query_ring.wait(query_position_);
    if constexpr (kConfig.holds_query) {
      load_operand(query_, shared().query[query_position_.stage][group_], 0);
      query_.fence();
      release_query();
    }
    return true;
  }

  STRETTO_DEVICE int blocks() const { return blocks_; }
  /// Returns the tile's entry in the queue, which stays valid until its output is stored.
  STRETTO_DEVICE int leave_tile() {
    const int finished = entry_.stage;
    entry_.step();
    return finished;
  }
  STRETTO_DEVICE void clear_output() { out_.clear(); }

  // ---- What ScheduledPass calls.

  template <int kOperation, int kStage, bool kIsFirst, int kAge>
  STRETTO_DEVICE void run(Pass& pass) {
    using Loop = ForwardLoop;
    if constexpr (kOperation == Loop::OpenKeys) open_keys();
    if constexpr (kOperation == Loop::Scores) start_scores(pass.scores);
    if constexpr (kOperation == Loop::Maxima) find_maxima<kIsFirst>(pass.scores, pass.block);
    if constexpr (kOperation == Loop::LowExponentials)
      softmax_.template exponentiate<kIsFirst, 0>(pass.scores, scale());
    if constexpr (kOperation == Loop::HighExponentials)
      softmax_.template exponentiate<kIsFirst, 1>(pass.scores, scale());
    if constexpr (kOperation == Loop::Round) round_probabilities(pass.scores, pass.block);
    if constexpr (kOperation == Loop::Rescale) softmax_.rescale(out_);
    if constexpr (kOperation == Loop::Output) start_output(kStage == 0 ? !kIsFirst : pass.adds);
    if constexpr (kOperation == Loop::ReleaseKeys) release_keys(pass.block);
    if constexpr (kOperation == Loop::ReleaseValues) release_values();
    if constexpr (kOperation == Loop::StoreStatistics) pass.factors = store_statistics(pass.finished);
    if constexpr (kOperation == Loop::StoreOutput) store_output(pass.finished, pass.factors);
  }

  template <abi::schedule::Set kProducts>
  STRETTO_DEVICE void finish(Pass& pass) {
    if constexpr (contains(kProducts, ForwardLoop::Scores)) pass.scores.fence();
    if constexpr (contains(kProducts, ForwardLoop::Output)) fence_registers(out_, probabilities_);
  }

  /// This barrier has passed, but the assembler moves no wait across its branch.
  STRETTO_DEVICE void fence(Pass& /*pass*/) { shared().queue.wait(entry_); }
  STRETTO_DEVICE const Turns<kConfig.groups>& turns() const { return turns_; }

 private:
  static STRETTO_DEVICE Storage& shared() { return shared_storage<Storage>(); }
  STRETTO_DEVICE const ForwardUnit& unit(int entry) const { return shared().tiles[entry].units[group_]; }
  STRETTO_DEVICE float scale() const {
    return kVariant.has_score_mod ? kLog2E : exponent_scale<kVariant.has_softcap>(params_.problem);
  }
  /// Within the sequence.
  STRETTO_DEVICE int first_key_of(int block) const {
    return kVariant.has_mask_mod ? first_key_
                                 : shared().tiles[entry_.stage].first_key + block * kConfig.block_keys;
  }

  STRETTO_DEVICE void open_keys() {
    shared().key_ring.wait(key_position_);
    if constexpr (kVariant.has_mask_mod) {
      const auto& keys = shared().masked_keys[key_position_.stage];
      first_key_ = keys.first;
      slot_ = uniform(keys.slots[group_]);
      visible_ = own_columns_in(mods_of(params_).mask, slot_);
    }
  }

  STRETTO_DEVICE void start_scores(Scores& scores) {
    const auto keys = along_rows<kConfig.cluster>(shared().key[key_position_.stage]);
    if constexpr (kConfig.holds_query) {
      start_product<kVariant.dtype, kVariant.head_size>(scores, query_, keys, false);
    } else {
      start_product<kVariant.dtype, kVariant.head_size>(
          scores, along_rows<kConfig.cluster>(shared().query[query_position_.stage][group_]), keys, false);
    }
  }

  STRETTO_DEVICE void start_output(bool adds) {
    shared().value_ring.wait(value_position_);
    start_product<kVariant.dtype, kConfig.block_keys>(
        out_, probabilities_, down_columns<kConfig.cluster>(shared().value[value_position_.stage]), adds);
  }

  STRETTO_DEVICE void release_query() {
    shared().query_ring.release_as_warp(query_position_.stage);
    query_position_.step();
  }
  STRETTO_DEVICE void release_keys(int block) {
    shared().key_ring.release_as_warp(key_position_.stage);
    key_position_.step();
    if (!kConfig.holds_query && block == blocks_ - 1) release_query();
  }
  STRETTO_DEVICE void release_values() {
    shared().value_ring.release_as_warp(value_position_.stage);
    value_position_.step();
  }

  template <bool kIsFirst>
  STRETTO_DEVICE void find_maxima(Scores& scores, int block) {
    if constexpr (kVariant.has_softcap) cap_scores(scores, params_.problem.scale / params_.problem.softcap);
    if constexpr (kVariant.has_score_mod) modify(scores, first_key_of(block));
    if constexpr (kVariant.has_mask_mod) {
      if (__builtin_expect(slot_ != SequenceCells::kFull, 0)) {
        mask_row(scores, 0, visible_.x);
        mask_row(scores, 1, visible_.y);
      }
    } else if (__builtin_expect(block < unmasked_.first || block > unmasked_.last, 0)) {
      mask(scores, block);
    }
    softmax_.template update_maxima<kIsFirst>(scores, scale());
  }

  STRETTO_DEVICE void modify(Scores& scores, int first_key) const {
    const ModOrigin origin = shared().modded_tiles[entry_.stage].origins[group_];
    const float factor = score_scale<kVariant.has_softcap>(params_.problem);
#pragma unroll
    for (int column = 0; column < Scores::kOwnColumns; ++column) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const ModPoint point =
            origin.at<ScoreMod>(Scores::row_of(row), first_key + Scores::column_of(column));
        scores(row, column) = ScoreMod::evaluate(mods_of(params_).arguments, point,
                                                 __fmul_rn(scores(row, column), factor), 0.0F)
                                  .value;
      }
    }
  }

  STRETTO_DEVICE void mask(Scores& scores, int block) const {
    const ForwardUnit& own = unit(entry_.stage);
    const int first_key = block * kConfig.block_keys;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = Scores::row_of(row);
      mask_row(scores, row,
               own_columns_in<kConfig.block_keys>(
                   {query + own.lowest - first_key, min(query + own.highest, own.last_key) - first_key}));
    }
  }

  STRETTO_DEVICE void round_probabilities(Scores& scores, int block) {
    if constexpr (kVariant.has_dropout) {
      const ForwardUnit& own = unit(entry_.stage);
      const int first_key = first_key_of(block);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const unsigned hash = Dropout::row_hash(own.head_hash, own.query_row + Scores::row_of(row));
#pragma unroll
        for (int column = 0; column < Scores::kOwnColumns; ++column) {
          if (!params_.problem.dropout.keeps(hash, first_key + Scores::column_of(column)))
            scores(row, column) = 0.0F;
        }
      }
    }
    round_to_operand<kVariant.dtype>(scores, probabilities_);
  }

  /// Returns the factors of the thread's two rows of output.
  STRETTO_DEVICE float2 store_statistics(int entry) const {
    const ForwardUnit& own = unit(entry);
    // Of the four lanes that share two rows, the even ones finish the first and the odd ones the second.
    const int row = lane_index() % 2;
    const FinishedRow finished = softmax_.template finish<kVariant.has_score_mod>(row, scale(), own.sink);
    const int query = Scores::row_of(row);
    const abi::Index index = own.first_row + query;
    const bool exists = query < own.out.rows;
    const bool stores_lse = lane_index() % 4 < 2;
    store_if(exists && stores_lse, params_.lse + index, finished.lse);
    store_if(exists && !stores_lse, params_.statistics + index, finished.statistics.offset,
             finished.statistics.log_sum);
    if constexpr (kVariant.stores_maxima) {
      const float to_score =
          kVariant.has_score_mod ? 1.0F : score_scale<kVariant.has_softcap>(params_.problem);
      store_if(exists && stores_lse, mods_of(params_).max_scores + index,
               isnan(finished.lse) ? finished.lse : softmax_.maximum(row) * to_score);
    }
    const float factor =
        kVariant.has_dropout ? finished.factor * params_.problem.dropout.rescale : finished.factor;
    return {__shfl_sync(kAllLanes, factor, 0, 2), __shfl_sync(kAllLanes, factor, 1, 2)};
  }

  STRETTO_DEVICE void store_output(int entry, float2 factors) {
    // A row that sees nothing gives zeros, whatever the masked values held.
    if (__any_sync(kAllLanes, factors.x == 0.0F || factors.y == 0.0F)) {
#pragma unroll
      for (int column = 0; column < kVariant.value_size / 4; ++column) {
        if (factors.x == 0.0F) out_(0, column) = 0.0F;
        if (factors.y == 0.0F) out_(1, column) = 0.0F;
      }
    }
    store_rows<kVariant.dtype, kVariant.value_size>(
        unit(entry).out, params_.out.row_stride, shared().staging[warp_],
        [&](int row, int column) { return out_(row, column) * (row == 0 ? factors.x : factors.y); });
    shared().queue.release_as_warp(entry);
  }

  const ForwardParams& params_;
  const int warp_;
  const int group_;
  const Turns<kConfig.groups> turns_;
  RingPosition<Storage::kQueueStages> entry_;
  RingPosition<kConfig.query_stages> query_position_;
  RingPosition<kConfig.key_stages> key_position_;
  RingPosition<kConfig.value_stages> value_position_;
  int blocks_;
  Interval unmasked_;
  Softmax softmax_;
  Operand<kVariant.head_size> query_;
  Operand<kConfig.block_keys> probabilities_;
  Accumulator<kVariant.value_size> out_;
  // Under a `mask_mod`, these describe the block of keys that was opened last.
  int slot_;
  uint2 visible_;
  int first_key_;
};

}  // namespace stretto::device::attention
