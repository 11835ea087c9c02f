// Fills a stage. TMA brings the codes. The scales' rows need not be aligned for it and the tokens may be
// gathered, so those come by cp.async. What lies past K becomes zeros.
#pragma once

#include "kernels/few_rows/layout.cuh"

namespace stretto::device::few_rows {

template <class P>
class Loader {
  using L = Layout<P>;

 public:
  STRETTO_DEVICE Loader(const Problem& problem, Tokens tokens, int first_step, int warp)
      : problem_(problem), tokens_(tokens), warp_(warp), depth_(first_step * kDepth) {
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      scales_[i] = scales_of(problem, own_column() + i * kColumnsAtOnce, tokens.group) +
                   first_step * kScaleBytes + own_slice() * kSliceScales;
    }
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      const int row = tokens.first + min(warp + i * kLoaderWarps, tokens.count - 1);
      const abi::Index source = problem.sources == nullptr ? row : problem.sources[row];
      rows_[i] = problem.a + source * problem.a_pitch + (abi::Index{depth_} + own_depth()) * kElementBytes;
    }
  }

  /// Starts on the way into L2 what the first stages will hold. That is safe while an earlier kernel writes
  /// it.
  static STRETTO_DEVICE void prefetch(const Problem& problem, int first_step, int end_step) {
    const int band = static_cast<int>(threadIdx.x % kConfig.bands);
    const int step = first_step + static_cast<int>(threadIdx.x / kConfig.bands);
    if (step < min(end_step, first_step + kConfig.stages)) {
      cute::SM90_TMA_LOAD_2D::PREFETCH::copy(codes_of(problem, band), step * abi::kSwizzleBytes,
                                             L::weights_row_of(band * L::kBandColumns));
    }
    if (kConfig.has_only_maps && threadIdx.x == 64) {
      asm volatile("prefetch.tensormap [%0];" ::"l"(&problem.a_map));
      for (int i = 0; i < P::kAccumulators; ++i)
        asm volatile("prefetch.tensormap [%0];" ::"l"(&problem.weights[i].scales_map));
    }
    if (threadIdx.x < L::kColumns && first_step < end_step) {
      const auto column = static_cast<int>(threadIdx.x);
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(scales_of(problem, column, 0) + first_step * kScaleBytes));
    }
  }

  /// Each call takes the next step of K.
  STRETTO_DEVICE void load(int stage) {
    if constexpr (kConfig.has_only_maps) {
      load_codes(stage);
      constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
      uint64_t* full = L::stage_full(stage).for_tma();
      for (int band = 0; band < kConfig.bands; ++band)
        cute::SM90_TMA_LOAD_2D::copy(&problem_.weights[L::accumulator_of(band * L::kBandColumns)].scales_map,
                                     full, kHint, L::scales(stage) + band * L::kBandColumns * kScaleBytes,
                                     depth_ / 16, L::weights_row_of(band * L::kBandColumns));
      for (int slice = 0; slice < kSlices; ++slice)
        cute::SM90_TMA_LOAD_2D::copy(&problem_.a_map, full, kHint, L::tokens(stage) + slice * kSliceBytes,
                                     depth_ + slice * kSliceDepth, tokens_.first);
      depth_ += kDepth;
      return;
    }
    if (warp_ == kLoaderWarps - 1 && cute::elect_one_sync()) load_codes(stage);
    const int left = problem_.depth - depth_;

    const uint32_t scales = scales_target_ + stage * L::kColumns * kScaleBytes;
#pragma unroll
    for (int i = 0; i < kScaleCopies; ++i) {
      if ((i + 1) * kColumnsAtOnce <= L::kColumns || own_column() + i * kColumnsAtOnce < L::kColumns)
        copy<kSliceScales>(scales + i * kColumnsAtOnce * kScaleBytes, scales_[i],
                           own_slice() * kSliceDepth >= left);
      scales_[i] += kScaleBytes;
    }

    const uint32_t tokens = tokens_target_ + stage * kTokenBytes;
#pragma unroll
    for (int i = 0; i < kTokenCopies; ++i) {
      if (warp_ + i * kLoaderWarps < tokens_.count)
        copy<kChunkBytes>(
            (tokens ^ i % 2 * kLoaderWarps * kChunkBytes) + i * kLoaderWarps * abi::kSwizzleBytes, rows_[i],
            own_depth() >= left);
      rows_[i] += kDepth * kElementBytes;
    }
    L::stage_full(stage).arrive_after_copies();
    depth_ += kDepth;
  }

 private:
  static constexpr Config kConfig = P::kFewRows;
  static constexpr int kElementBytes = size_of(kConfig.dtype);
  static constexpr int kChunkBytes = 16;
  static constexpr int kSliceScales = kScaleBytes / kSlices;
  static constexpr int kColumnsAtOnce = kLoaderWarps * abi::kWarpLanes / kSlices;
  static constexpr int kScaleCopies = abi::ceil_div(L::kColumns, kColumnsAtOnce);
  static constexpr int kTokenCopies = kTokens / kLoaderWarps;

  static STRETTO_DEVICE int own_slice() { return static_cast<int>(threadIdx.x % kSlices); }
  static STRETTO_DEVICE int own_column() { return static_cast<int>(threadIdx.x / kSlices); }
  static STRETTO_DEVICE int own_depth() {
    return static_cast<int>(threadIdx.x % abi::kWarpLanes) * kChunkBytes / kElementBytes;
  }

  template <int kBytes>
  static STRETTO_DEVICE void copy(uint32_t target, const void* source, bool gives_zeros) {
    if constexpr (kBytes == kChunkBytes) {
      asm volatile(
          "{\n.reg .pred zeros;\nsetp.ne.u32 zeros, %2, 0;\ncp.async.cg.shared.global [%0], [%1], 16, "
          "zeros;\n}" ::"r"(target),
          "l"(source), "r"(int{gives_zeros})
          : "memory");
    } else {
      asm volatile(
          "{\n.reg .pred zeros;\nsetp.ne.u32 zeros, %2, 0;\ncp.async.ca.shared.global.L2::128B [%0], [%1], "
          "4, zeros;\n}" ::"r"(target),
          "l"(source), "r"(int{gives_zeros})
          : "memory");
    }
  }

  static STRETTO_DEVICE const abi::TensorMap* codes_of(const Problem& problem, int band) {
    return &problem.weights[L::accumulator_of(band * L::kBandColumns)].codes;
  }

  /// Columns past the end take the last one's, and are not stored.
  static STRETTO_DEVICE const unsigned char* scales_of(const Problem& problem, int column, int group) {
    const Weights& weights = problem.weights[L::accumulator_of(min(column, L::kColumns - 1))];
    return weights.scales + group * weights.scale_matrix_stride +
           min(L::weights_row_of(column), problem.columns - 1) * weights.scale_pitch;
  }

  STRETTO_DEVICE void load_codes(int stage) const {
    constexpr auto kHint =
        static_cast<uint64_t>((kConfig.flags & 8) != 0 ? cute::TMA::CacheHintSm90::EVICT_FIRST
                                                       : cute::TMA::CacheHintSm90::EVICT_NORMAL);
    Barrier& full = L::stage_full(stage);
    full.arrive_expecting(kConfig.has_only_maps ? L::kStageBytes : L::kCodeBytes);
#pragma unroll
    for (int band = 0; band < kConfig.bands; ++band) {
      const auto copy = [&](const auto&... group) {
        cute::SM90_TMA_LOAD::copy(codes_of(problem_, band), full.for_tma(), kHint,
                                  L::codes(stage) + band * L::kBandColumns * abi::kSwizzleBytes, depth_ / 2,
                                  L::weights_row_of(band * L::kBandColumns), group...);
      };
      if constexpr (kConfig.is_grouped) {
        copy(tokens_.group);
      } else {
        copy();
      }
    }
  }

  const Problem& problem_;
  Tokens tokens_;
  int warp_;
  int depth_;
  uint32_t scales_target_ = cute::cast_smem_ptr_to_uint(L::scales(0)) + threadIdx.x * kSliceScales;
  uint32_t tokens_target_ = cute::cast_smem_ptr_to_uint(L::tokens(0)) +
                            own_depth() / kSliceDepth * kSliceBytes + warp_ * abi::kSwizzleBytes +
                            (threadIdx.x % 8 ^ warp_) * kChunkBytes;
  const unsigned char* scales_[kScaleCopies];
  const char* rows_[kTokenCopies];
};

}  // namespace stretto::device::few_rows
