// Moves M and T from the prepare kernel to the mainloop, without their blocks of zeros. See LowerBlocks.
#pragma once

#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

/// Where a warp stages its block in a column of blocks.
STRETTO_DEVICE unsigned staged_block(const Panel* staging, int warp, int column) {
  return shared_address(staging) + (warp * LowerBlocks::kSide + column) * LowerBlocks::kBlockBytes;
}

/// Stages the warp's blocks from the column `first` on.
template <int kColumns>
STRETTO_DEVICE void stage_blocks(const Operand<kColumns>& blocks, Panel* staging, int first = 0) {
  const int row = lane_index() % kBlock;
  const int offset = row * 2 * kBlock + (lane_index() / kBlock ^ row / 4 % 2) * 16;
#pragma unroll
  for (int block = 0; block < Operand<kColumns>::kBlocks; ++block)
    blocks.store_block(block, staged_block(staging, warp_in_group(), first + block) + offset);
}

/// As `store_staged`.
STRETTO_DEVICE void store_staged_blocks(const Panel* staging, LowerBlocks* to) {
  const int warp = uniform_warp_index() % kGroupWarps;
  fence_shared_memory();
  __syncwarp();
#pragma unroll
  for (int column = 0; column < LowerBlocks::kSide; ++column) {
    store_bytes_if<LowerBlocks::kBlockBytes>(column <= warp, staged_block(staging, warp, column),
                                             to->bytes + LowerBlocks::offset_of(warp, column));
  }
  cute::tma_store_arrive();
}

/// Loads `count` matrices into panels whose upper blocks are zero already.
STRETTO_DEVICE void load_lower_blocks(const LowerBlocks* from, int count, Panel* to, Barrier& full) {
  using BlockBytes = char[LowerBlocks::kBlockBytes];
#pragma unroll
  for (int i = 0; i < count * LowerBlocks::kSide; ++i) {
    const int column = i % LowerBlocks::kSide;
    const char* first = from[i / LowerBlocks::kSide].bytes + LowerBlocks::offset_of(column, column);
    load_records(
        reinterpret_cast<const BlockBytes*>(first), LowerBlocks::kSide - column,
        to[i / LowerBlocks::kSide].bytes + column * (LowerBlocks::kSide + 1) * LowerBlocks::kBlockBytes,
        full);
  }
}

}  // namespace stretto::device::recurrent
