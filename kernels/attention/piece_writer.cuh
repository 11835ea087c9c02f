// Sums the pieces of dQ over the key blocks, in a fixed order. One thread does this for each consumer group.
//
// A counter admits a piece's contributors from the lowest key block to the highest. The first stores its part
// and the next ones add theirs by bulk reduce. The last one is instead handed the sum, and finishes it in
// registers. So the sums need no pass that zeroes them and none that rounds them.
#pragma once

#include "kernels/attention/backward_loader.cuh"

namespace stretto::device::attention {

template <class P>
class PieceWriter {
 public:
  STRETTO_DEVICE PieceWriter(const BackwardParams& params, int group) : params_(params), group_(group) {}

  STRETTO_DEVICE void run() {
    for (RingPosition<Storage::kQueueStages> entry;; entry.step()) {
      shared().queue.wait(entry);
      const BackwardItem& item = shared().items[entry.stage];
      if (item.steps < 0) return;
      write(item);
      shared().queue.release(entry.stage);
    }
  }

 private:
  using Storage = BackwardStorage<P>;
  static constexpr BackwardConfig kConfig = P::kConfig;
  static constexpr int kPieceBytes = 4 * kPieceValues;
  static constexpr int kRowPieces = kConfig.block_queries / kGroupRows;

  static STRETTO_DEVICE Storage& shared() { return shared_storage<Storage>(); }

  STRETTO_DEVICE void write(const BackwardItem& item) {
    const int heads = params_.problem.group;
    StepPlace place = item.first_place(heads);
    admitted_ = 0;
#pragma unroll 1
    for (int left = item.steps; left > 0; --left, place = item.after(place, heads)) {
      const ListedQueries listed = listed_at(item, place);
      const int step = item.index_of({listed.block, place.head}, heads);
      const int row = listed.block * kConfig.block_queries;
      const Interval contributors = contributors_of(item, listed, row);
      const int rank = item.key_block - contributors.first;
#pragma unroll 1
      for (int piece = group_; piece < kConfig.pieces(); piece += kBackwardGroups) {
        if (item.key_block != contributors.last) {
          contribute(step, piece, rank);
          continue;
        }
        order_finish(item, step, piece, rank, place.head, row);
        // The next step most likely finishes too, and then this saves it the wait for its counter.
        if (is_last_of_step(piece) && left > 1) {
          StepPlace after = item.after(place, heads);
          if constexpr (kConfig.variant.has_mask_mod) after.block = listed_at(item, after).block;
          admitted_ = read(counter_of(item.index_of(after, heads)));
        }
        wait_for_consumers();
      }
    }
    admit_successor(written_);
  }

  /// Without a `mask_mod`, only its block is valid.
  static STRETTO_DEVICE ListedQueries listed_at(const BackwardItem& item, StepPlace place) {
    if constexpr (kConfig.variant.has_mask_mod) {
      return shared().masked(item).list[place.block];
    } else {
      return {place.block};
    }
  }

  /// The key blocks that add to a step's dQ. Under a `mask_mod` they have gaps, which this interval closes:
  /// it is right only in how many come before the item's own, and in whether any follows.
  static STRETTO_DEVICE Interval contributors_of(const BackwardItem& item, ListedQueries listed, int row) {
    if constexpr (kConfig.variant.has_mask_mod) {
      return {item.key_block - listed.rank, item.key_block + (listed.is_last != 0 ? 0 : 1)};
    } else {
      return item.sequence.keys_of(row, kConfig.block_queries).blocks(kConfig.block_keys);
    }
  }

  STRETTO_DEVICE void contribute(int step, int piece, int rank) {
    shared().piece_ordered[group_].arrive();
    admit_successor(step);
    wait_for_turn(step, rank);
    wait_for_consumers();
    const unsigned from = shared_address(shared().pieces[group_]);
    if (rank == 0) {
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(sum_of(step, piece)),
                   "r"(from), "n"(kPieceBytes)
                   : "memory");
    } else {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                       sum_of(step, piece)),
                   "r"(from), "n"(kPieceBytes)
                   : "memory");
    }
    wait_for_tma_stores();
    if (is_last_of_step(piece)) {
      written_ = step;
      admitted_ = 0;
    }
  }

  STRETTO_DEVICE void order_finish(const BackwardItem& item, int step, int piece, int rank, int head_in_group,
                                   int block_row) {
    // This keeps the rare path's addresses out of the loop's few registers.
    asm volatile("" : "+r"(piece), "+r"(head_in_group), "+r"(block_row));
    const int row = block_row + piece % kRowPieces * kGroupRows;
    const int column = piece / kRowPieces * kPanelColumns;
    PieceOrder& order = shared().orders[group_];
    order.adds = rank > 0;
    order.grad_query = {
        item.grad_query.data + 2 * params_.grad_query.offset(0, head_in_group, row) + 2 * column,
        item.grad_query.rows - row, item.grad_query.columns - column};
    admit_successor(step);
    Barrier& ordered = shared().piece_ordered[group_];
    if (rank > 0) {
      wait_for_turn(step, rank);
      ordered.arrive_expecting(kPieceBytes);
      load_bytes(shared().pieces[group_], sum_of(step, piece), kPieceBytes, ordered);
    } else {
      ordered.arrive();
    }
  }

  STRETTO_DEVICE void wait_for_turn(int step, int rank) {
#ifdef STRETTO_BARRIER_DEADLINE_CYCLES
    const long long start = clock64();
#endif
    while (admitted_ < rank) {
      admitted_ = read(counter_of(step));
#ifdef STRETTO_BARRIER_DEADLINE_CYCLES
      if (clock64() - start > STRETTO_BARRIER_DEADLINE_CYCLES) __trap();
#endif
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  /// The fence is here rather than with the consumers, who would have to wait for their stores.
  STRETTO_DEVICE void wait_for_consumers() {
    shared().piece_done[group_].wait(parity_);
    parity_ ^= 1;
    fence_shared_memory();
  }

  /// Lets the next key block at the pieces that this one last added to, if it has not yet. One slow fence
  /// serves both that release and the acquiring of the counter of step `next`.
  STRETTO_DEVICE void admit_successor(int next) {
    if (written_ < 0) return;
    asm volatile(
        "cp.async.bulk.wait_group 0;\nfence.proxy.async.global;\nld.relaxed.gpu.global.s32 %0, [%2];\n"
        "fence.acq_rel.gpu;\nred.relaxed.gpu.global.add.u32 [%1], 1;"
        : "=&r"(admitted_)
        : "l"(counter_of(written_)), "l"(counter_of(next))
        : "memory");
    written_ = -1;
  }

  static STRETTO_DEVICE int read(const unsigned* counter) {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
  }
  static STRETTO_DEVICE bool is_last_of_step(int piece) {
    return kConfig.pieces() <= kBackwardGroups || piece + kBackwardGroups >= kConfig.pieces();
  }
  STRETTO_DEVICE unsigned* counter_of(int step) const {
    return params_.blocks.counters + abi::Index{step} * kBackwardGroups + group_;
  }
  STRETTO_DEVICE float* sum_of(int step, int piece) const {
    return params_.blocks.sums + (abi::Index{step} * kConfig.pieces() + piece) * kPieceValues;
  }

  const BackwardParams& params_;
  const int group_;
  int parity_ = 0;
  int admitted_ = 0;  // The last value read from the current step's counter.
  int written_ = -1;  // The step whose counter this block has yet to raise, if any.
};

}  // namespace stretto::device::attention
