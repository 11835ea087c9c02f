// Fills the narrow GEMM's stages. The weights have a thread of their own, so that they can arrive
// while the kernel that computes the tokens is still running.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/narrow/operands.cuh"
#include "kernels/sm90/tma.cuh"

namespace stretto::device::narrow {

template <class P>
class Loaders {
  using L = Layout<P>;
  using Stage = typename L::Stage;

 public:
  STRETTO_DEVICE Loaders(const typename L::Maps& maps, const Shape& shape)
      : maps_(maps), shape_(shape), layout_(shape) {}

  STRETTO_DEVICE void load_tokens() const {
    for (int term = 0; term < kConfig.terms; ++term) prefetch_tensor_map(maps_.at[term * L::kMapsPerTerm]);
    wait_for_earlier_kernels();
    fill_stages([&](Stage stage, int term, int block, int depth) {
      stage.full().arrive_expecting(depth * kConfig.rows * abi::kSwizzleBytes);
      tma_load(maps_.at[term * L::kMapsPerTerm], stage.full(), stage.tokens(),
               depth > 1 ? 0 : block * kBlockK, layout_.first_row, depth > 1 ? block : 0);
    });
  }

  STRETTO_DEVICE void load_weights() const {
    Box boxes[kBoxes];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) boxes[box] = locate(box);
    // Also fetching later stages into L2 meanwhile measured no faster.
    if (!shape_.has_settled_weights) wait_for_earlier_kernels();
    // The weights are read once, and would push the activations and the kernels' own code out of L2.
    const bool evicts_first = shape_.rows <= abi::kTileRows;
    fill_stages([&](Stage stage, int term, int block, int depth) {
      stage.full().arrive_expecting(depth * L::kWidth * abi::kSwizzleBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const abi::TensorMap& map = maps_.at[term * L::kMapsPerTerm + boxes[box].map];
        char* target = stage.weights() + box * kConfig.box * abi::kSwizzleBytes * depth;
        at(boxes[box], block, depth, [&](auto... where) {
          evicts_first ? tma_load<1, CacheHint::EvictFirst>(map, stage.full(), target, where...)
                       : tma_load(map, stage.full(), target, where...);
        });
      }
    });
  }

  /// A whole warp calls this. Places outside a matrix get a scale of zero, as TMA fills their codes with
  /// zeros.
  STRETTO_DEVICE void load_scales(const typename L::Fp8Operands& operands) const {
    static_assert(kBoxes <= abi::kWarpLanes);
    const int lane = static_cast<int>(threadIdx.x % abi::kWarpLanes);
    const Box box = locate(min(lane, kBoxes - 1));
    wait_for_earlier_kernels();
    fill_stages([&](Stage stage, int term, int first_block, int depth) {
      const abi::Fp8Operand* of_term = &operands.at[term * L::kMapsPerTerm];
      const abi::Fp8Operand& weights = of_term[box.map];
#pragma unroll 1
      for (int block = first_block; block < first_block + depth; ++block) {
        float* target = stage.scales() + (block - first_block) * L::kBlockScales;
        const bool exists = block < shape_.terms[term].blocks;
        if (lane < kBoxes) {
          copy_scale(target + lane, weights, block, box.row / abi::kFp8Block * weights.scale_row_stride,
                     exists && box.row < weights.rows);
        }
        for (int row = lane; row < kConfig.rows; row += abi::kWarpLanes) {
          copy_scale(target + kBoxes + row, of_term[0], block, layout_.first_row + row,
                     exists && layout_.first_row + row < shape_.rows);
        }
      }
      stage.full().arrive_after_copies();
    });
    wait_for_own_copies();
  }

 private:
  static constexpr Config kConfig = P::kNarrow;
  static constexpr int kBoxes = L::kBoxes;
  static constexpr int kBlockK = kConfig.block_k();

  /// The tensor map within a term, and the row of that matrix at which a box starts.
  struct Box {
    int map;
    int row;
  };

  [[nodiscard]] STRETTO_DEVICE Box locate(int box) const {
    const int part = box * kConfig.box / kConfig.positions;
    const int column = layout_.column_of(box * kConfig.box % kConfig.positions, part % P::kSides);
    int segment = 0;
#pragma unroll
    for (int next = 1; next < kConfig.segments; ++next)
      segment += column >= shape_.segment_start[next] ? 1 : 0;
    return {1 + part / P::kSides * kConfig.segments + segment, column - shape_.segment_start[segment]};
  }

  static STRETTO_DEVICE void copy_scale(float* target, const abi::Fp8Operand& from, int block, int place,
                                        bool exists) {
    const float* source =
        static_cast<const float*>(from.scales) + (exists ? block * from.scale_block_stride + place : 0);
    start_copy<sizeof(float)>(target, source, exists ? sizeof(float) : 0);
  }

  /// Calls `use` with the coordinates of a box of weights.
  template <class Use>
  static STRETTO_DEVICE void at(Box box, int block, int depth, const Use& use) {
    const bool is_deep = depth > 1;
    use(is_deep ? 0 : block * kBlockK, is_deep ? 0 : box.row, is_deep ? block : 0,
        is_deep ? box.row / kOctet : 0);
  }

  /// Calls `fill(stage, term, block, depth)` for each stage, once it is free.
  template <class Fill>
  STRETTO_DEVICE void fill_stages(const Fill& fill) const {
    // A fresh barrier counts as having passed parity 1, so the first lap does not wait.
    Stage stage{.parity = 1};
#pragma unroll 1
    for (int term = 0; term < kConfig.terms; ++term) {
      const auto [blocks, depth] = shape_.terms[term];
#pragma unroll 1
      for (int block = 0; block < blocks; block += depth, stage.step(shape_)) {
        stage.empty().wait(stage.parity);
        fill(stage, term, block, depth);
      }
    }
  }

  const typename L::Maps& maps_;
  const Shape& shape_;
  const L layout_;
};

}  // namespace stretto::device::narrow
