// The arithmetic of a softmax's row that the tuned kernels and the general path share, so that either
// backward pass can read what either forward pass has saved.
#pragma once

#include "kernels/attention/problem.hpp"
#include "kernels/common/view.cuh"

namespace stretto::device::attention {

using namespace abi::attention;  // NOLINT(google-build-using-namespace): the two halves of one kernel family.

STRETTO_DEVICE float infinity() { return __int_as_float(0x7f800000); }

STRETTO_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

STRETTO_DEVICE float fast_log2(float x) {
  float exponent;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(exponent) : "f"(x));
  return exponent;
}

/// One row's entry of an fp32 tensor that may be absent, and is then zero.
STRETTO_DEVICE float load_if_present(const View& view, int batch, int head, int row) {
  return view.data != nullptr ? static_cast<const float*>(view.data)[view.offset(batch, head, row)] : 0.0F;
}

/// A head's sink as an exponent of two, or minus infinity.
STRETTO_DEVICE float sink_of(const Problem& problem, int head) {
  if (problem.sinks.data == nullptr) return -infinity();
  return load_element(problem.sinks, problem.sinks.offset(head, 0, 0)) * kLog2E;
}

struct FinishedRow {
  float factor;  // Normalises the row's output.
  float lse;
  RowStatistics statistics;
};

/// Ends a row whose largest score is `maximum`, and whose terms exp2((score - maximum) * `scale`) add up to
/// `sum`.
STRETTO_DEVICE FinishedRow finish_row(float maximum, float sum, float scale, float sink) {
  const float exponent = __fmul_rn(maximum, scale);
  const float sink_lead = fmaxf(__fsub_rn(sink, exponent), 0.0F);
  const float weight = fast_exp2(-sink_lead);
  const float total =
      __fmaf_rn(sum, weight, fast_exp2(PreciseMath::minimum(__fsub_rn(sink, exponent), 0.0F)));
  const float log_total = fast_log2(total);
  const float log_sum = __fadd_rn(fmaxf(sink, exponent), log_total);
  const bool is_empty = sum == 0.0F;
  const bool is_huge = !is_empty && fabsf(exponent) > kHugeExponent;
  const float saved = is_huge ? __fadd_rn(sink_lead, log_total) : log_sum;
  return {is_empty ? 0.0F : __fmul_rn(weight, FastMath::reciprocal(total)),
          __fmul_rn(is_empty ? sink : log_sum, kLn2),
          {is_huge ? maximum : 0.0F, is_empty ? infinity() : saved}};
}

/// The same where even the exponent may overflow, as with the most negative float in place of a mask.
STRETTO_DEVICE FinishedRow finish_row_of_any_size(float maximum, float sum, float scale, float sink) {
  const float limit = 3e38F / scale;
  FinishedRow row = finish_row(fminf(fmaxf(maximum, -limit), limit), sum, scale, sink);
  if (sum > 0.0F && fabsf(maximum) > limit) {
    row.statistics.offset = maximum;
    row.lse = fmaxf(maximum * (scale * kLn2), sink * kLn2);
  }
  return row;
}

}  // namespace stretto::device::attention
