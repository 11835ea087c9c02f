// Paged attention's general path, for any card, dtype, head size and strides. A block takes one tile of 64
// rows and 128 columns of the output, and meets one page at a time, with the products of general_tiles.cuh.
#pragma once

#include "kernels/attention/general_tiles.cuh"
#include "kernels/attention/paged_tiles.hpp"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

static_assert(kGeneralRows == kPageRows);

/// A tile's queries. What lies outside them reads as zero.
struct TileQueries {
  const View& view;
  const PagedTile& tile;
  int kv_head;
  int columns;

  STRETTO_DEVICE float at(int row, int column) const {
    if (row >= tile.rows || column >= columns) return 0.0F;
    return load_element(view, view.offset(tile.token_of(row), tile.head_of(kv_head, row), column));
  }
};

/// The rows `live` of one head of one page. What lies outside them reads as zero.
struct PageRows {
  const Pages& pages;
  int page;
  int head;
  Interval live;
  int columns;
  DType dtype;  // To which FP8 is widened.

  STRETTO_DEVICE float at(int row, int column) const {
    if (row < live.first || row > live.last || column >= columns) return 0.0F;
    if (!pages.are_quantized())
      return load_element(pages.values, pages.values.offset(page, head, row, column));
    const float value = pages.dequantized(page, head, row, column);
    if (dtype == DType::BFloat16) return __bfloat162float(__float2bfloat16_rn(value));
    return dtype == DType::Float16 ? __half2float(__float2half_rn(value)) : value;
  }
};

STRETTO_DEVICE void paged_general(const PagedProblem& call) {
  wait_for_earlier_kernels();
  const Problem& problem = call.problem;
  const int number = static_cast<int>(blockIdx.x / problem.kv_heads);
  const int kv_head = static_cast<int>(blockIdx.x % problem.kv_heads);
  const int first_column = static_cast<int>(blockIdx.y) * kGeneralColumns;
  // Each request has at least one tile's number.
  if (number <= call.requests.count && kv_head == 0 && blockIdx.y == 0 && threadIdx.x == 0)
    static_cast<void>(call.requests.check(number));
  const PagedTile tile = call.tile(number, kGeneralRows);
  if (tile.rows == 0) return;

  const float factor = problem.softcap != 0.0F ? problem.softcap : problem.scale;
  // The largest score must give the largest exponent, so a scale that is not positive is applied first.
  const float early_factor = factor <= 0.0F ? factor : 1.0F;
  const float scale = __fmul_rn(factor <= 0.0F ? 1.0F : factor, kLog2E);
  float maxima[kEach] = {-infinity(), -infinity(), -infinity(), -infinity()};
  float totals[kEach] = {};
  RowSums out = {};
  const Interval keys = tile.keys();
  const Interval columns = keys.blocks(kPageRows);
  for (int column = columns.first; column <= columns.last; ++column) {
    const int page = call.requests.page(tile.sequence.batch, column, keys);
    if (page == kNoPage) continue;
    const int first_key = column * kPageRows;
    const Interval live{keys.first - first_key, keys.last - first_key};
    PairValues values;
    dot_rows(TileQueries{call.query, tile, kv_head, problem.head_size},
             PageRows{call.key, page, kv_head, live, problem.head_size, call.query.dtype}, values);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const Interval seen = tile.keys_of(own_row(i));
      float maximum = maxima[i];
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        float score = values[i][j];
        if (problem.softcap != 0.0F) score = tanhf(__fmul_rn(score, problem.scale / problem.softcap));
        const int key = first_key + other_row(j);
        values[i][j] = key < seen.first || key > seen.last ? -infinity() : __fmul_rn(score, early_factor);
        maximum = fmaxf(maximum, values[i][j]);
      }
      maximum = combine_lanes<Combine::Max, 1, kSideThreads>(maximum);
      const float base = maximum == -infinity() ? 0.0F : maximum;
      const float rescale = fast_exp2((maxima[i] - base) * scale);
      maxima[i] = maximum;
      totals[i] *= rescale;
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        values[i][j] = fast_exp2((values[i][j] - base) * scale);
        totals[i] += values[i][j];
      }
#pragma unroll
      for (int c = 0; c < kColumnsEach; ++c) out[i][c] *= rescale;
    }
    add_weighted_rows(values, PageRows{call.value, page, kv_head, live, problem.value_size, call.query.dtype},
                      first_column, out);
  }

  const View result{call.out, 0, 0, 0, 0, call.query.dtype};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float total = combine_lanes<Combine::Sum, 1, kSideThreads>(totals[i]);
    if (own_row(i) >= tile.rows) continue;
    const FinishedRow row =
        finish_row_of_any_size(maxima[i], total, scale, sink_of(problem, tile.head_of(kv_head, own_row(i))));
    const abi::Index index = call.row_index(tile, kv_head, own_row(i));
    if (blockIdx.y == 0 && other_row(0) == 0) call.lse[index] = row.lse;
#pragma unroll
    for (int c = 0; c < kColumnsEach; ++c) {
      const int column = first_column + other_row(c);
      if (column < problem.value_size)
        store_element(result, index * problem.value_size + column,
                      row.factor == 0.0F ? 0.0F : out[i][c] * row.factor);
    }
  }
}

}  // namespace stretto::device::attention
