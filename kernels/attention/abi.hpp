// What the host tells the tuned attention kernels: configurations at compile time, parameters at run time.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/attention/mask_abi.hpp"
#include "kernels/sm90/abi.hpp"

namespace stretto::abi::attention {

/// The rows of one wgmma, which one warp group owns.
constexpr int kGroupRows = kWgmmaRows;
/// The 16-bit columns that one 128-byte swizzle spans. Head sizes are padded to a multiple of this.
constexpr int kPanelColumns = kSwizzleBytes / 2;
/// Room for the barriers and the queue of work items.
constexpr int kControlBytes = 1024;
/// What one warp needs to turn fragments into whole rows.
constexpr int kStagingBytes = 512;

/// What both passes are compiled for.
struct Variant {
  DType dtype;
  int head_size;
  int value_size;
  bool has_softcap;
  bool has_dropout;
  bool has_score_mod = false;
  bool has_mask_mod = false;
  bool stores_maxima = false;  // Only in the forward pass.

  /// Whether the kernel's parameters are WithMods.
  [[nodiscard]] constexpr bool has_mods() const { return has_score_mod || has_mask_mod || stores_maxima; }
};

struct ForwardConfig {
  Variant variant;
  int groups;  // Consumer warp groups.
  int block_keys;
  int query_stages;
  int key_stages;
  int value_stages;
  bool holds_query;  // In registers.
  int cluster;       // The blocks that share a tile, and each load a part of its keys and values for all.

  /// A tile is `groups * cluster` consecutive units. A unit is 64 queries of one head, and the heads that
  /// share a KV head come first, so that a tile spans few positions and wastes little on a causal diagonal.
  [[nodiscard]] constexpr Tiling tiling(int group) const {
    return {false, kGroupRows, group, groups * cluster};
  }
  [[nodiscard]] constexpr int threads() const { return (groups + 1) * kWarpGroupThreads; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return 2 * (query_stages * groups * kGroupRows + key_stages * block_keys) * variant.head_size +
           2 * value_stages * block_keys * variant.value_size + 4 * groups * kStagingBytes + kControlBytes;
  }
};

/// dQ is summed in pieces of 64 x 64 fp32 values, stored in the order of a warp group's registers.
constexpr int kPieceValues = kGroupRows * kPanelColumns;
constexpr int kBackwardGroups = 2;
constexpr int kPrepareThreads = 256;

struct BackwardConfig {
  Variant variant;
  int block_queries;
  int block_keys;
  int query_stages;
  int gradient_stages;  // Of dO.
  int held_columns;     // Of V, which stay in registers, so that the product for dP reads less shared memory.

  [[nodiscard]] constexpr Tiling tiling() const { return {true, block_keys, 1, 1}; }
  [[nodiscard]] static constexpr int threads() { return (kBackwardGroups + 1) * kWarpGroupThreads; }
  /// With heads wider than 128, both groups work on the same 64 keys.
  [[nodiscard]] constexpr bool is_wide() const { return block_keys == kGroupRows; }
  /// Whether a work item finishes one query head before the next, rather than one block of queries before the
  /// next. In a narrow window, a key block reaches a block of queries some blocks later than its neighbour
  /// does. With all heads in between, the queries and their dQ would have left L2 by then. Blocks of 128
  /// queries lie close enough as they are.
  [[nodiscard]] constexpr bool goes_by_head(const Sequence& sequence, int window) const {
    return block_queries == kGroupRows && window < min(sequence.queries, sequence.keys) / 4;
  }
  [[nodiscard]] constexpr bool goes_by_head(const Sequence& sequence) const {
    return goes_by_head(sequence, sequence.highest - sequence.lowest);
  }
  [[nodiscard]] constexpr int pieces() const { return block_queries * variant.head_size / kPieceValues; }
  /// The floats that describe a block of queries: `log_sum`, then delta, then whether any row has an offset.
  [[nodiscard]] constexpr int statistics() const { return 2 * block_queries + 4; }
  [[nodiscard]] constexpr int shared_bytes() const {
    return 2 * (block_keys + query_stages * block_queries) * variant.head_size +
           2 * (block_keys + gradient_stages * block_queries) * variant.value_size +
           2 * 2 * block_keys * block_queries + (kBackwardGroups + (is_wide() ? 1 : 0)) * 4 * kPieceValues +
           query_stages * 4 * statistics() + kControlBytes;
  }
};

/// The order in which blocks take their work. A lane is one KV head of one member of the batch. Lanes are
/// divided into sections that fit L2, and a section's tiles go out by falling level.
struct TileOrder {
  unsigned* tickets;  // Zero before and after a launch.
  int lanes;
  int section_lanes;
  int leading_lanes;  // A multiple of `section_lanes`. All other lanes form the last section.
  int tiles;          // In a lane, unless sequences are packed.
  const ListedTile* list;
  const int* listed;  // The length of the list.
};

/// kernels/sm90/sequence_map.hpp describes the tensor maps.
struct ForwardParams {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  Problem problem;
  TileOrder order;
  View out;
  float* lse;
  RowStatistics* statistics;
};

/// The backward pass's scratch memory, with one entry for each block of queries of each head.
struct QueryBlocks {
  int count;  // In a head. Each packed sequence starts a new block.
  float* statistics;
  float* sums;         // Of dQ.
  unsigned* counters;  // One for each consumer group: how many key blocks are in its sums.
  // For each packed sequence, its blocks up to the last whose output has a gradient other than zero. The
  // rest, such as padding without labels, are skipped. It is null unless sequences are packed.
  int* needed;

  /// The blocks of a KV head's query heads are interleaved, in the order that a work item takes them.
  [[nodiscard]] constexpr int index(int lane, int block, int group, int head_in_group) const {
    return (lane * count + block) * group + head_in_group;
  }
  static constexpr int first_of(const Sequence& sequence, int table_index, int block_queries) {
    return sequence.query_start / block_queries + table_index;
  }
};

struct PrepareParams {
  Problem problem;
  View out;
  View grad_out;
  View grad_query;
  View grad_lse;  // It has no data if it is zero.
  const RowStatistics* statistics;
  float* delta;  // Null unless the sinks need it.
  QueryBlocks blocks;
  MaskCells mask;
};

struct BackwardParams {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  TensorMap grad_out;
  Problem problem;
  TileOrder order;
  View grad_query;
  View grad_key;
  View grad_value;
  const RowStatistics* statistics;
  QueryBlocks blocks;
  // If the card would lack work, each KV head appears this many times in `problem`, with a share of its query
  // heads and a part of dK and of dV.
  int kv_parts;
};

}  // namespace stretto::abi::attention
