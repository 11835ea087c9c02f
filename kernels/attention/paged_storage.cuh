// The shared memory of paged attention's tuned kernel, and what all its producers share.
#pragma once

#include "kernels/attention/paged_abi.hpp"
#include "kernels/attention/pipeline.cuh"

namespace stretto::device::attention {

/// Buffers that take no room if there are none.
template <class T, int kCount>
struct Stages {
  T at[kCount];
};
template <class T>
struct Stages<T, 0> {};

/// A block of FP8 keys or values, in panels of 64 columns.
template <int kRows, int kColumns>
struct alignas(128) CodeTile {
  static constexpr int kBlockRows = kRows;
  static constexpr int kBlockColumns = kColumns;

  unsigned char codes[kColumns / kPanelColumns][kRows][kPanelColumns];
  float scales[kRows];
};

template <class P>
struct PagedStorage {
  static constexpr PagedConfig kConfig = P::kConfig;
  static constexpr int kCodeStages = abi::at_least_one(kConfig.code_stages);
  /// The ring of the tiles that are multiplied as values.
  static constexpr int kValueStages = kConfig.is_latent ? kConfig.key_stages : kConfig.value_stages;
  using QueryTile = Tile<kGroupRows, kConfig.variant.head_size>;
  using KeyTile = Tile<kConfig.block_keys, kConfig.variant.head_size>;
  using ValueTile = Tile<kConfig.block_keys, kConfig.variant.value_size>;

  struct Entry {
    KeyBlocks blocks;
    PagedRow rows[kConfig.places()];
  };

  QueryTile query[kConfig.query_stages][kConfig.places() / kGroupRows];
  KeyTile key[kConfig.key_stages];
  Stages<ValueTile, kConfig.value_stages> value;
  Stages<CodeTile<kConfig.block_keys, kConfig.variant.head_size>, kConfig.code_stages> key_codes;
  Stages<CodeTile<kConfig.block_keys, kConfig.variant.value_size>, kConfig.code_stages> value_codes;
  alignas(128) char staging[kConfig.groups * kGroupWarps][kStagingBytes];
  Entry entries[kPagedQueueStages];
  Ring<kPagedQueueStages> queue;
  Ring<kConfig.query_stages> query_ring;
  Ring<kConfig.key_stages> key_ring;
  Ring<kValueStages> value_ring;
  Ring<kCodeStages> key_code_ring;
  Ring<kCodeStages> value_code_ring;
  Barrier values_landed[kValueStages];  // TMA has written them, but their dead rows are not cleared yet.
  Barrier wants_item;                   // The loader of keys is near the end of an item.

  STRETTO_DEVICE void init() {
    constexpr int kConsumers = kConfig.groups * kGroupWarps;
    constexpr int kLoaders = kConfig.is_latent ? 1 : 2;
    // The warps that widen a block, or else the one that clears its dead rows.
    constexpr int kFillers = kConfig.widens() ? kGroupWarps : 1;
    queue.init(1, kConsumers + kLoaders + kFillers);
    query_ring.init(1, kConsumers);
    key_ring.init(kFillers, kConsumers);
    value_ring.init(kFillers, kConsumers);
    key_code_ring.init(abi::kWarpLanes, kGroupWarps);
    value_code_ring.init(abi::kWarpLanes, kGroupWarps);
    for (Barrier& landed : values_landed) landed.init(1);
    wants_item.init(1);
    publish_barriers();
  }

  STRETTO_DEVICE auto& value_tile(int stage) {
    if constexpr (kConfig.is_latent) {
      return key[stage];
    } else {
      return value.at[stage];
    }
  }
  STRETTO_DEVICE Ring<kValueStages>& ring_of_values() {
    if constexpr (kConfig.is_latent) {
      return key_ring;
    } else {
      return value_ring;
    }
  }

  /// Calls `visit(blocks, first_key)` for each block of each item, in a whole warp or else in a lone thread.
  /// One caller, which loads the keys, `kAsks` for the next item shortly before it needs that. An item that
  /// was claimed any earlier could wait behind a long one while other blocks have nothing to do.
  template <bool kIsWarp, bool kAsks, class Visit>
  STRETTO_DEVICE void for_each_block(Visit visit) {
    for (RingPosition<kPagedQueueStages> entry;; entry.step()) {
      queue.wait(entry);
      const KeyBlocks blocks = entries[entry.stage].blocks;
      if (blocks.count == 0) return;
#pragma unroll 1
      for (int block = 0; block < blocks.count; ++block) {
        if (kAsks && block == max(blocks.count - 2, 0) && (!kIsWarp || lane_index() == 0))
          wants_item.arrive();
        visit(blocks, blocks.first_key + block * kConfig.block_keys);
      }
      if constexpr (kIsWarp) {
        queue.release_as_warp(entry.stage);
      } else {
        queue.release(entry.stage);
      }
    }
  }
};

/// Starts copying 4 or 16 aligned bytes to shared memory. Unless they exist, it writes zeros and reads
/// nothing.
template <int kBytes>
STRETTO_DEVICE void start_copy(void* to, const void* from, bool exists) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(exists ? kBytes : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(exists ? kBytes : 0)
                 : "memory");
  }
}

STRETTO_DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A run is eight elements of a tile, which the swizzle keeps together.
constexpr int kRunColumns = 8;
constexpr int kPanelRuns = kPanelColumns / kRunColumns;

/// The place of a row's run in a tile's first panel. Each further panel lies `T::offset(0, 64)` bytes on.
template <class T>
STRETTO_DEVICE char* run_in(T& tile, unsigned row, unsigned run) {
  return tile.bytes + 2 * TileSwizzle{}(typename T::Layout{}(row, run * kRunColumns));
}

}  // namespace stretto::device::attention
