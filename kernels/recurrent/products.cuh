// Products of whole tiles with wgmma, and of one warp's blocks with mma.
#pragma once

#include "kernels/recurrent/fragments.cuh"

namespace stretto::device::recurrent {

/// Adjacent panels in shared memory as an operand. The sum runs along their rows, or else down their columns.
/// If it `kIsLower`, it is one panel with the layout of LowerBlocks.
template <bool kAlongRows, bool kIsLower = false>
class SharedOperand {
 public:
  STRETTO_DEVICE explicit SharedOperand(const Panel* panels)
      : low_(descriptor_offset(static_cast<int>(shared_address(panels))) | kLeadingOffset << 16) {
    // Otherwise the compiler computes every descriptor before the loop, and spills them.
    asm volatile("" : "+r"(low_));
  }

  /// The descriptor of the `block`-th 16 terms of the sum.
  STRETTO_DEVICE uint64_t descriptor(int block) const {
    constexpr int kRowBytes = kIsLower ? 2 * kBlock : abi::kSwizzleBytes;
    constexpr auto kLayout = kIsLower ? gmma::LayoutType::B32 : gmma::LayoutType::B128;
    constexpr uint64_t kHigh = descriptor_offset(8 * kRowBytes) | static_cast<unsigned>(kLayout) << 30;
    const int along_row = block * 2 * kBlock;
    const int bytes = kAlongRows ? along_row / kRowBytes * kColumnBytes + along_row % kRowBytes
                                 : block * kBlock * kRowBytes;
    return kHigh << 32 | (low_ + descriptor_offset(bytes));
  }

 private:
  /// From one run of columns that the swizzle spans to the next.
  static constexpr int kColumnBytes = kIsLower ? kPanelBytes / kPanelBlocks : kPanelBytes;
  static constexpr unsigned kLeadingOffset = kAlongRows ? 1 : descriptor_offset(kColumnBytes);

  unsigned low_;
};

using AlongRows = SharedOperand<true>;
using DownColumns = SharedOperand<false>;
using AlongLowerRows = SharedOperand<true, true>;
using DownLowerColumns = SharedOperand<false, true>;

template <int kWidth, bool kA, bool kB>
STRETTO_DEVICE void start_block(Accumulator<kWidth>& sum, const SharedOperand<kA>& a,
                                const SharedOperand<kB>& b, int block, bool overwrites) {
  wgmma<kBFloat16, kWidth, kA, kB>(a.descriptor(block), b.descriptor(block), sum.at, overwrites);
}

template <int kWidth, int kDepth, DType kDType, bool kB, bool kIsLower>
STRETTO_DEVICE void start_block(Accumulator<kWidth>& sum, const Operand<kDepth, kDType>& a,
                                const SharedOperand<kB, kIsLower>& b, int block, bool overwrites) {
  wgmma_from_registers<kDType, kWidth, kB>(a.at + 4 * block, b.descriptor(block), sum.at, overwrites);
}

/// Starts adding `a` `b` to `sum`, or overwriting it, as one batch. The sums have `kDepth` terms, of which
/// only the blocks with a bit in `kBlocks` are taken.
template <int kDepth = kPanelSize, unsigned kBlocks = ~0U, int kWidth, class A, class B>
STRETTO_DEVICE void start_adding(Accumulator<kWidth>& sum, A&& a, const B& b, bool overwrites = false) {
  if constexpr (requires { a.fence(); }) a.fence();
  sum.fence();
  wgmma_begin();
#pragma unroll
  for (int block = 0; block < kDepth / kBlock; ++block) {
    if ((kBlocks >> block & 1) != 0)
      start_block(sum, a, b, block, overwrites && (kBlocks & ((1U << block) - 1)) == 0);
  }
  wgmma_commit();
}

template <int kDepth = kPanelSize, unsigned kBlocks = ~0U, int kWidth, class A, class B>
STRETTO_DEVICE void start_product(Accumulator<kWidth>& product, A&& a, const B& b) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  // If these values are undefined, such compilers wait for each wgmma before they start the next.
  product.clear();
#endif
  start_adding<kDepth, kBlocks>(product, a, b, true);
}

/// Waits until at most `kPending` batches are running. `registers` are those of the batches that then end.
template <int kPending = 0, class... Registers>
STRETTO_DEVICE void finish(Registers&... registers) {
  wgmma_wait<kPending>();
  (registers.fence(), ...);
}

/// Adds a product of 16 x 16 and 16 x 8, whose first eight rows go to `upper`.
template <DType kDType>
STRETTO_DEVICE void add_warp_product(float2& upper, float2& lower, uint4 a, unsigned b_first,
                                     unsigned b_second) {
#define STRETTO_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)           \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second))
  if constexpr (kDType == kBFloat16) {
    STRETTO_MMA("bf16");
  } else {
    STRETTO_MMA("f16");
  }
#undef STRETTO_MMA
}

/// Adds `a` `b`ᵀ to the four pairs of a block.
STRETTO_DEVICE void add_block_product(float2 (&sum)[4], const Block& a, const Block& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    add_warp_product<kBFloat16>(sum[2 * half], sum[2 * half + 1], {a.at[0], a.at[1], a.at[2], a.at[3]},
                                b.at[half], b.at[half + 2]);
}

}  // namespace stretto::device::recurrent
