// Turns a mask's cells into the lists of block_lists.hpp. Each block of threads writes one list.
#pragma once

#include "kernels/attention/block_lists.hpp"
#include "kernels/attention/row_math.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

class BlockLister {
 public:
  STRETTO_DEVICE explicit BlockLister(const BlockListParams& params) : params_(params), cells_(params.cells) {
    const Problem& problem = params.problem;
    const int lane = static_cast<int>(blockIdx.x / params.lists.tiles);
    const int kv_heads = cells_.heads > 1 ? problem.kv_heads : 1;
    tile_ = static_cast<int>(blockIdx.x % params.lists.tiles);
    kv_head_ = lane % kv_heads;
    sequence_ = problem.member(lane / kv_heads);
    if (problem.table == nullptr) return;
    const auto first_tile = [&](int index) { return params.lists.first_tile(problem.table[index], index); };
    table_index_ = problem.find(tile_, first_tile);
    sequence_ = problem.table[table_index_];
    tile_ -= first_tile(table_index_);
  }

  STRETTO_DEVICE bool has_tile() const { return tile_ < params_.lists.tiling.tiles(sequence_); }

  /// A tile that sees nothing lists one masked block, so that the forward loop has no special case.
  STRETTO_DEVICE void list_keys() const {
    const Tiling& tiling = params_.lists.tiling;
    const int count = compact<ListedKeys>(sequence_.keys, [&](ListedKeys& entry) {
      bool is_seen = false;
#pragma unroll
      for (int i = 0; i < kMaxTileUnits; ++i) {
        const Unit unit = Unit::of(tiling, sequence_, kv_head_, tile_, min(i, tiling.units_per_tile - 1));
        entry.slots[i] =
            cells_.of(sequence_, table_index_, unit.head).slot(unit.row / kCellRows, entry.block);
        is_seen |= entry.slots[i] != SequenceCells::kEmpty;
      }
      return is_seen;
    });
    if (threadIdx.x > 0) return;
    params_.lists.counts[blockIdx.x] = max(count, 1);
    constexpr int kEmpty = SequenceCells::kEmpty;
    if (count == 0)
      *params_.lists.list<ListedKeys>(cells_, blockIdx.x) = {0, {kEmpty, kEmpty, kEmpty, kEmpty}};
  }

  STRETTO_DEVICE void list_queries() const {
    const int key_blocks = params_.lists.tiling.tiles(sequence_);
    const int count = compact<ListedQueries>(sequence_.queries, [&](ListedQueries& entry) {
      if (!sees(entry.block, tile_)) return false;
      int lower = 0;
      int higher = 0;
#pragma unroll 4
      for (int other = 0; other < key_blocks; ++other)
        (other < tile_ ? lower : higher) += sees(entry.block, other) ? 1 : 0;
      entry.rank = lower;
      entry.is_last = higher == 1 ? 1 : 0;
      return true;
    });
    if (threadIdx.x == 0) params_.lists.counts[blockIdx.x] = count;
  }

 private:
  STRETTO_DEVICE bool sees(int query_block, int key_block) const {
    const int group = params_.problem.group;
    const int rows = params_.lists.tiling.rows / kCellRows;
    bool is_seen = false;
    for (int head = 0; head < (cells_.heads > 1 ? group : 1); ++head) {
      const SequenceCells own = cells_.of(sequence_, table_index_, kv_head_ * group + head);
      is_seen |= own.slot(key_block * rows, query_block) != SequenceCells::kEmpty;
      is_seen |= own.slot(key_block * rows + rows - 1, query_block) != SequenceCells::kEmpty;
    }
    return is_seen;
  }

  /// Lists the blocks of `length` scores for which `fill` returns true, and returns their number.
  template <class Entry, class Fill>
  STRETTO_DEVICE int compact(int length, Fill fill) const {
    __shared__ int of_warps[kCellThreads / abi::kWarpLanes];
    Entry* list = params_.lists.list<Entry>(cells_, blockIdx.x);
    const int blocks = abi::ceil_div(length, cells_.width);
    const unsigned warp = threadIdx.x / abi::kWarpLanes;
    int count = 0;
    for (int first = 0; first < blocks; first += kCellThreads) {
      Entry entry{first + static_cast<int>(threadIdx.x)};
      const bool is_listed = entry.block < blocks && fill(entry);
      const unsigned lanes = __ballot_sync(kAllLanes, is_listed);
      if (threadIdx.x % abi::kWarpLanes == 0) of_warps[warp] = __popc(lanes);
      __syncthreads();
      int place = count + __popc(lanes & ((1U << threadIdx.x % abi::kWarpLanes) - 1));
      for (unsigned earlier = 0; earlier < warp; ++earlier) place += of_warps[earlier];
      if (is_listed) list[place] = entry;
      count += __syncthreads_count(is_listed);
    }
    return count;
  }

  const BlockListParams& params_;
  const MaskCells& cells_;
  Sequence sequence_;
  int table_index_ = 0;
  int kv_head_;
  int tile_;  // Within the sequence.
};

STRETTO_DEVICE void list_blocks(const BlockListParams& params) {
  wait_for_earlier_kernels();
  const BlockLister lister(params);
  if (!lister.has_tile()) return;
  if (params.cells.by_keys) {
    lister.list_queries();
  } else {
    lister.list_keys();
  }
}

}  // namespace stretto::device::attention
