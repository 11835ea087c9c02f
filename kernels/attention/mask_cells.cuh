// The kernels that evaluate a `mask_mod`, on any card. mask_abi.hpp describes what they write.
#pragma once

#include "kernels/attention/mod.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

/// Each block of threads takes one row of blocks.
STRETTO_DEVICE void expand_block_mask(const ExpandParams& params) {
  wait_for_earlier_kernels();
  const BlockKindMap& map = params.map;
  const int row = static_cast<int>(blockIdx.x % map.rows);
  const int head = static_cast<int>(blockIdx.x / map.rows % map.heads);
  const int batch = static_cast<int>(blockIdx.x / map.rows / map.heads);
  const int first = static_cast<int>(threadIdx.x);
  for (int column = first; column < map.columns; column += kCellThreads)
    map.at(batch, head, row, column) = kEmptyBlock;
  const auto mark = [&](const BlockListView& list, BlockKind kind) {
    __syncthreads();
    report(params.fault, list.for_each(batch, head, row, first, kCellThreads, map.columns,
                                       [&](int column) { map.at(batch, head, row, column) = kind; }));
  };
  mark(params.partial, kPartialBlock);
  mark(params.full, kFullBlock);
}

/// A block of threads takes one row of cells, or every `gridDim.y`th cell of it. Each thread has the scores
/// that it would have in an accumulator.
template <class Mod, bool kByKeys>
class CellBuilder {
 public:
  STRETTO_DEVICE explicit CellBuilder(const CellParams& params) : params_(params), cells_(params.cells) {
    const Problem& problem = params.problem;
    row_ = static_cast<int>(blockIdx.x % cells_.rows);
    head_ = static_cast<int>(blockIdx.x / cells_.rows % cells_.heads);
    sequence_ = problem.member(static_cast<int>(blockIdx.x / cells_.rows / cells_.heads));
    if (problem.table == nullptr) return;
    table_index_ =
        problem.find(row_, [&](int index) { return cells_.first_row(problem.table[index], index); });
    sequence_ = problem.table[table_index_];
    row_ -= cells_.first_row(sequence_, table_index_);
  }

  STRETTO_DEVICE void run() const {
    const SequenceCells own = cells_.of(sequence_, table_index_, head_);
    if (row_ >= own.rows) return;
    int* slots = own.slots + abi::Index{row_} * own.stride;
    const Interval in_band = band_of(row_ * kCellRows, kCellRows).blocks(cells_.width);
    for (int column = static_cast<int>(blockIdx.y * kCellThreads + threadIdx.x);
         column < abi::ceil_div(columns(), cells_.width);
         column += static_cast<int>(gridDim.y) * kCellThreads) {
      if (column < in_band.first || column > in_band.last) slots[column] = SequenceCells::kEmpty;
    }
    for (int column = in_band.first + static_cast<int>(blockIdx.y); column <= in_band.last;
         column += gridDim.y) {
      const int slot = build(column * cells_.width, static_cast<int>(slots + column - cells_.slots));
      if (threadIdx.x == 0) slots[column] = slot;
    }
  }

 private:
  /// A bit for each of the thread's columns, in each of its rows.
  struct Bits {
    unsigned of[2];
  };

  STRETTO_DEVICE int rows() const { return kByKeys ? sequence_.keys : sequence_.queries; }
  STRETTO_DEVICE int columns() const { return kByKeys ? sequence_.queries : sequence_.keys; }
  STRETTO_DEVICE Interval band_of(int first, int count) const {
    return kByKeys ? sequence_.queries_of(first, count) : sequence_.keys_of(first, count);
  }
  STRETTO_DEVICE int row_of(int row) const {
    return row_ * kCellRows +
           static_cast<int>(threadIdx.x / abi::kWarpLanes * 16 + threadIdx.x % abi::kWarpLanes / 4) + 8 * row;
  }
  static STRETTO_DEVICE int column_of(int bit) {
    return bit / 2 * 8 + static_cast<int>(threadIdx.x % 4 * 2) + bit % 2;
  }

  /// The thread's bits for the columns before `end`.
  STRETTO_DEVICE unsigned bits_before(int end) const {
    const int distance = max(min(end, cells_.width) - column_of(0), 0);
    return __funnelshift_lc(~0U, 0U, distance / 8 * 2 + min(distance % 8, 2));
  }

  /// The query and the key of a bit, within the sequence.
  STRETTO_DEVICE int2 place_of(int row, int first_column, int bit) const {
    const int own = min(row_of(row), rows() - 1);
    const int other = min(first_column + column_of(bit), columns() - 1);
    return kByKeys ? int2{other, own} : int2{own, other};
  }

  STRETTO_DEVICE ModResult<Mod> evaluate(int2 place) const {
    const abi::Index offset = params_.problem.band.first_position(sequence_.queries, sequence_.keys);
    return Mod::evaluate(params_.arguments, {sequence_.batch, head_, offset + place.x, place.y}, 0.0F, 0.0F);
  }

  /// Returns the cell's slot. `number` is the one that it has if every cell has room.
  STRETTO_DEVICE int build(int first_column, int number) const {
    Bits partial = {~0U, ~0U};
    Bits visible = {};
    if (params_.blocks.kinds != nullptr && !read_block_mask(first_column, partial, visible))
      return SequenceCells::kEmpty;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Interval band = row_of(row) < rows() ? band_of(row_of(row), 1) : Interval{0, -1};
      const unsigned in_band =
          bits_before(band.last + 1 - first_column) & ~bits_before(band.first - first_column);
      partial.of[row] &= in_band;
      visible.of[row] &= in_band;
    }
    if ((partial.of[0] | partial.of[1]) != 0) admit(first_column, partial, visible);

    if (__syncthreads_or((visible.of[0] | visible.of[1]) != 0) == 0) return SequenceCells::kEmpty;
    if (__syncthreads_and((visible.of[0] & visible.of[1]) == bits_before(cells_.width)) != 0)
      return SequenceCells::kFull;
    if (params_.used != nullptr) {
      __shared__ int taken;
      if (threadIdx.x == 0) taken = atomicAdd(params_.used, 1);
      __syncthreads();
      number = taken;
      if (number >= params_.capacity) return number;
    }
    reinterpret_cast<uint2*>(cells_.bits)[abi::Index{number} * kCellThreads + threadIdx.x] = {visible.of[0],
                                                                                              visible.of[1]};
    return number;
  }

  /// Adds to `visible` those bits of `partial` that the mod admits.
  STRETTO_DEVICE void admit(int first_column, const Bits& partial, Bits& visible) const {
    constexpr int kAtOnce = 8;
    Bits admitted = {};
    Bits bad = {};
#pragma unroll 1
    for (int first = 0; first < cells_.width / 4; first += kAtOnce) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        unsigned good_bits = 0;
        unsigned bad_bits = 0;
#pragma unroll
        for (int bit = 0; bit < kAtOnce; ++bit) {
          const ModResult<Mod> result = evaluate(place_of(row, first_column + 4 * first, bit));
          good_bits |= (result.value != 0.0F ? 1U : 0U) << bit;
          bad_bits |= (result.bad.source != BadIndex::None ? 1U : 0U) << bit;
        }
        admitted.of[row] |= good_bits << first;
        bad.of[row] |= bad_bits << first;
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      visible.of[row] |= partial.of[row] & admitted.of[row] & ~bad.of[row];
      if (const unsigned counted = partial.of[row] & bad.of[row]; Mod::kCanFail && counted != 0) {
        BadIndex found = evaluate(place_of(row, first_column, __ffs(counted) - 1)).bad;
        found.source = BadIndex::MaskMod;
        report(params_.fault, found);
      }
    }
  }

  /// Finds the bits that lie in partial blocks and in full ones. Returns false if the whole cell has neither.
  STRETTO_DEVICE bool read_block_mask(int first_column, Bits& partial, Bits& full) const {
    const BlockKindMap& map = params_.blocks;
    const Interval own{row_ * kCellRows, min((row_ + 1) * kCellRows, rows()) - 1};
    const Interval other{first_column, min(first_column + cells_.width, columns()) - 1};
    const Interval of_queries = (kByKeys ? other : own).blocks(map.block_queries);
    const Interval of_keys = (kByKeys ? own : other).blocks(map.block_keys);
    const auto kind_at = [&](int row, int column) { return map.at(sequence_.batch, head_, row, column); };
    const int covered = of_queries.size() * of_keys.size();
    if (covered == 1) {
      const BlockKind kind = kind_at(of_queries.first, of_keys.first);
      if (kind == kFullBlock) {
        full = partial;
        partial = {};
      }
      return kind != kEmptyBlock;
    }

    bool has_any = false;
    for (int block = static_cast<int>(threadIdx.x); block < covered; block += kCellThreads)
      has_any |= kind_at(of_queries.first + block / of_keys.size(), of_keys.first + block % of_keys.size()) !=
                 kEmptyBlock;
    if (__syncthreads_or(has_any) == 0) return false;
    partial = {};
#pragma unroll 2
    for (int bit = 0; bit < cells_.width / 4; ++bit) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int2 place = place_of(row, first_column, bit);
        const BlockKind kind = kind_at(place.x / map.block_queries, place.y / map.block_keys);
        partial.of[row] |= (kind == kPartialBlock ? 1U : 0U) << bit;
        full.of[row] |= (kind == kFullBlock ? 1U : 0U) << bit;
      }
    }
    return true;
  }

  const CellParams& params_;
  const MaskCells& cells_;
  Sequence sequence_;
  int table_index_ = 0;
  int head_;
  int row_;  // Of cells, within the sequence.
};

template <class Mod, bool kByKeys>
STRETTO_DEVICE void build_mask_cells(const CellParams& params) {
  wait_for_earlier_kernels();
  CellBuilder<Mod, kByKeys>(params).run();
}

/// Each block of threads takes one block of the mask. A thread has eight keys at a time, so that they share
/// what the mod computes of a query, and all queries share what it computes of them.
template <class Mod>
STRETTO_DEVICE void classify_blocks(const ClassifyParams& params) {
  constexpr int kKeysEach = 8;
  constexpr int kKeyThreads = 16;
  wait_for_earlier_kernels();
  const int columns = abi::ceil_div(params.keys, params.block_keys);
  const int rows = abi::ceil_div(params.queries, params.block_queries);
  const int lane = static_cast<int>(blockIdx.x / columns / rows);
  const int first_key = static_cast<int>(blockIdx.x % columns) * params.block_keys;
  const int first_query = static_cast<int>(blockIdx.x / columns % rows) * params.block_queries;
  const int keys = min(params.block_keys, params.keys - first_key);
  const int queries = min(params.block_queries, params.queries - first_query);

  bool has_any = false;
  bool has_all = keys == params.block_keys && queries == params.block_queries;
  BadIndex bad = {};
  for (int key = static_cast<int>(threadIdx.x % kKeyThreads); key < keys; key += kKeysEach * kKeyThreads) {
    for (int query = static_cast<int>(threadIdx.x / kKeyThreads); query < queries;
         query += kCellThreads / kKeyThreads) {
#pragma unroll
      for (int i = 0; i < kKeysEach; ++i) {
        const ModPoint point{lane / params.heads, lane % params.heads, first_query + query,
                             first_key + min(key + i * kKeyThreads, keys - 1)};
        const ModResult<Mod> result = Mod::evaluate(params.arguments, point, 0.0F, 0.0F);
        const bool is_seen = result.value != 0.0F && result.bad.source == BadIndex::None;
        has_any |= is_seen;
        has_all &= is_seen;
        bad = either(bad, result.bad);
      }
    }
  }
  if (bad.source != BadIndex::None) bad.source = BadIndex::MaskMod;
  report(params.fault, bad);
  has_any = __syncthreads_or(has_any) != 0;
  has_all = __syncthreads_and(has_all) != 0;
  if (threadIdx.x == 0)
    params.kinds[blockIdx.x] = has_all ? kFullBlock : (has_any ? kPartialBlock : kEmptyBlock);
}

}  // namespace stretto::device::attention
