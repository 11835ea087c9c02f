// Under a `mask_mod`, each tile of the tuned kernels follows a list of the blocks that it cannot skip.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/attention/mask_abi.hpp"

namespace stretto::abi::attention {

constexpr int kMaxTileUnits = 4;

/// A block of keys in the list of a forward tile.
struct ListedKeys {
  int block;
  int slots[kMaxTileUnits];  // Of each unit's cell.
};

/// A block of queries in the list of a block of keys, with its place in the order of dQ's sum.
struct alignas(8) ListedQueries {
  int block;
  int rank : 31;         // How many lower blocks of keys list it too.
  unsigned is_last : 1;  // No higher one does.
};

/// The lists are in rising order. One serves all heads that share a KV head, so it has the blocks that any of
/// them sees.
struct BlockLists {
  void* entries;  // Each list has room for a row of cells.
  int* counts;
  int tiles;  // In a lane. Each packed sequence starts a new one.
  Tiling tiling;

  [[nodiscard]] constexpr int first_tile(const Sequence& sequence, int table_index) const {
    const int start = tiling.by_keys ? sequence.key_start : sequence.query_start;
    const int first_unit = (start / tiling.rows + table_index) * tiling.heads;
    return first_unit / tiling.units_per_tile + table_index;
  }
  /// The number of a sequence's first list.
  [[nodiscard]] constexpr Index first_of(const Problem& problem, const MaskCells& cells,
                                         const Sequence& sequence, int table_index, int kv_head) const {
    const Index member = cells.batch > 1 ? sequence.batch : 0;
    const Index lane = cells.heads > 1 ? member * problem.kv_heads + kv_head : member;
    return lane * tiles + first_tile(sequence, table_index);
  }
  template <class Entry>
  [[nodiscard]] constexpr Entry* list(const MaskCells& cells, Index number) const {
    return static_cast<Entry*>(entries) + number * cells.columns;
  }
};

struct BlockListParams {
  Problem problem;
  MaskCells cells;
  BlockLists lists;
};

}  // namespace stretto::abi::attention
