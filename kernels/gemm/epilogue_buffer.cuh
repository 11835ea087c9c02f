// The epilogue buffer: a ring of slots in shared memory, through which tile operands arrive and results
// leave.
//
// The epilogue walks along each block of 64 rows in steps. A step covers one subtile of every tile operand
// and result, or two with rotate-half, and occupies one slot. Each result overwrites an operand of the same
// element size, and both consumer warp groups share the ring. That saves enough memory for one more mainloop
// stage.
#pragma once

#include "kernels/gemm/tile_scheduler.cuh"
#include "kernels/sm90/swizzle.cuh"

namespace stretto::device {

template <class P>
struct EpilogueBuffer {
  using L = Layout<P>;
  static constexpr abi::GemmConfig kConfig = P::kGemm;
  static constexpr int kWidth = kConfig.subtile_width;
  static constexpr int kSteps = L::kColumns / (kWidth * P::kSides);
  static constexpr int kSlots = abi::at_least_one(kConfig.slots);
  static_assert(kSteps % kSlots == 0, "every block of rows starts at slot 0");

  /// The column of the tile at which a step's subtile starts.
  static constexpr int column_of(unsigned step, int side) {
    const unsigned column = step * kWidth;
    if constexpr (P::kSides == 1) {
      return column;
    } else {
      constexpr unsigned kHalf = P::kHeadSize / 2;
      return column / kHalf * P::kHeadSize + column % kHalf + side_offset<P>(column % kHalf, side);
    }
  }

  static constexpr int subtile_bytes(abi::Access access) {
    return abi::kWgmmaRows * kWidth * size_of(access.dtype);
  }

  /// The address of an operand's or result's subtile. In cooperative mode a slot has a part for each consumer
  /// warp group, and `part` is the group's index.
  template <const abi::Access* kTable, int kIndex>
  static STRETTO_DEVICE char* subtile(unsigned step, int part, int side) {
    constexpr int kOffset = offset_in_part(kTable, kIndex);
    constexpr int kBytes = subtile_bytes(kTable[kIndex]);
    return L::slot(step % kSlots) + part * kConfig.step_bytes + kOffset + side * kBytes;
  }

 private:
  /// Subtiles of 16-bit elements are placed from the start of a part, and those of fp32 from its end. A
  /// result thus only overwrites an operand of its own element size.
  static constexpr int offset_in_part(const abi::Access* table, int index) {
    const int bytes = subtile_bytes(table[index]);
    const int before = L::sum_over(table, index, Extent::Tile, [=](abi::Access other) {
      return subtile_bytes(other) == bytes ? bytes : 0;
    });
    return is_half(table[index].dtype) ? P::kSides * before
                                       : kConfig.step_bytes - P::kSides * (before + bytes);
  }
};

/// A consumer warp's access to the epilogue buffer. The warp owns 16 rows of each subtile.
template <class P>
class WarpSubtiles {
  using L = Layout<P>;
  using Buffer = EpilogueBuffer<P>;

 public:
  STRETTO_DEVICE explicit WarpSubtiles(int warp) : warp_(warp) {}

  STRETTO_DEVICE void begin_step(int step) const {
    if constexpr (P::kGemm.slots > 0) {
      L::slot_ready(P::kGemm.ping_pong ? warp_ / 4 : 0, step % Buffer::kSlots)
          .wait(first_parity_ ^ (step / Buffer::kSlots % 2));
    }
  }

  template <int kIndex>
  [[nodiscard]] STRETTO_DEVICE Fragment read(int step, int side, int fragment_index) const {
    using Rows = SwizzledRows<P::kOperand[kIndex].dtype, Buffer::kWidth>;
    return Rows::read(
        Buffer::template subtile<P::kOperand, kIndex>(step, part(), side) + warp_ % 4 * Rows::kBytes,
        fragment_index);
  }

  /// The result overwrites an operand, so all of this fragment's operands must have been read.
  template <int kIndex>
  STRETTO_DEVICE void write(int step, int side, int fragment_index, const Fragment& fragment) const {
    using Rows = SwizzledRows<P::kResult[kIndex].dtype, Buffer::kWidth>;
    char* subtile = Buffer::template subtile<P::kResult, kIndex>(step, part(), side);
    if constexpr (P::kGemm.transport.transposes_results) {
      Rows::write_transposed(subtile, warp_ % 4 * abi::kWarpRows, fragment_index, fragment);
    } else {
      Rows::write(subtile + warp_ % 4 * Rows::kBytes, fragment_index, fragment);
    }
  }

  STRETTO_DEVICE void end_step(int step) {
    if constexpr (P::kGemm.slots > 0) {
      __syncwarp();
      if (cute::elect_one_sync()) L::slot_done(step % Buffer::kSlots).arrive();
      if (step == Buffer::kSteps - 1) first_parity_ ^= Buffer::kSteps / Buffer::kSlots % 2;
    }
  }

 private:
  [[nodiscard]] STRETTO_DEVICE int part() const { return P::kGemm.ping_pong ? 0 : warp_ / 4; }

  int warp_;
  int first_parity_ = 0;  // The barrier parity of the row block's first lap around the ring.
};

}  // namespace stretto::device
