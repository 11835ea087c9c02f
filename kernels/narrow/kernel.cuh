// The narrow GEMM: a few rows times 16-bit or FP8 weights, where the time goes into reading the weights once.
//
// Each block takes one tile, which is so narrow that every SM gets one. K is never divided. So a result is
// the same chain of wgmmas as in kernels/gemm/, and has the same bits.
#pragma once

#include "kernels/narrow/epilogue.cuh"
#include "kernels/narrow/loaders.cuh"
#include "kernels/narrow/multiply.cuh"

namespace stretto::device::narrow {

template <class P>
class Kernel {
  using L = Layout<P>;

 public:
  static STRETTO_DEVICE void run(const typename L::Maps& maps, const Bindings<P>& bindings,
                                 const Shape& shape, const typename L::Fp8Operands& fp8_operands) {
    release_next_kernel();
    const int warp = uniform_warp_index();
    init_barriers(shape);
    __syncwarp();
    kConfig.cluster > 1 ? cute::cluster_sync() : __syncthreads();

    const int loader = warp - kConsumerWarps;
    if (loader < 0) return consume(bindings, shape, warp);
    const Loaders<P> loaders(maps, shape);
    if (loader == kWeightsWarp && cute::elect_one_sync()) loaders.load_weights();
    if (loader == kTokensWarp && cute::elect_one_sync()) loaders.load_tokens();
    if (loader == kOperandsWarp) {
      wait_for_earlier_kernels();
      Operands<P>::load_all(bindings, shape);
    }
    if constexpr (kConfig.is_scaled()) {
      if (loader == kScalesWarp) loaders.load_scales(fp8_operands);
    }
  }

 private:
  static constexpr Config kConfig = P::kNarrow;
  static constexpr int kConsumerWarps = kConfig.consumer_warps();
  /// Two threads announce their TMA loads, and each lane its copies of scales.
  static constexpr int kFillers = 2 + (kConfig.is_scaled() ? abi::kWarpLanes : 0);

  static STRETTO_DEVICE void init_barriers(const Shape& shape) {
    const typename L::Stage stage{static_cast<int>(threadIdx.x)};
    if (stage.index < shape.stages) {
      stage.full().init(kFillers);
      stage.empty().init(kConsumerWarps);
    }
    if (threadIdx.x == 0) operands_ready().init(abi::kWarpLanes);
    Chains<P>::init_barriers();
    publish_barriers();
  }

  static STRETTO_DEVICE void consume(const Bindings<P>& bindings, const Shape& shape, int warp) {
    Epilogue<P> epilogue(bindings, shape, warp);
    typename L::Accumulators accumulators = {};
    wait_for_earlier_kernels();
    Multiply<P>::run(shape, warp, accumulators);
    epilogue.run(accumulators);
  }
};

}  // namespace stretto::device::narrow
