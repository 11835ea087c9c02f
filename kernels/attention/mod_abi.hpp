// What the host tells the kernels about `score_mod` and `mask_mod`. Host and device code share this file.
#pragma once

#include "kernels/attention/problem.hpp"
#include "kernels/common/integers.hpp"

namespace stretto::abi::attention {

// A mod's arguments are kernel parameters, which together may take 4 KiB.
constexpr int kMaxTables = 16;
constexpr int kMaxNumbers = 64;
constexpr int kMaxIntegers = 96;
constexpr int kTableRank = 4;

/// An integer of a smaller magnitude becomes a float by two additions, which are faster than a conversion.
constexpr int kSmallInteger = 1 << 22;

/// A tensor that a mod reads. Strides count elements.
struct ModTable {
  void* data;
  Index strides[kTableRank];
  int sizes[kTableRank];  // Those past its rank are one.

  /// The offset of the element that is number `entry` in row-major order.
  [[nodiscard]] constexpr Index offset_of(Index entry) const {
    Index offset = 0;
    for (int axis = kTableRank - 1; axis >= 0; entry /= sizes[axis--])
      offset += entry % sizes[axis] * strides[axis];
    return offset;
  }
};

struct ModArguments {
  ModTable tables[kMaxTables];
  float numbers[kMaxNumbers];
  Index integers[kMaxIntegers];
  /// For each integer d that is positive and fits an int, 2^(31 + s) / d rounded up, where 2^s is the first
  /// power of two from d on. It turns a division by d into a product and a shift.
  unsigned reciprocals[kMaxIntegers];
};

/// Where a score lies.
struct ModPoint {
  int batch;
  int head;
  Index query;
  int key;
};

/// An index outside its table. One store writes all of it, so that two reports never mix.
struct alignas(16) BadIndex {
  enum Source : short { None, ScoreMod, MaskMod, BlockCount, BlockIndex };

  Source source;
  signed char table;
  signed char axis;
  int size;
  Index index;
};

/// What a BlockMask says of a block. The values are those of stretto::BlockKinds.
enum BlockKind : unsigned char { kEmptyBlock, kPartialBlock, kFullBlock };

/// One of a BlockMask's two lists.
struct BlockListView {
  View counts;   // It has no data if the list is absent.
  View indices;  // Its columns are the entries of a row of blocks.
  int width;

  /// Calls `take` with each entry of a row from `first` on, in steps of `step`, unless its block lies past
  /// the last of `blocks`. Returns what was wrong with the row, if anything.
  template <class Take>
  constexpr BadIndex for_each(int batch, int head, int row, int first, int step, int blocks,
                              Take take) const {
    if (counts.data == nullptr) return {};
    const int count = static_cast<const int*>(counts.data)[counts.offset(batch, head, row)];
    if (count < 0 || count > width) return {BadIndex::BlockCount, 0, 0, width, count};
    for (int entry = first; entry < count; entry += step) {
      const int block = static_cast<const int*>(indices.data)[indices.offset(batch, head, row, entry)];
      if (block < 0) return {BadIndex::BlockIndex, 0, 0, blocks, block};
      if (block < blocks) take(block);
    }
    return {};
  }
};

}  // namespace stretto::abi::attention
