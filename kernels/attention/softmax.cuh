// The online softmax of the forward pass, for the two rows that a thread has a share of.
//
// Every rounding is written out, so that a row gets the same bits from each copy of this code in a kernel.
#pragma once

#include "kernels/attention/fragments.cuh"

namespace stretto::device::attention {

/// With `kAllowsOffset`, scores may be of any size. Capped scores are never huge.
template <bool kAllowsOffset>
class OnlineSoftmax {
 public:
  /// Takes in a block's largest scores, and finds the shifts that `exponentiate` subtracts.
  template <bool kIsFirst, int kColumns>
  STRETTO_DEVICE void update_maxima(Accumulator<kColumns>& scores, float scale) {
    // Independent chains hide the latency of each comparison.
    constexpr int kChains = 4;
    float chains[2][kChains];
#pragma unroll
    for (int column = 0; column < Accumulator<kColumns>::kOwnColumns; ++column) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& chain = chains[row][column % kChains];
        chain = column < kChains ? scores(row, column) : fmaxf(chain, scores(row, column));
      }
    }
    float maxima[2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      maxima[row] = fmaxf(fmaxf(chains[row][0], chains[row][1]), fmaxf(chains[row][2], chains[row][3]));
    float base[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      // Three shuffles at once take less time than two in a row.
      float maximum = kIsFirst ? maxima[row] : fmaxf(maxima[row], maximum_[row]);
#pragma unroll
      for (int other = 1; other < 4; ++other)
        maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maxima[row], other));
      base[row] = maximum == -infinity() ? 0.0F : maximum;
      shift_[row] = __fmul_rn(base[row], scale);
      rescale_[row] = kIsFirst ? 1.0F : fast_exp2(__fmul_rn(__fsub_rn(maximum_[row], base[row]), scale));
      maximum_[row] = maximum;
    }
    const bool is_huge = fmaxf(fabsf(shift_[0]), fabsf(shift_[1])) > kHugeExponent;
    if (kAllowsOffset && __builtin_expect(__any_sync(kAllLanes, is_huge), 0))
      subtract_huge_maxima(scores, base, shift_);
  }

  /// Replaces half of the block's scores by their unnormalised probabilities. Half 0 comes first.
  template <bool kIsFirst, int kHalf, int kColumns>
  STRETTO_DEVICE void exponentiate(Accumulator<kColumns>& scores, float scale) {
    constexpr int kHalfColumns = Accumulator<kColumns>::kOwnColumns / 2;
    if constexpr (kHalf == 0) {
#pragma unroll
      for (int row = 0; row < 2; ++row) sum_[row] = kIsFirst ? 0.0F : __fmul_rn(sum_[row], rescale_[row]);
    }
#pragma unroll
    for (int column = kHalf * kHalfColumns; column < (kHalf + 1) * kHalfColumns; column += 2) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scores(row, column) = fast_exp2(__fmaf_rn(scores(row, column), scale, -shift_[row]));
        scores(row, column + 1) = fast_exp2(__fmaf_rn(scores(row, column + 1), scale, -shift_[row]));
        sum_[row] = __fadd_rn(sum_[row], __fadd_rn(scores(row, column), scores(row, column + 1)));
      }
    }
  }

  /// Brings the output of the earlier blocks to the latest maximum.
  template <int kColumns>
  STRETTO_DEVICE void rescale(Accumulator<kColumns>& out) const {
#pragma unroll
    for (int column = 0; column < Accumulator<kColumns>::kOwnColumns; ++column) {
      out(0, column) *= rescale_[0];
      out(1, column) *= rescale_[1];
    }
  }

  STRETTO_DEVICE float maximum(int row) const { return row == 0 ? maximum_[0] : maximum_[1]; }

  /// With `kIsAnySize`, see finish_row_of_any_size.
  template <bool kIsAnySize>
  STRETTO_DEVICE FinishedRow finish(int row, float scale, float sink) const {
    const float first = combine_lanes<Combine::Sum, 1, 4>(sum_[0]);
    const float second = combine_lanes<Combine::Sum, 1, 4>(sum_[1]);
    const float first_maximum = maximum_[0];
    const float second_maximum = maximum_[1];
    constexpr auto kFinish = kIsAnySize ? finish_row_of_any_size : finish_row;
    return kFinish(row == 0 ? first_maximum : second_maximum, row == 0 ? first : second, scale, sink);
  }

 private:
  /// The rounding error of a huge shift would itself overflow the exponential.
  template <int kColumns>
  static STRETTO_DEVICE void subtract_huge_maxima(Accumulator<kColumns>& scores, const float (&base)[2],
                                                  float (&shift)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool is_huge = fabsf(shift[row]) > kHugeExponent;
      const float offset = is_huge ? base[row] : 0.0F;
      shift[row] = is_huge ? 0.0F : shift[row];
#pragma unroll
      for (int column = 0; column < Accumulator<kColumns>::kOwnColumns; ++column)
        scores(row, column) -= offset;
    }
  }

  float maximum_[2];
  float shift_[2];
  float sum_[2];  // Of this thread's columns alone.
  float rescale_[2];
};

}  // namespace stretto::device::attention
