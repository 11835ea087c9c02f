// The operations of a consumer group in paged attention. They are those of ForwardLoop, and they call the
// products and the softmax that forward_operations.cuh calls, so a row gets the bits that training gives it.
// Only the rows' masks and the places of their results differ.
#pragma once

#include "kernels/attention/loops.hpp"
#include "kernels/attention/paged_storage.cuh"
#include "kernels/attention/softmax.cuh"

namespace stretto::device::attention {

/// A lone group waits for no other.
struct NoTurns {
  STRETTO_DEVICE explicit NoTurns(int /*group*/) {}

  STRETTO_DEVICE void begin() const {}
  STRETTO_DEVICE void wait() const {}
  STRETTO_DEVICE void pass() const {}
  STRETTO_DEVICE void end() const {}
};

template <class P>
class PagedOperations {
  using Storage = PagedStorage<P>;
  static constexpr PagedConfig kConfig = P::kConfig;
  static constexpr Variant kVariant = kConfig.variant;
  static constexpr int kColumns = kConfig.own_columns();
  using Scores = Accumulator<kConfig.block_keys>;
  using OwnTurns = cute::conditional_t<kConfig.groups == 1, NoTurns, Turns<kConfig.groups>>;

 public:
  /// See ForwardOperations::Pass.
  struct Pass {
    int block;
    bool adds;
    int finished;
    Scores scores = fresh_accumulator<kConfig.block_keys>();
    float2 factors = {};
  };

  STRETTO_DEVICE PagedOperations(const PagedParams& params, int warp)
      : call_(params.call),
        warp_(warp),
        group_(kConfig.groups == 1 ? 0 : warp / kGroupWarps),
        turns_(group_) {}

  // ---- Items.

  /// Returns false if no item is left.
  STRETTO_DEVICE bool begin_tile() {
    shared().queue.wait(entry_);
    const KeyBlocks& blocks = shared().entries[entry_.stage].blocks;
    blocks_ = uniform(blocks.count);
    if (blocks_ == 0) return false;
    unmasked_ = {uniform(blocks.unmasked.first), uniform(blocks.unmasked.last)};
    shared().query_ring.wait(query_position_);
    if constexpr (kConfig.holds_query) {
      load_operand(query_, query_tile(), 0);
      query_.fence();
      release_query();
    }
    return true;
  }

  STRETTO_DEVICE int blocks() const { return blocks_; }
  /// Returns the item's entry in the queue, which stays valid until its output is stored.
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
    if constexpr (kOperation == Loop::OpenKeys) shared().key_ring.wait(key_position_);
    if constexpr (kOperation == Loop::Scores) start_scores(pass.scores);
    if constexpr (kOperation == Loop::Maxima) find_maxima<kIsFirst>(pass.scores, pass.block);
    if constexpr (kOperation == Loop::LowExponentials)
      softmax_.template exponentiate<kIsFirst, 0>(pass.scores, scale());
    if constexpr (kOperation == Loop::HighExponentials)
      softmax_.template exponentiate<kIsFirst, 1>(pass.scores, scale());
    if constexpr (kOperation == Loop::Round) round_to_operand<kVariant.dtype>(pass.scores, probabilities_);
    if constexpr (kOperation == Loop::Rescale) softmax_.rescale(out_);
    if constexpr (kOperation == Loop::Output) start_output(kStage == 0 ? !kIsFirst : pass.adds);
    if constexpr (kOperation == Loop::ReleaseKeys) release_keys(pass.block);
    if constexpr (kOperation == Loop::ReleaseValues) release_values();
    if constexpr (kOperation == Loop::StoreStatistics) pass.factors = store_lse(pass.finished);
    if constexpr (kOperation == Loop::StoreOutput) store_output(pass.finished, pass.factors);
  }

  template <abi::schedule::Set kProducts>
  STRETTO_DEVICE void finish(Pass& pass) {
    if constexpr (abi::schedule::contains(kProducts, ForwardLoop::Scores)) pass.scores.fence();
    if constexpr (abi::schedule::contains(kProducts, ForwardLoop::Output))
      fence_registers(out_, probabilities_);
  }

  STRETTO_DEVICE const OwnTurns& turns() const { return turns_; }

 private:
  static STRETTO_DEVICE Storage& shared() { return shared_storage<Storage>(); }
  STRETTO_DEVICE float scale() const { return exponent_scale<kVariant.has_softcap>(call_.problem); }

  /// Which 64 rows of the tile, and which columns of the output, are the group's.
  STRETTO_DEVICE int unit() const { return kConfig.is_latent ? 0 : group_; }
  STRETTO_DEVICE int first_column() const { return kConfig.is_latent ? group_ * kColumns : 0; }
  STRETTO_DEVICE const auto& query_tile() const { return shared().query[query_position_.stage][unit()]; }
  /// One of the thread's two rows.
  STRETTO_DEVICE PagedRow own_row(int entry, int row) const {
    if (kConfig.halves_rows && row == 1) return {{0, -1}, -1, 0};
    return shared().entries[entry].rows[unit() * kGroupRows + Scores::row_of(row)];
  }

  STRETTO_DEVICE void start_scores(Scores& scores) {
    const auto keys = along_rows(shared().key[key_position_.stage]);
    if constexpr (kConfig.holds_query) {
      start_product<kVariant.dtype, kVariant.head_size>(scores, query_, keys, false);
    } else {
      start_product<kVariant.dtype, kVariant.head_size>(scores, along_rows(query_tile()), keys, false);
    }
  }

  STRETTO_DEVICE void start_output(bool adds) {
    if constexpr (!kConfig.is_latent) shared().value_ring.wait(value_position_);
    start_product<kVariant.dtype, kConfig.block_keys>(
        out_, probabilities_, down_columns(shared().value_tile(value_position_.stage), first_column()), adds);
  }

  STRETTO_DEVICE void release_query() {
    shared().query_ring.release_as_warp(query_position_.stage);
    query_position_.step();
  }
  /// Latent keys stay until they have served as values.
  STRETTO_DEVICE void release_keys(int block) {
    if constexpr (!kConfig.is_latent) shared().key_ring.release_as_warp(key_position_.stage);
    key_position_.step();
    if (!kConfig.holds_query && block == blocks_ - 1) release_query();
  }
  STRETTO_DEVICE void release_values() {
    shared().ring_of_values().release_as_warp(value_position_.stage);
    value_position_.step();
  }

  template <bool kIsFirst>
  STRETTO_DEVICE void find_maxima(Scores& scores, int block) {
    if constexpr (kVariant.has_softcap) cap_scores(scores, call_.problem.scale / call_.problem.softcap);
    if (__builtin_expect(block < unmasked_.first || block > unmasked_.last, 0)) {
      const int first_key = shared().entries[entry_.stage].blocks.first_key + block * kConfig.block_keys;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const Interval keys = own_row(entry_.stage, row).keys;
        mask_row(scores, row,
                 own_columns_in<kConfig.block_keys>({keys.first - first_key, keys.last - first_key}));
      }
    }
    if constexpr (kConfig.halves_rows) {
      // Given equal scores, the compiler computes the unused row's exponential only once.
#pragma unroll
      for (int column = 0; column < Scores::kOwnColumns; ++column) scores(1, column) = 0.0F;
    }
    softmax_.template update_maxima<kIsFirst>(scores, scale());
  }

  /// Returns the factors of the thread's two rows of output.
  STRETTO_DEVICE float2 store_lse(int entry) const {
    // Of the four lanes that share two rows, the even ones finish the first and the odd ones the second.
    const int row = lane_index() % 2;
    const PagedRow own = own_row(entry, row);
    const FinishedRow finished = softmax_.template finish<false>(row, scale(), own.sink);
    store_if(own.index >= 0 && lane_index() % 4 < 2 && first_column() == 0, call_.lse + own.index,
             finished.lse);
    return {__shfl_sync(kAllLanes, finished.factor, 0, 2), __shfl_sync(kAllLanes, finished.factor, 1, 2)};
  }

  STRETTO_DEVICE void store_output(int entry, float2 factors) {
    // A row that sees nothing gives zeros, whatever the masked values held.
    if (__any_sync(kAllLanes, factors.x == 0.0F || factors.y == 0.0F)) {
#pragma unroll
      for (int column = 0; column < kColumns / 4; ++column) {
        if (factors.x == 0.0F) out_(0, column) = 0.0F;
        if (factors.y == 0.0F) out_(1, column) = 0.0F;
      }
    }
    const auto value = [&](int row, int column) {
      return out_(row, column) * (row == 0 ? factors.x : factors.y);
    };
    const int indices[2] = {own_row(entry, 0).index, own_row(entry, 1).index};
    if constexpr (kConfig.splits_keys) {
      store_part(indices, value);
    } else {
      store_rounded(indices, value);
    }
    shared().queue.release_as_warp(entry);
  }

  template <class Value>
  STRETTO_DEVICE void store_part(const int (&indices)[2], Value value) const {
    const int width = call_.problem.value_size;
    const int first = first_column() + Accumulator<kColumns>::column_of(0);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float* start = static_cast<float*>(call_.out) + abi::Index{indices[row]} * width + first;
      const int columns = indices[row] >= 0 ? width - first : 0;
      // A thread's columns come in pairs, eight apart.
#pragma unroll
      for (int pair = 0; pair < kColumns / 8; ++pair)
        store_if(8 * pair < columns, start + 8 * pair, value(row, 2 * pair), value(row, 2 * pair + 1));
    }
  }

  /// A tile's rows are unevenly spaced in memory. But a thread stores only its own two, which lie eight rows
  /// apart, so each thread gives `store_rows` a start and a stride that are right for those.
  template <class Value>
  STRETTO_DEVICE void store_rounded(const int (&indices)[2], Value value) const {
    const int width = call_.problem.value_size;
    const int row = Scores::row_of(0);
    const abi::Index stride = (abi::Index{indices[1]} - indices[0]) * (width / 8);
    const abi::Index start = abi::Index{indices[0]} * width + first_column() - row * stride;
    const int rows = indices[1] >= 0 ? kGroupRows : (indices[0] >= 0 ? row + 1 : 0);
    store_rows<kVariant.dtype, kColumns>(
        {static_cast<char*>(call_.out) + 2 * start, rows, width - first_column()}, stride,
        shared().staging[warp_], value);
  }

  const PagedProblem& call_;
  const int warp_;
  const int group_;
  const OwnTurns turns_;
  RingPosition<kPagedQueueStages> entry_;
  RingPosition<kConfig.query_stages> query_position_;
  RingPosition<kConfig.key_stages> key_position_;
  RingPosition<Storage::kValueStages> value_position_;
  int blocks_;
  Interval unmasked_;
  OnlineSoftmax<!kVariant.has_softcap> softmax_;
  Operand<kVariant.head_size> query_;
  Operand<kConfig.block_keys> probabilities_;
  Accumulator<kColumns> out_;
};

}  // namespace stretto::device::attention
