// How a `mask_mod` reaches attention's kernels, which know nothing of its code.
//
// Each pass first evaluates the mask into cells of 64 rows. A cell is empty, full, or has a bit for each of
// its scores. The rows are those of the pass's accumulators: queries, but keys in the tuned backward pass.
#pragma once

#include "kernels/attention/mod_abi.hpp"

namespace stretto::abi::attention {

constexpr int kCellRows = 64;
/// A cell's bits are laid out for one warp group, with a word for each of a thread's two rows.
constexpr int kCellThreads = 128;
constexpr int kCellWords = 2 * kCellThreads;

/// The cells of one head of one sequence.
struct SequenceCells {
  // A slot is one of these, or numbers a partial cell's bits.
  static constexpr int kEmpty = -1;
  static constexpr int kFull = -2;

  int* slots;
  int rows;
  int stride;

  [[nodiscard]] constexpr int slot(int row, int column) const {
    return row < rows ? slots[Index{row} * stride + column] : kEmpty;
  }
};

struct MaskCells {
  int* slots;  // Null without a mask.
  unsigned* bits;
  int batch;  // This and `heads` are one if the mask is the same for all.
  int heads;
  int rows;  // Of cells in a head. Each packed sequence starts a new one.
  int columns;
  int width;  // Of a cell, in scores.
  bool by_keys;

  /// `table_index` is zero unless sequences are packed.
  [[nodiscard]] constexpr int first_row(const Sequence& sequence, int table_index) const {
    return (by_keys ? sequence.key_start : sequence.query_start) / kCellRows + table_index;
  }
  [[nodiscard]] constexpr SequenceCells of(const Sequence& sequence, int table_index, int head) const {
    const Index lane = (batch > 1 ? sequence.batch : 0) * heads + (heads > 1 ? head : 0);
    return {slots + (lane * rows + first_row(sequence, table_index)) * columns,
            ceil_div(by_keys ? sequence.keys : sequence.queries, kCellRows), columns};
  }

  /// Whether the score in `row` and `column` of the cell in `slot` is visible.
  [[nodiscard]] constexpr bool holds(int slot, int row, int column) const {
    if (slot < 0) return slot == SequenceCells::kFull;
    const int thread = row / 16 * kWarpLanes + row % 8 * 4 + column % 8 / 2;
    const int word = 2 * thread + row % 16 / 8;
    return (bits[Index{slot} * kCellWords + word] >> (column / 8 * 2 + column % 2) & 1) != 0;
  }
};

/// A BlockMask with a byte for each block.
struct BlockKindMap {
  BlockKind* kinds;  // Null without a BlockMask.
  int batch;
  int heads;
  int rows;
  int columns;
  int block_queries;
  int block_keys;

  [[nodiscard]] constexpr BlockKind& at(int batch_index, int head, int row, int column) const {
    const Index lane = (batch > 1 ? batch_index : 0) * heads + (heads > 1 ? head : 0);
    return kinds[(lane * rows + row) * columns + column];
  }
};

struct ExpandParams {
  BlockListView partial;
  BlockListView full;
  BlockKindMap map;
  BadIndex* fault;  // May be null, here and below.
};

struct CellParams {
  Problem problem;
  MaskCells cells;
  BlockKindMap blocks;
  // Counts the partial cells, of which the first `capacity` get their bits. If it is null, every cell has
  // room.
  int* used;
  int capacity;
  BadIndex* fault;
  ModArguments arguments;
};

struct ClassifyParams {
  int heads;
  int queries;
  int keys;
  int block_queries;
  int block_keys;
  int* kinds;
  BadIndex* fault;
  ModArguments arguments;
};

}  // namespace stretto::abi::attention
