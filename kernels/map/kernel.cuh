// A program without a GEMM, as a bandwidth-bound kernel.
//
// A block takes a band of rows. It sweeps each row once for every level of row reductions, reading the
// operands again from cache, so a row may have any length. Column reductions come last, one partial a band.
#pragma once

#include "kernels/map/row.cuh"

namespace stretto::device {

template <class P>
class MapKernel {
 public:
  static STRETTO_DEVICE void run(const Bindings<P>& bindings, const abi::MapShape& shape) {
    const int positions = live_count(shape.columns, shape.column_count) / Row<P>::kPositionColumns;
    const int first_position = static_cast<int>(blockIdx.y) * shape.block_positions;
    const int first_row = static_cast<int>(blockIdx.x) * kBandRows;
    const Band band{first_row, min(kBandRows, live_count(shape.rows, shape.row_count) - first_row),
                    first_position, first_position + min(shape.block_positions, positions - first_position)};

    __shared__ float row_totals[kConfig.column_pass ? kBandRows : 1][kReductionSlots];
    if (band.rows > 0) sweep_rows(bindings, band, row_totals);
    if constexpr (kConfig.column_pass) {
      __syncthreads();
      sweep_columns(bindings, band, row_totals);
    }
  }

 private:
  static constexpr abi::MapConfig kConfig = P::kMap;
  static constexpr int kLanes = kConfig.lanes;
  static constexpr int kRowsAtOnce = kConfig.rows_at_once();
  static constexpr int kBandRows = kConfig.block_rows();
  static constexpr int kVector = kConfig.vector;
  static constexpr int kReductionSlots = abi::at_least_one(P::kReductions);

  struct Band {
    int first_row;
    int rows;
    int first_position;
    int end_position;
  };

  static STRETTO_DEVICE int row_in_block() {
    return kConfig.rows_adjacent ? threadIdx.x % kRowsAtOnce : threadIdx.x / kLanes;
  }
  static STRETTO_DEVICE int lane_in_row() {
    return kConfig.rows_adjacent ? threadIdx.x / kRowsAtOnce : threadIdx.x % kLanes;
  }

  static STRETTO_DEVICE void sweep_rows(const Bindings<P>& bindings, const Band& band,
                                        float (*row_totals)[kReductionSlots]) {
#pragma unroll 1
    for (int first = 0; first < kBandRows; first += kRowsAtOnce) {
      // Threads past the last row still take part in the block's barriers.
      const int index = first + row_in_block();
      const bool live = index < band.rows;
      Row<P> row(bindings, band.first_row + (live ? index : 0));
      for_each<kConfig.row_passes>([&]<int kPass>() { sweep_row<kPass>(row, band, live); });
      if (live && lane_in_row() == 0) {
        if (blockIdx.y == 0) row.store_row_results();
        if constexpr (kConfig.column_pass) {
          for_each<P::kReductions>([&]<int kIndex>() { row_totals[index][kIndex] = row.reduced(kIndex); });
        }
      }
    }
  }

  template <int kPass>
  static STRETTO_DEVICE void sweep_row(Row<P>& row, const Band& band, bool live) {
    float totals[kReductionSlots];
    for_reductions<Over::Row, kPass>(
        [&]<int kIndex, Combine kCombine>() { totals[kIndex] = identity<kCombine>(); });
    const int end = live ? band.end_position : 0;
#pragma unroll 2
    for (int position = band.first_position + lane_in_row(); position < end; position += kLanes) {
      typename Row<P>::Points points;
      row.evaluate(position, points);
      row.template store_tiles<kPass>(position, points);
      for_reductions<Over::Row, kPass>([&]<int kIndex, Combine kCombine>() {
        totals[kIndex] = combine<kCombine>(
            totals[kIndex], Row<P>::template add_summands<kIndex>(identity<kCombine>(), points));
      });
    }
    for_reductions<Over::Row, kPass>(
        [&]<int kIndex, Combine kCombine>() { row.reduced(kIndex) = combine_row<kCombine>(totals[kIndex]); });
  }

  /// Gives every thread of a row the combination of all their values.
  template <Combine kCombine>
  static STRETTO_DEVICE float combine_row(float value) {
    constexpr int kFirstBit = kConfig.rows_adjacent ? kRowsAtOnce : 1;
    constexpr int kEndBit = kFirstBit * kLanes;
    constexpr int kBlockBit = kFirstBit > abi::kWarpLanes ? kFirstBit : abi::kWarpLanes;
    value = combine_lanes<kCombine, kFirstBit, (kEndBit < kBlockBit ? kEndBit : kBlockBit)>(value);
    if constexpr (kEndBit > kBlockBit) {
      __shared__ float values[abi::kMapThreads];
      values[threadIdx.x] = value;
      __syncthreads();
      const unsigned first = threadIdx.x & ~static_cast<unsigned>(kEndBit - kBlockBit);
      value = values[first];
#pragma unroll
      for (int step = kBlockBit; step < kEndBit; step += kBlockBit) {
        value = combine<kCombine>(value, values[first + step]);
      }
      __syncthreads();
    }
    return value;
  }

  static STRETTO_DEVICE void sweep_columns(const Bindings<P>& bindings, const Band& band,
                                           const float (*row_totals)[kReductionSlots]) {
    constexpr int kPass = kConfig.row_passes;
    constexpr int kColumns = Row<P>::kPositionColumns;
    for (int position = band.first_position + threadIdx.x; position < band.end_position;
         position += abi::kMapThreads) {
      float totals[kReductionSlots][kColumns];
      for_reductions<Over::Column, kPass>([&]<int kIndex, Combine kCombine>() {
#pragma unroll
        for (float& total : totals[kIndex]) total = identity<kCombine>();
      });
#pragma unroll 2
      for (int index = 0; index < band.rows; ++index) {
        Row<P> row(bindings, band.first_row + index);
        for_each<P::kReductions>([&]<int kIndex>() { row.reduced(kIndex) = row_totals[index][kIndex]; });
        typename Row<P>::Points points;
        row.evaluate(position, points);
        row.template store_tiles<kPass>(position, points);
        for_reductions<Over::Column, kPass>([&]<int kIndex, Combine kCombine>() {
#pragma unroll
          for (int i = 0; i < kColumns; ++i) {
            totals[kIndex][i] =
                combine<kCombine>(totals[kIndex][i], points[i % kVector].summand[kIndex][i / kVector]);
          }
        });
      }
      for_reductions<Over::Column, kPass>([&]<int kIndex, Combine>() {
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          bindings.partial(kIndex, Row<P>::first_column(position, i / kVector) + i % kVector, blockIdx.x) =
              totals[kIndex][i];
        }
      });
    }
  }

  template <Over kOver, int kPass, class Body>
  static STRETTO_DEVICE void for_reductions(const Body& body) {
    for_each_reduction<P, kOver>([&]<int kIndex, Combine kCombine>() {
      if constexpr (P::kReduction[kIndex].pass == kPass) body.template operator()<kIndex, kCombine>();
    });
  }
};

}  // namespace stretto::device
