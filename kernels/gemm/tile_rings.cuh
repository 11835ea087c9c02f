// A warp's own two rings in shared memory, through which TMA brings tile operands and takes results.
//
// The epilogue walks a warp's rows in steps. A step is one piece of every tile operand and result, or
// two pieces with rotate-half. No barrier between warps is needed, as no warp touches another's rings.
#pragma once

#include "kernels/gemm/piece.cuh"
#include "kernels/gemm/schedule.cuh"

namespace stretto::device {

template <class P>
class TileRings {
  using L = Layout<P>;
  static constexpr abi::GemmConfig kConfig = P::kGemm;

 public:
  static constexpr int kWidth = kConfig.piece_width;
  static constexpr int kSteps = L::kRowBlocks * L::kColumns / (kWidth * P::kSides);

  /// Row blocks alternate, so whatever is worked out for a column need not stay in a register for long.
  static constexpr int block_of(int step) { return step % L::kRowBlocks; }
  /// Where a step's piece starts, relative to the warp's corner of the tile.
  static constexpr int row_of(int step) { return block_of(step) * L::kWgmmaRows; }
  static constexpr int column_of(int step, int side) {
    const int column = step / L::kRowBlocks * kWidth;
    if constexpr (P::kSides == 1) {
      return column;
    } else {
      constexpr int kHalf = P::kHeadSize / 2;
      return column / kHalf * P::kHeadSize + column % kHalf + side * kHalf;
    }
  }

  STRETTO_DEVICE TileRings(const typename L::Maps& maps, const Bindings<P>& bindings, int warp)
      : maps_(maps), bindings_(bindings), warp_(warp) {}

  /// Requests the first steps' operands, which then arrive during the mainloop. Prefetching the
  /// rest to L2 as well is slower, because that burst holds up the mainloop's own loads.
  STRETTO_DEVICE void begin_tile(Tile corner) {
    if constexpr (kInputSlots > 0) {
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int step = 0; step < kInputSlots; ++step) request(corner, step);
      }
      __syncwarp();
    }
  }

  STRETTO_DEVICE void begin_step(int step) {
    if constexpr (kOutputSlots > 0) {
      // A tile starts again at slot 0, whichever slot the last one ended on.
      if (step == 0) cute::tma_store_wait<0>();
      if (step >= kOutputSlots) cute::tma_store_wait<kOutputSlots - 1>();
      __syncwarp();
    }
    if constexpr (kInputSlots > 0) {
      const int slot = step % kInputSlots;
      L::input_full(warp_, slot).wait(static_cast<int>(parities_ >> slot & 1U));
      parities_ ^= 1U << slot;
    }
  }

  template <int kIndex>
  [[nodiscard]] STRETTO_DEVICE Fragment read(int step, int side, int square) const {
    return Piece<P::kOperand[kIndex].dtype, kWidth>::read(input_piece<kIndex>(step, side), square);
  }

  template <int kIndex>
  STRETTO_DEVICE void write(int step, int side, int square, const Fragment& fragment) const {
    Piece<P::kResult[kIndex].dtype, kWidth>::write(output_piece<kIndex>(step, side), square, fragment);
  }

  STRETTO_DEVICE void end_step(Tile corner, int step) const {
    if constexpr (kInputSlots + kOutputSlots > 0) {
      // Orders this step's reads before the refill as well as its writes before the store.
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (cute::elect_one_sync()) {
        if (kInputSlots > 0 && step + kInputSlots < kSteps) request(corner, step + kInputSlots);
        send(corner, step);
      }
      __syncwarp();
    }
  }

  /// Shared memory must outlive the stores that read it.
  STRETTO_DEVICE void drain() const { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kInputSlots = kConfig.input_slots;
  static constexpr int kOutputSlots = kConfig.output_slots;

  static constexpr int piece_bytes(abi::Access access) {
    return abi::kPieceRows * kWidth * size_of(access.dtype);
  }
  static constexpr int slot_offset(const abi::Access* table, int index) {
    return P::kSides * L::sum_over(table, index, Extent::Tile, piece_bytes);
  }

  template <int kIndex>
  [[nodiscard]] STRETTO_DEVICE char* input_piece(int step, int side) const {
    constexpr int kOffset = slot_offset(P::kOperand, kIndex);
    constexpr int kBytes = piece_bytes(P::kOperand[kIndex]);
    return L::input_slot(warp_, step % abi::at_least_one(kInputSlots)) + kOffset + side * kBytes;
  }
  template <int kIndex>
  [[nodiscard]] STRETTO_DEVICE char* output_piece(int step, int side) const {
    constexpr int kOffset = slot_offset(P::kResult, kIndex);
    constexpr int kBytes = piece_bytes(P::kResult[kIndex]);
    return L::output_slot(warp_, step % abi::at_least_one(kOutputSlots)) + kOffset + side * kBytes;
  }

  STRETTO_DEVICE void request(Tile corner, int step) const {
    Barrier& full = L::input_full(warp_, step % abi::at_least_one(kInputSlots));
    full.arrive_expecting(kConfig.input_slot_bytes);
    for_each<P::kOperands>([&]<int kIndex>() {
      constexpr abi::Access kAccess = P::kOperand[kIndex];
      if constexpr (kAccess.extent == Extent::Tile) {
        using Hint = cute::TMA::CacheHintSm90;
        constexpr Hint kHint = kAccess.repeats_rows ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST;
        constexpr int kMap = L::operand_map(kIndex);
        unsigned row = corner.row + row_of(step);
        if constexpr (kAccess.repeats_rows) row %= bindings_.operand(kIndex).rows;
#pragma unroll
        for (int side = 0; side < P::kSides; ++side) {
          // A tile holds whole heads, and an operand that repeats along a row is one head wide.
          const int column = kAccess.repeats_columns ? column_of(step, side) % abi::at_least_one(P::kHeadSize)
                                                     : corner.column + column_of(step, side);
          cute::SM90_TMA_LOAD_2D::copy(&maps_.at[kMap], full.for_tma(), static_cast<uint64_t>(kHint),
                                       input_piece<kIndex>(step, side), column, static_cast<int>(row));
        }
      }
    });
  }

  STRETTO_DEVICE void send(Tile corner, int step) const {
    for_each<P::kResults>([&]<int kIndex>() {
      constexpr int kMap = L::result_map(kIndex);
      // Each element is added exactly once, so a reducing store is as repeatable as a plain one.
      using Copy = cute::conditional_t<P::kResult[kIndex].store == Store::Add, cute::SM90_TMA_REDUCE_ADD_2D,
                                       cute::SM90_TMA_STORE_2D>;
#pragma unroll
      for (int side = 0; side < P::kSides; ++side) {
        Copy::copy(&maps_.at[kMap], output_piece<kIndex>(step, side), corner.column + column_of(step, side),
                   corner.row + row_of(step));
      }
    });
    cute::tma_store_arrive();
  }

  const typename L::Maps& maps_;
  const Bindings<P>& bindings_;
  int warp_;
  unsigned parities_ = 0;  // One bit for each input slot.
};

}  // namespace stretto::device
