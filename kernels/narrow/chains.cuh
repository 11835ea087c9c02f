// The narrow GEMM's reductions over a head or a row, in the order of the training GEMM's.
//
// There a thread combines its values of a head or a tile from left to right, and then the four lanes of a row
// are combined. Here the blocks of a cluster may share those columns, and the same thread of each then holds
// a stretch of the chain. So they send their summands to each block that needs the total, which follows all
// of it.
#pragma once

#include "kernels/narrow/layout.cuh"
#include "kernels/sm90/fragment.cuh"

namespace stretto::device::narrow {

/// A float2 has a value for each of the thread's two rows.
template <class P>
class Chains {
  static constexpr Config kConfig = P::kNarrow;

 public:
  /// The whole block calls this, before the cluster first meets.
  static STRETTO_DEVICE void init_barriers() {
    if (static_cast<int>(threadIdx.x) >= P::kReductions * kInboxes) return;
    inbox_full(threadIdx.x).init(1);
    inbox_full(threadIdx.x).arrive_expecting(kInboxBytes);
  }

  STRETTO_DEVICE explicit Chains(int warp) : warp_(warp) {}

  /// Whether this block gets the warp's totals. The blocks of a cluster take the warps' row sums in turn.
  [[nodiscard]] STRETTO_DEVICE bool gets_totals() const {
    return kConfig.shares_head || warp_ % kConfig.cluster == Layout<P>::rank();
  }

  template <int kIndex>
  STRETTO_DEVICE void start() {
    constexpr Combine kCombine = P::kReduction[kIndex].combine;
    totals_[kIndex] = {identity<kCombine>(), identity<kCombine>()};
  }

  /// Takes the thread's next summands: those of two columns in its first row, and then in its second. `link`
  /// counts the calls.
  template <int kIndex>
  STRETTO_DEVICE void add(int link, float4 summands) {
    if constexpr (kConfig.cluster == 1) {
      extend<kIndex>(summands);
    } else if constexpr (kConfig.shares_head) {
#pragma unroll
      for (int rank = 0; rank < kConfig.cluster; ++rank) send(rank, inbox_of(kIndex), link, summands);
    } else {
      send(warp_ % kConfig.cluster, inbox_of(kIndex), link, summands);
    }
  }

  /// A block that gets totals must call this, because it may not end while summands are on their way to it.
  template <int kIndex>
  STRETTO_DEVICE float2 finish() {
    constexpr Combine kCombine = P::kReduction[kIndex].combine;
    if constexpr (kConfig.cluster > 1) {
      inbox_full(inbox_of(kIndex)).wait(0);
#pragma unroll 8
      for (int link = 0; link < kConfig.cluster * kLinks; ++link)
        extend<kIndex>(*place_of(inbox_of(kIndex), link));
    }
    return {combine_lanes<kCombine, 1, 4>(totals_[kIndex].x),
            combine_lanes<kCombine, 1, 4>(totals_[kIndex].y)};
  }

 private:
  static constexpr int kLinks = kConfig.octets();
  static constexpr int kInboxes = kConfig.inboxes_of_reduction();
  static constexpr int kInboxBytes = kConfig.inbox_bytes();
  static constexpr int kInboxesOffset = kConfig.inboxes_offset();

  [[nodiscard]] STRETTO_DEVICE int inbox_of(int reduction) const {
    return reduction * kInboxes + (kConfig.shares_head ? warp_ : warp_ / kConfig.cluster);
  }
  static STRETTO_DEVICE float4* place_of(int inbox, int link) {
    return reinterpret_cast<float4*>(dynamic_shared_memory() + kInboxesOffset + inbox * kInboxBytes) +
           link * abi::kWarpLanes + Fragment::lane();
  }

  static STRETTO_DEVICE void send(int rank, int inbox, int link, float4 summands) {
    const auto remote = [&](const void* own) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), rank);
    };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::
            "r"(remote(place_of(inbox, Layout<P>::rank() * kLinks + link))),
        "r"(remote(&inbox_full(inbox))), "f"(summands.x), "f"(summands.y), "f"(summands.z), "f"(summands.w));
  }

  template <int kIndex>
  STRETTO_DEVICE void extend(float4 summands) {
    constexpr Combine kCombine = P::kReduction[kIndex].combine;
    float2& total = totals_[kIndex];
    total = {combine<kCombine>(combine<kCombine>(total.x, summands.x), summands.y),
             combine<kCombine>(combine<kCombine>(total.y, summands.z), summands.w)};
  }

  int warp_;
  float2 totals_[abi::at_least_one(P::kReductions)];
};

}  // namespace stretto::device::narrow
