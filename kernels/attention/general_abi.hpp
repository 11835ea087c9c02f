// The parameters of attention's small kernels and of its general path, which run on any card.
#pragma once

#include "kernels/attention/problem.hpp"

namespace stretto::abi::attention {

constexpr int kGeneralThreads = 256;
/// The queries, and the keys, of one tile.
constexpr int kGeneralRows = 64;
/// The columns of a result that one block computes.
constexpr int kGeneralColumns = 128;

struct GeneralParams {
  Problem problem;
  int blocks;  // Of the rows that a block owns, in one head. Each packed sequence starts a new one.
  View query;
  View key;
  View value;
  View mask;
  View out;
  float* lse;
  RowStatistics* statistics;

  View grad_out;
  View grad_lse;   // It has no data if it is zero.
  float* delta;    // For each row, Σ dO ⊙ O - dlse.
  View result;     // The gradient that this launch computes.
  int mask_batch;  // The mask's first two sizes.
  int mask_heads;
};

struct SinkParams {
  Problem problem;
  const float* lse;
  const float* delta;
  View grad_sinks;
};

constexpr int kCopiedColumns = 8;

struct CopyParams {
  View from;
  View to;
  int heads;
  int rows;
  int columns;
  Index runs;  // Of kCopiedColumns, in all of `to`.
  int parts;   // Each head of `to` is the sum of this many of `from`.
};

/// A tile of one packed sequence. Levels count from zero in each sequence, and a higher one takes longer.
struct ListedTile {
  int sequence;
  int level;
};

/// How a pass divides a sequence into tiles.
struct Tiling {
  bool by_keys;
  int rows;   // Of a unit.
  int heads;  // Each has units of its own.
  int units_per_tile;

  [[nodiscard]] constexpr int tiles(int length) const {
    return ceil_div(ceil_div(length, rows) * heads, units_per_tile);
  }
  [[nodiscard]] constexpr int tiles(const Sequence& sequence) const {
    return tiles(by_keys ? sequence.keys : sequence.queries);
  }
};

/// 64 queries of one of the heads that share a KV head.
struct Unit {
  int head;
  int row;
  bool exists;

  /// Only a sequence's first tile, which is its cheapest, may be short of units. It repeats the first one.
  static constexpr Unit of(const Tiling& tiling, const Sequence& sequence, int kv_head, int level,
                           int in_tile) {
    const int units = ceil_div(sequence.queries, tiling.rows) * tiling.heads;
    const int missing = (tiling.units_per_tile - units % tiling.units_per_tile) % tiling.units_per_tile;
    const int index = level * tiling.units_per_tile + in_tile - missing;
    return {kv_head * tiling.heads + max(index, 0) % tiling.heads, max(index, 0) / tiling.heads * tiling.rows,
            index >= 0};
  }
};

struct ListParams {
  Packing packing;
  Band band;
  BoundaryFault* fault;  // May be null.
  Sequence* table;
  Tiling tiling;
  ListedTile* list;  // Null on the general path.
  int* listed;
  int* cleared;  // One zero for each entry of the table. It is null if `list` is.
};

}  // namespace stretto::abi::attention
