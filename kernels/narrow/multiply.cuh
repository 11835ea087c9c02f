// The narrow GEMM's mainloop. It has the arithmetic of kernels/gemm/multiply.cuh, or with FP8 operands that
// of kernels/gemm/scaled_multiply.cuh.
#pragma once

#include "kernels/narrow/layout.cuh"
#include "kernels/sm90/fragment.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace stretto::device::narrow {

/// `P::wgmma(a, b, sums, adds)` starts the product of two descriptors, in the tile's width.
template <class P>
class Multiply {
  using L = Layout<P>;
  using Stage = typename L::Stage;
  using Accumulators = typename L::Accumulators;

 public:
  /// The accumulators must be zero.
  static STRETTO_DEVICE void run(const Shape& shape, int warp, Accumulators& accumulators) {
    Stage stage;
    int previous = -1;
    // The last stage of a term may reach past K. TMA fills that part with zeros, which change no sum.
    const auto sweep = [&]<int kDepth>(int blocks) {
#pragma unroll 1
      for (; blocks > 0; blocks -= kDepth, stage.step(shape)) {
        const Descriptors<kDepth> operands(stage, warp / 4);
        stage.full().wait(stage.parity);
        if constexpr (kConfig.is_scaled()) {
          add_scaled(operands, stage.scales(), warp, accumulators);
          __syncwarp();
          if (Fragment::lane() == 0) stage.empty().arrive();
        } else {
          wgmma_begin();
#pragma unroll
          for (int block = 0; block < kDepth; ++block) operands.start(block, accumulators, true);
          wgmma_commit();
          wgmma_wait<1>();
          if (previous >= 0 && Fragment::lane() == 0) Stage{previous}.empty().arrive();
          previous = stage.index;
        }
      }
    };
    fence(accumulators);
#pragma unroll 1
    for (int term = 0; term < kConfig.terms; ++term) {
      const auto [blocks, depth] = shape.terms[term];
      if (kConfig.depth > 1 && (kConfig.terms == 1 || depth > 1)) {
        sweep.template operator()<kConfig.depth>(blocks);
      } else {
        sweep.template operator()<1>(blocks);
      }
    }
    wgmma_wait<0>();
    fence(accumulators);
  }

 private:
  static constexpr Config kConfig = P::kNarrow;

  template <int kDepth>
  class Descriptors {
   public:
    STRETTO_DEVICE Descriptors(Stage stage, int group)
        : tokens_(wgmma_descriptor<true>(stage.tokens() + group * kPanelBytes)),
          weights_(wgmma_descriptor<true>(stage.weights())) {
      weights_.bitfield.stride_byte_offset_ = descriptor_offset(kDepth * kOctetBytes);
    }

    /// Starts the wgmmas of one K block.
    STRETTO_DEVICE void start(int block, Accumulators& sums, bool adds) const {
      constexpr int kWgmmaBytes = 32;
#pragma unroll
      for (int k = 0; k < abi::kSwizzleBytes; k += kWgmmaBytes) {
        P::wgmma(tokens_ + descriptor_offset(block * kConfig.rows * abi::kSwizzleBytes + k),
                 weights_.desc_ + descriptor_offset(block * kOctetBytes + k), sums, adds || k > 0);
      }
    }

   private:
    uint64_t tokens_;
    cute::GmmaDescriptor weights_;
  };

  /// The compiler does not unroll the loop of `fence_accumulators` here, which would put them in local
  /// memory.
  static STRETTO_DEVICE void fence(Accumulators& accumulators) {
#pragma unroll
    for (int i = 0; i < L::kWidth / 2; ++i) cute::warpgroup_fence_operand(accumulators[i]);
  }

  /// Each K block is summed from zero. As many are in flight at once as there are registers for.
  template <int kDepth>
  static STRETTO_DEVICE void add_scaled(const Descriptors<kDepth>& operands, const float* scales, int warp,
                                        Accumulators& totals) {
    constexpr int kFitting = L::kWidth <= 16 ? 8 : (L::kWidth <= 32 ? 4 : (L::kWidth <= 64 ? 2 : 1));
    constexpr int kAtOnce = kDepth < kFitting ? kDepth : kFitting;
    const int row = warp * abi::kWarpRows + Fragment::lane_row();
#pragma unroll
    for (int first = 0; first < kDepth; first += kAtOnce) {
      Accumulators sums[kAtOnce];
      wgmma_begin();
#pragma unroll
      for (int block = 0; block < kAtOnce; ++block) operands.start(first + block, sums[block], false);
      wgmma_commit();
      wgmma_wait<0>();
#pragma unroll
      for (int block = 0; block < kAtOnce; ++block) {
        fence(sums[block]);
        const float* of_boxes = scales + (first + block) * L::kBlockScales;
        const float* of_rows = of_boxes + L::kBoxes + row;
#pragma unroll
        for (int i = 0; i < L::kWidth / 2; ++i) {
          const float scale = of_rows[kOctet * Fragment::half(i)] * of_boxes[i / 4 * kOctet / kConfig.box];
          totals[i] = fmaf(sums[block][i], scale, totals[i]);
        }
      }
    }
  }
};

}  // namespace stretto::device::narrow
