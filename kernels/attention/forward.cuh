// Attention's forward pass: persistent and warp-specialised.
//
// Each consumer group owns 64 queries. In a step it starts S = Q Kᵀ for one block of keys and O += P V for
// the block before, and runs the softmax under those products and under the other groups'. The groups take
// turns at starting them. The first S of a tile starts with the last P V of the tile before, so the pipeline
// never drains. The blocks of a cluster take different queries of one tile, and share the loads of K and V.
#pragma once

#include "kernels/attention/forward_loader.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

template <class P>
class ForwardConsumer {
 public:
  STRETTO_DEVICE ForwardConsumer(const ForwardParams& params, int warp)
      : params_(params), warp_(warp), group_(warp / kGroupWarps), turns_(group_) {}

  STRETTO_DEVICE void run() {
    if (!begin_tile()) return;
    turns_.begin();
    out_.clear();
    first_step();
    while (true) {
#pragma unroll 1
      for (int block = 1; block < blocks_; ++block) inner_step(block);
      const int finished = entry_.stage;
      entry_.step();
      const bool adds = blocks_ > 1;
      if (!begin_tile()) return last_step(finished, adds);
      step_between_tiles(finished, adds);
    }
  }

 private:
  using Storage = ForwardStorage<P>;
  static constexpr ForwardConfig kConfig = P::kConfig;
  static constexpr Variant kVariant = kConfig.variant;
  using Scores = Accumulator<kConfig.block_keys>;
  using Softmax = OnlineSoftmax<!kVariant.has_softcap>;

  // ---- The order of the operations.

  STRETTO_DEVICE void first_step() {
    Scores scores = fresh_accumulator<kConfig.block_keys>();
    wait_for_keys();
    start_scores(scores);
    wait_for_products<0>(scores);
    release_keys(0);
    find_maxima<true>(scores, 0);
    softmax_.template exponentiate<true>(scores, scale());
    round_probabilities(scores, 0);
  }

  STRETTO_DEVICE void inner_step(int block) {
    Scores scores = fresh_accumulator<kConfig.block_keys>();
    wait_for_keys();
    turns_.wait();
    start_scores(scores);
    start_output(block > 1);
    turns_.pass();
    wait_for_products<1>(scores);
    release_keys(block);
    find_maxima<false>(scores, block);
    finish_output();
    softmax_.template exponentiate<false>(scores, scale());
    round_probabilities(scores, block);
    softmax_.rescale(out_);
  }

  STRETTO_DEVICE void step_between_tiles(int finished, bool adds) {
    Scores scores = fresh_accumulator<kConfig.block_keys>();
    wait_for_keys();
    turns_.wait();
    start_scores(scores);
    start_output(adds);
    turns_.pass();
    const float2 factors = store_statistics(finished);
    wait_for_products<1>(scores);
    release_keys(0);
    find_maxima<true>(scores, 0);
    finish_output();
    softmax_.template exponentiate<true>(scores, scale());
    round_probabilities(scores, 0);
    store_output(finished, factors);
  }

  STRETTO_DEVICE void last_step(int finished, bool adds) {
    start_output(adds);
    const float2 factors = store_statistics(finished);
    finish_output();
    store_output(finished, factors);
    turns_.end();
  }

  // ---- The operations.

  static STRETTO_DEVICE Storage& shared() { return shared_storage<Storage>(); }
  STRETTO_DEVICE const ForwardUnit& unit(int entry) const { return shared().tiles[entry].units[group_]; }
  STRETTO_DEVICE float scale() const { return exponent_scale<kVariant.has_softcap>(params_.problem); }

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

  STRETTO_DEVICE void wait_for_keys() { shared().key_ring.wait(key_position_); }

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
  STRETTO_DEVICE void finish_output() {
    wait_for_products<0>(out_, probabilities_);
    shared().value_ring.release_as_warp(value_position_.stage);
    value_position_.step();
  }

  template <bool kIsFirst>
  STRETTO_DEVICE void find_maxima(Scores& scores, int block) {
    if constexpr (kVariant.has_softcap) cap_scores(scores, params_.problem.scale / params_.problem.softcap);
    if (__builtin_expect(block < unmasked_.first || block > unmasked_.last, 0)) mask(scores, block);
    softmax_.template update_maxima<kIsFirst>(scores, scale());
  }

  STRETTO_DEVICE void mask(Scores& scores, int block) const {
    const ForwardUnit& own = unit(entry_.stage);
    const int first_key = block * kConfig.block_keys;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int query = Scores::row_of(row);
      mask_row(scores, row,
               {query + own.lowest - first_key, min(query + own.highest, own.last_key) - first_key});
    }
  }

  STRETTO_DEVICE void round_probabilities(Scores& scores, int block) {
    if constexpr (kVariant.has_dropout) {
      const ForwardUnit& own = unit(entry_.stage);
      const int first_key = shared().tiles[entry_.stage].first_key + block * kConfig.block_keys;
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
    const FinishedRow finished = softmax_.finish(row, scale(), own.sink);
    const int query = Scores::row_of(row);
    const abi::Index index = own.first_row + query;
    const bool exists = query < own.out.rows;
    const bool stores_lse = lane_index() % 4 < 2;
    store_if(exists && stores_lse, params_.lse + index, finished.lse);
    store_if(exists && !stores_lse, params_.statistics + index, finished.statistics.offset,
             finished.statistics.log_sum);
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
};

template <class P>
STRETTO_DEVICE void forward(const ForwardParams& params) {
  using Storage = ForwardStorage<P>;
  using Loader = ForwardLoader<P>;
  constexpr ForwardConfig kConfig = P::kConfig;
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());
  constexpr int kProducerRegisters = kConfig.groups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = kConfig.groups == 2 ? 232 : 160;

  Storage& shared = shared_storage<Storage>();
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) shared.init();
  if constexpr (kConfig.cluster > 1) {
    cute::cluster_sync();
  } else {
    __syncthreads();
  }
  wait_for_earlier_kernels();

  if (warp < kGroupWarps) {
    release_registers<kProducerRegisters>();
    if (!cute::elect_one_sync()) return;
    if (warp == 0) Loader::plan_and_load_queries(params);
    if (warp == 1) Loader::stream(params.key, shared.key, shared.key_ring);
    if (warp == 2) Loader::stream(params.value, shared.value, shared.value_ring);
  } else {
    acquire_registers<kConsumerRegisters>();
    ForwardConsumer<P>(params, warp - kGroupWarps).run();
  }
}

}  // namespace stretto::device::attention
