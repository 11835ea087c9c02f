// Quantizing to NVFP4 with a search for each block's scale. Host and device code share this file.
//
// Let e be a row's rounding errors, and L the lower triangular `factor`. The error of the row's products is
// |e L|^2, whose term j depends only on the columns from j on. So a row is rounded from its last column to
// its first, and each value is first moved by what cancels the later columns' part of its term. That is GPTQ.
// Without a factor, L is the identity.
#pragma once

#include "kernels/quantize/abi.hpp"

// On a GPU, an array stays in registers only if the loops over it are unrolled.
#ifdef __CUDACC__
#define STRETTO_UNROLL _Pragma("unroll")
#else
#define STRETTO_UNROLL
#endif

namespace stretto::abi {

constexpr int kSearchThreads = 32;

struct ScaleSearch : QuantizedView {
  /// The scales that are tried, as steps of E4M3 from the one that maps a block's largest value to 6. The
  /// largest ones map it to 4, around which E2M1 is finer.
  static constexpr int kFirstStep = -2;
  static constexpr int kCandidates = 8;

  const float* outer_largest;  // The largest magnitude of each matrix.
  const float* factor;         // Row-major, with a row and a column for each column. It may be null.
  Strided errors;              // With a factor, fp32 scratch memory of the values' shape.

  [[nodiscard]] constexpr int last_block() const { return (columns - 1) / kNvFp4Block * kNvFp4Block; }

  /// Quantizes the block that starts at `corner`. Those to its right must be done. `kLanes` scales are tried
  /// side by side, for a CPU's vector instructions.
  template <class Values, bool kHasFactor, int kLanes>
  constexpr void quantize(Coordinates corner) const {
    const float global_scale = global_scale_for(magnitude_of(outer_largest[corner.matrix]));
    const Block block = block_at<Values, kHasFactor>(corner, global_scale);
    const unsigned scale = best_scale<kHasFactor, kLanes>(block);
    scales.at<unsigned char>(corner.matrix, corner.row, corner.column / kNvFp4Block) = scale;
    if (corner.row == 0 && corner.column == 0) outer.at<float>(corner.matrix, 0, 0) = 1 / global_scale;

    const float size = from_e4m3(scale);
    const Trial<1> chosen = trial<kHasFactor, 1>(block, {size});
    auto* bytes =
        static_cast<unsigned char*>(codes.data) + codes.offset(corner.matrix, corner.row, corner.column) / 2;
    STRETTO_UNROLL
    for (int i = 0; i < kNvFp4Block; ++i) {
      if (i >= block.width) continue;
      if (i % 2 == 0) bytes[i / 2] = to_e2m1(chosen.rounded[i][0]) | to_e2m1(chosen.rounded[i | 1][0]) << 4;
      if constexpr (kHasFactor)
        errors.at<float>(corner.matrix, corner.row, corner.column + i) =
            block.values[i] - chosen.rounded[i][0] * size;
    }
  }

 private:
  /// All is multiplied by the global scale, and is zero past the matrix's last column.
  struct Block {
    float values[kNvFp4Block];
    float owed[kNvFp4Block];  // What the errors of the blocks to its right add to each column's term.
    const float* factor;      // Where the factor's diagonal enters the block.
    int width;
  };

  template <int kLanes>
  struct Trial {
    float rounded[kNvFp4Block][kLanes];  // Values of E2M1.
    float cost[kLanes];
  };

  /// The same as from_e2m1(to_e2m1(value)) for a number, without a branch.
  static constexpr float nearest_e2m1(float value) {
    const auto least = [](int first, int second) { return first < second ? first : second; };
    const int size = least(static_cast<int>(magnitude_of(value)), static_cast<int>(bits_of(kLargestE2M1)));
    const int exponent = -least(-size, -static_cast<int>(bits_of(1.0F))) & static_cast<int>(kInfinityBits);
    // Near this number, fp32 has the spacing that E2M1 has near the value.
    const float large = float_of(exponent + (22 << 23));
    return float_of(bits_of(float_of(size) + large - large) | (bits_of(value) & ~kMagnitudeBits));
  }

  [[nodiscard]] constexpr float factor_at(const Block& block, int row, int column) const {
    if (row >= block.width) return row == column ? 1 : 0;
    return block.factor[static_cast<long long>(row) * columns + column];
  }

  template <class Values, bool kHasFactor>
  [[nodiscard]] constexpr Block block_at(Coordinates corner, float global_scale) const {
    Block block{};
    block.width = columns - corner.column < kNvFp4Block ? columns - corner.column : kNvFp4Block;
    STRETTO_UNROLL
    for (int i = 0; i < kNvFp4Block; ++i) {
      const long long offset = values.offset(corner.matrix, corner.row, corner.column + i);
      if (i < block.width) block.values[i] = Values::load(values.data, values.dtype, offset) * global_scale;
    }
    if constexpr (kHasFactor) {
      block.factor = factor + static_cast<long long>(corner.column) * (columns + 1);
      for (int later = kNvFp4Block; later < columns - corner.column; ++later) {
        const float error = errors.at<float>(corner.matrix, corner.row, corner.column + later);
        const float* shares = block.factor + static_cast<long long>(later) * columns;
        STRETTO_UNROLL
        for (int i = 0; i < kNvFp4Block; ++i) block.owed[i] += error * shares[i];
      }
    }
    return block;
  }

  /// Rounds the block under each of the scales `sizes`.
  template <bool kHasFactor, int kLanes>
  [[nodiscard]] constexpr Trial<kLanes> trial(const Block& block, const float (&sizes)[kLanes]) const {
    Trial<kLanes> result{};
    float missed[kNvFp4Block][kLanes] = {};
    STRETTO_UNROLL
    for (int i = kNvFp4Block - 1; i >= 0; --i) {
      const float weight = kHasFactor ? factor_at(block, i, i) : 1;
      float owed[kLanes] = {};
      STRETTO_UNROLL
      for (int later = i + 1; kHasFactor && later < kNvFp4Block; ++later) {
        const float share = factor_at(block, later, i);
        for (int lane = 0; lane < kLanes; ++lane) owed[lane] += missed[later][lane] * share;
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        const float target =
            kHasFactor ? block.values[i] + (block.owed[i] + owed[lane]) / weight : block.values[i];
        result.rounded[i][lane] = nearest_e2m1(target / sizes[lane]);
        const float value = result.rounded[i][lane] * sizes[lane];
        const float term = (target - value) * weight;
        missed[i][lane] = block.values[i] - value;
        result.cost[lane] += term * term;
      }
    }
    return result;
  }

  template <bool kHasFactor, int kLanes>
  [[nodiscard]] constexpr unsigned best_scale(const Block& block) const {
    static_assert(kCandidates % kLanes == 0);
    unsigned largest = 0;
    STRETTO_UNROLL
    for (int i = 0; i < kNvFp4Block; ++i) {
      const float shift = kHasFactor ? block.owed[i] / factor_at(block, i, i) : 0;
      const unsigned own = magnitude_of(block.values[i] + shift);
      largest = own > largest ? own : largest;
    }
    const unsigned usual = e4m3_for(largest, 1);
    if (usual == kNanE4M3) return usual;

    const auto candidate = [usual](int number) {
      constexpr int kLargest = kNanE4M3 - 1;
      const int code = static_cast<int>(usual) + kFirstStep + number;
      return static_cast<unsigned>(code < 1 ? 1 : (code > kLargest ? kLargest : code));
    };
    unsigned best = usual;
    float least_cost = float_of(kInfinityBits);
    for (int first = 0; first < kCandidates; first += kLanes) {
      float sizes[kLanes] = {};
      for (int lane = 0; lane < kLanes; ++lane) sizes[lane] = from_e4m3(candidate(first + lane));
      const Trial<kLanes> tried = trial<kHasFactor, kLanes>(block, sizes);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (tried.cost[lane] < least_cost) {
          least_cost = tried.cost[lane];
          best = candidate(first + lane);
        }
      }
    }
    return best;
  }
};

}  // namespace stretto::abi
