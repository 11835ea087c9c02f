// Runs a map kernel's program with a whole block on each row, and gives the bits of kernels/map/kernel.cuh.
//
// That kernel has few threads on a row, each of which walks many positions. With few rows, this takes many
// latencies. Here all positions are evaluated at once, and only their summands are combined in that order.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/row.cuh"
#include "kernels/map/abi.hpp"
#include "kernels/sm90/warp_group.cuh"

namespace stretto::device {

/// Shared memory has a summand for each reduction and position.
template <class P>
class BlockMapKernel {
  static constexpr abi::MapConfig kConfig = P::kMap;
  using OwnRow = Row<P, kConfig.vector, 0>;

 public:
  static STRETTO_DEVICE void run(const Bindings<P>& bindings, const abi::MapShape& shape) {
    release_next_kernel();
    const int positions = shape.columns / OwnRow::kPositionColumns;
    prefetch_columns(bindings, positions);
    wait_for_earlier_kernels();
    OwnRow row(bindings, static_cast<int>(blockIdx.x));
    for_each<kConfig.row_passes>([&]<int kPass>() { sweep<kPass>(row, positions); });
    if (threadIdx.x == 0) row.store_row_results();
  }

 private:
  static constexpr int kLanes = kConfig.lanes;
  /// The lanes that the map kernel combines by shuffles. It then takes such groups from left to right.
  static constexpr int kShuffled =
      kConfig.rows_adjacent ? 1 : (kLanes < abi::kWarpLanes ? kLanes : abi::kWarpLanes);
  static_assert(!kConfig.rows_adjacent || kConfig.rows_at_once() >= abi::kWarpLanes);

  /// A gain was last read a whole step ago, and so is no longer in L2.
  static STRETTO_DEVICE void prefetch_columns(const Bindings<P>& bindings, int positions) {
    for_each<P::kOperands>([&]<int kIndex>() {
      constexpr abi::Access kAccess = P::kOperand[kIndex];
      if constexpr (kAccess.extent == Extent::PerColumn && !kAccess.repeats_columns && !kAccess.indexed) {
        const abi::Binding& binding = bindings.operand(kIndex);
        const long long step = kConfig.vector * binding.column_stride * size_of(kAccess.dtype);
        for (int position = static_cast<int>(threadIdx.x); position < positions;
             position += static_cast<int>(blockDim.x))
          asm volatile(
              "prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(binding.data) + position * step));
      }
    });
  }

  template <int kPass, class Body>
  static STRETTO_DEVICE void for_pass(const Body& body) {
    for_each_reduction<P, Over::Row>([&]<int kIndex, Combine kCombine>() {
      if constexpr (P::kReduction[kIndex].pass == kPass) body.template operator()<kIndex, kCombine>();
    });
  }

  template <int kPass>
  static STRETTO_DEVICE void sweep(OwnRow& row, int positions) {
    auto* const summands = reinterpret_cast<float*>(dynamic_shared_memory());
    __shared__ float totals[abi::at_least_one(P::kReductions)][kLanes / kShuffled];
    const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
    for (int position = thread; position < positions; position += static_cast<int>(blockDim.x)) {
      typename OwnRow::Points points;
      row.evaluate(position, points);
      row.template store_tiles<kPass>(position, points);
      for_pass<kPass>([&]<int kIndex, Combine kCombine>() {
        summands[kIndex * positions + position] =
            OwnRow::template add_summands<kIndex>(identity<kCombine>(), points);
      });
    }
    bool reduces = false;
    for_pass<kPass>([&]<int, Combine>() { reduces = true; });
    if (!reduces) return;

    __syncthreads();
    // Each reduction has whole warps of its own, as far as the block has enough.
    constexpr int kThreadsEach = kLanes < abi::kWarpLanes ? abi::kWarpLanes : kLanes;
    const int lane = thread % kThreadsEach;
    for_pass<kPass>([&]<int kIndex, Combine kCombine>() {
      if (thread / kThreadsEach != kIndex % (abi::kMapThreads / kThreadsEach)) return;
      float total = identity<kCombine>();
#pragma unroll 8
      for (int position = lane; position < (lane < kLanes ? positions : 0); position += kLanes)
        total = combine<kCombine>(total, summands[kIndex * positions + position]);
      total = combine_lanes<kCombine, 1, kShuffled>(total);
      if (lane < kLanes && lane % kShuffled == 0) totals[kIndex][lane / kShuffled] = total;
    });
    __syncthreads();
    for_pass<kPass>([&]<int kIndex, Combine kCombine>() {
      float total = totals[kIndex][0];
#pragma unroll
      for (int group = 1; group < kLanes / kShuffled; ++group)
        total = combine<kCombine>(total, totals[kIndex][group]);
      row.reduced(kIndex) = total;
    });
  }
};

}  // namespace stretto::device
