// Writes an epilogue's results in FP8 with their scales, ready to be the next GEMM's operands.
//
// A scale is known only once its whole block is. So results wait in registers, in bf16, until 128 columns are
// complete, and then pass through shared memory one after another. That memory is the tile's last stage,
// which the consumers keep until they are done, so the mainloop loses no room.
#pragma once

#include "kernels/gemm/piece.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/quantized/staged_tile.cuh"

namespace stretto::device {

template <class P>
constexpr bool quantizes_any(int end = P::kResults) {
  return end > 0 && (P::kResult[end - 1].quantized_across || P::kResult[end - 1].quantized_down ||
                     quantizes_any<P>(end - 1));
}

template <class P>
class QuantizingStore {
  using L = Layout<P>;
  using Staged = StagedTile<DType::BFloat16>;

 public:
  static constexpr bool kIsUsed = quantizes_any<P>();

  STRETTO_DEVICE QuantizingStore(const typename L::AllLines& lines, char* stage, int warp)
      : lines_(lines), staged_(stage, warp), first_row_(warp * abi::kWarpRows) {}

  /// `column` is where the square starts in the tile.
  template <int kIndex>
  STRETTO_DEVICE void hold(int column, const Fragment& fragment) {
    if constexpr (kIsUsed) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        held_[kIndex][column % Staged::kSize / Fragment::kWidth][pair] =
            pack<DType::BFloat16>(fragment.at[2 * pair], fragment.at[2 * pair + 1]);
      }
    }
  }

  /// `corner` is the warp's first row and the tile's first column, in a problem of the given size.
  STRETTO_DEVICE void end_step(int step, Tile corner, int rows, int columns) {
    const int end = (step + 1) * P::kGemm.piece_width;
    if (end % Staged::kSize != 0) return;
    const abi::Place place{0, corner.row - first_row_, corner.column + end - Staged::kSize};
    for_each<P::kResults>([&]<int kIndex>() {
      constexpr abi::Access kAccess = P::kResult[kIndex];
      if constexpr (kAccess.quantized_across || kAccess.quantized_down) {
        clear_past_edge(held_[kIndex], rows - corner.row, columns - place.column);
        stage(held_[kIndex]);
        const abi::Lines* copies = &lines_.at[L::kOperandLines + 2 * kIndex];
        if constexpr (kAccess.quantized_across) staged_.encode_lines<DType::Fp8, false>(copies[0], place);
        if constexpr (kAccess.quantized_down) staged_.encode_lines<DType::Fp8, true>(copies[1], place);
      }
    });
  }

 private:
  static constexpr int kSquares = Staged::kSize / Fragment::kWidth;
  using Held = unsigned[kSquares][4];
  static_assert(!kIsUsed || L::kStageBytes >= Staged::kBytes);

  /// What a program makes of the padding must stay out of the scales.
  static STRETTO_DEVICE void clear_past_edge(Held& held, int rows_left, int columns_left) {
    if (rows_left >= abi::kWarpRows && columns_left >= Staged::kSize) return;
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int left = columns_left - Fragment::lane_column() - square * Fragment::kWidth -
                         Fragment::column_step(2 * pair);
        const bool is_inside = left > 0 && Fragment::lane_row() + 8 * Fragment::half(2 * pair) < rows_left;
        held[square][pair] &= is_inside ? (left > 1 ? ~0U : 0xffffU) : 0;
      }
    }
  }

  STRETTO_DEVICE void stage(const Held& held) const {
    // Other warps may still be reading the last result, or the operands.
    arrive_and_wait(GroupBarrier::Staged, 0, kBothGroups);
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      uint4& target = staged_.chunk(first_row_ + Fragment::lane() % 16, 2 * square + Fragment::lane() / 16);
      cute::SM90_U32x4_STSM_N::copy(held[square][0], held[square][1], held[square][2], held[square][3],
                                    reinterpret_cast<cute::uint128_t&>(target));
    }
    arrive_and_wait(GroupBarrier::Staged, 0, kBothGroups);
  }

  const typename L::AllLines& lines_;
  Staged staged_;
  int first_row_;
  Held held_[abi::at_least_one(P::kResults)];  // Those of other results cost nothing.
};

}  // namespace stretto::device
