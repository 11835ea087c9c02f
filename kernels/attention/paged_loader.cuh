// Loads a cache of 16 bits by TMA. One thread loads the keys and one the values, and a warp clears the values
// that no row sees: they may hold NaN, which a weight of zero would not hide.
#pragma once

#include "kernels/attention/paged_storage.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

template <class P>
class PagedLoader {
  static constexpr PagedConfig kConfig = P::kConfig;
  static constexpr int kBoxRows = kConfig.box_rows();
  static constexpr int kBoxes = kConfig.block_keys / kBoxRows;
  /// In decoding each page is read once, and would push the tables and the kernels' own code out of L2.
  static constexpr CacheHint kHint = kConfig.halves_rows ? CacheHint::EvictFirst : CacheHint::Normal;
  using Storage = PagedStorage<P>;

 public:
  /// Keys need no clearing, because a masked score is replaced.
  static STRETTO_DEVICE void load_keys(const PagedParams& params) {
    Storage& shared = shared_storage<Storage>();
    RingPosition<kConfig.key_stages> position;
    shared.template for_each_block<false, true>([&](const KeyBlocks& blocks, int first_key) {
      const Boxes boxes(params.call.requests, blocks, first_key);
      wait_for_earlier_kernels();
      Barrier& full = shared.key_ring.acquire(position);
      boxes.load(params.key, shared.key[position.stage],
                 kConfig.is_latent ? shared.values_landed[position.stage] : full);
      position.step();
    });
  }

  static STRETTO_DEVICE void load_values(const PagedParams& params) {
    Storage& shared = shared_storage<Storage>();
    RingPosition<Storage::kValueStages> position;
    shared.template for_each_block<false, false>([&](const KeyBlocks& blocks, int first_key) {
      const Boxes boxes(params.call.requests, blocks, first_key);
      wait_for_earlier_kernels();
      shared.value_ring.acquire(position);
      boxes.load(params.value, shared.value_tile(position.stage), shared.values_landed[position.stage]);
      position.step();
    });
  }

  /// L2 is coherent, so this is right even for a page that an earlier kernel is still to write.
  static STRETTO_DEVICE void prefetch_first_item(const PagedParams& params) {
    if (params.prefetched_blocks == 0) return;
    Storage& shared = shared_storage<Storage>();
    shared.queue.wait({});
    const KeyBlocks blocks = shared.entries[0].blocks;
#pragma unroll 1
    for (int box = lane_index(); box < min(blocks.count, params.prefetched_blocks) * kBoxes;
         box += abi::kWarpLanes) {
      const int key = blocks.first_key + box * kBoxRows;
      const int page = blocks.page_of(params.call.requests, key);
      if (page == kNoPage) continue;
      for (int column = 0; column < kConfig.variant.head_size; column += kPanelColumns)
        tma_prefetch(params.key, column, key % kPageRows, blocks.kv_head, page);
      for (int column = 0; !kConfig.is_latent && column < kConfig.variant.value_size; column += kPanelColumns)
        tma_prefetch(params.value, column, key % kPageRows, blocks.kv_head, page);
    }
    __syncwarp();
  }

  static STRETTO_DEVICE void clear_dead_values() {
    Storage& shared = shared_storage<Storage>();
    RingPosition<Storage::kValueStages> position;
    shared.template for_each_block<true, false>([&](const KeyBlocks& blocks, int first_key) {
      shared.values_landed[position.stage].wait(position.parity);
      const int first_live = blocks.live.first - first_key;
      const int end = blocks.live.last + 1 - first_key;
      if (first_live > 0 || end < kConfig.block_keys) {
        clear_rows(shared.value_tile(position.stage), 0, min(first_live, kConfig.block_keys));
        clear_rows(shared.value_tile(position.stage), max(end, 0), kConfig.block_keys);
        fence_shared_memory();
      }
      shared.ring_of_values().publish_as_warp(position.stage);
      position.step();
    });
  }

 private:
  /// The boxes of one block. Their pages are looked up before the loader waits for a free buffer.
  class Boxes {
   public:
    STRETTO_DEVICE Boxes(const Requests& requests, const KeyBlocks& blocks, int first_key)
        : first_key_(first_key), kv_head_(blocks.kv_head) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        pages_[box] = blocks.page_of(requests, first_key + box * kBoxRows);
    }

    /// kNoPage lies outside the map, so TMA reads nothing for it and writes zeros.
    template <int kColumns>
    STRETTO_DEVICE void load(const abi::TensorMap& map, Tile<kConfig.block_keys, kColumns>& tile,
                             Barrier& landed) const {
      using T = Tile<kConfig.block_keys, kColumns>;
      landed.arrive_expecting(T::kBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const int row = kBoxRows == kPageRows ? 0 : (first_key_ + box * kBoxRows) % kPageRows;
#pragma unroll
        for (int column = 0; column < kColumns; column += kPanelColumns)
          tma_load<1, kHint>(map, landed, tile.bytes + T::offset(box * kBoxRows, column), column, row,
                             kv_head_, pages_[box]);
      }
    }

   private:
    int pages_[kBoxes];
    int first_key_;
    int kv_head_;
  };

  template <class T>
  static STRETTO_DEVICE void clear_rows(T& tile, int first, int end) {
#pragma unroll 1
    for (int row = first + lane_index() / kPanelRuns; row < end; row += abi::kWarpLanes / kPanelRuns) {
      char* run = run_in(tile, row, lane_index() % kPanelRuns);
#pragma unroll
      for (int panel = 0; panel < kConfig.variant.value_size; panel += kPanelColumns)
        *reinterpret_cast<uint4*>(run + T::offset(0, panel)) = {};
    }
  }
};

}  // namespace stretto::device::attention
