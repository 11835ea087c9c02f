// The arithmetic of one step of the backward pass under a `score_mod`.
//
// A mod's derivative may need the score itself, and no registers are left to keep both that and P. So P waits
// for dP, and each score then gives its P, its dS and its tables' terms at once. With wide heads one group
// needs P earlier, and the other computes it again.
#pragma once

#include "kernels/attention/backward_loader.cuh"
#include "kernels/attention/table_gradient.cuh"

namespace stretto::device::attention {

template <class P>
struct ScoreModStep {
  using Mod = typename P::ScoreMod;
  static constexpr Variant kVariant = P::kConfig.variant;
  static constexpr int kQueries = P::kConfig.block_queries;
  using Scores = Accumulator<kQueries>;
  using Rounded = Operand<kQueries>;
  using Terms = TableTerms<Mod, Scores::kRegisters>;

  STRETTO_DEVICE void compute_probabilities(Scores& dots, Rounded& probabilities) const {
    Rounded unused;
    compute<false>(dots, dots, probabilities, unused);
    finish(probabilities);
  }

  /// dS lacks the scale, which dQ and dK get at their ends.
  STRETTO_DEVICE void compute_grad_scores(Scores& dots, Scores& grad_probabilities, Rounded& probabilities,
                                          Rounded& grad_scores) const {
    compute<true>(dots, grad_probabilities, probabilities, grad_scores);
    finish(grad_scores);
    if constexpr (!P::kConfig.is_wide()) finish(probabilities);
  }

  const BackwardParams& params;
  const BackwardStep& step;
  ModOrigin origin;
  // The thread's entries of the step's statistics, as BackwardOperations::own_statistics gives them.
  const float4* log_sums;
  const float4* deltas;
  int first_key;  // Of the group's 64, within the sequence.
  bool has_offsets;
  bool is_masked;
  uint2 visible;
  uint2 kept;  // By dropout.

 private:
  static STRETTO_DEVICE float entry(const float4& four, int index) {
    return index < 2 ? (index == 0 ? four.x : four.y) : (index == 2 ? four.z : four.w);
  }

  template <bool kHasGradients>
  STRETTO_DEVICE void compute(Scores& dots, Scores& grad_probabilities, Rounded& probabilities,
                              Rounded& grad_scores) const {
    typename Terms::Waiting waiting;
    Terms terms(mods_of(params), waiting);
#pragma unroll
    for (int first = 0; first < Scores::kOwnColumns; first += 2) {
      float2 results[2][2];
#pragma unroll
      for (int column = first; column < first + 2; ++column) {
        const float offset =
            has_offsets ? step.statistics[min(Scores::column_of(column), origin.last_query)].offset : 0.0F;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          results[row][column - first] = of_score<kHasGradients>(row, column, dots(row, column), offset,
                                                                 grad_probabilities(row, column), terms);
        }
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        probabilities.at[first + row] = pack<kVariant.dtype>(results[row][0].x, results[row][1].x);
        grad_scores.at[first + row] = pack<kVariant.dtype>(results[row][0].y, results[row][1].y);
      }
    }
    if constexpr (kHasGradients) terms.finish();
  }

  /// Returns what dropout leaves of P, and dS.
  template <bool kHasGradients>
  STRETTO_DEVICE float2 of_score(int row, int column, float dot, float offset, float grad_probability,
                                 Terms& terms) const {
    const Problem& problem = params.problem;
    const int key = first_key + Scores::row_of(row);
    const ModPoint point = origin.at<Mod>(Scores::column_of(column), key);
    const float capped = kVariant.has_softcap ? fast_tanh(dot * (problem.scale / problem.softcap)) : dot;
    const float score = __fmul_rn(capped, score_scale<kVariant.has_softcap>(problem));
    const float logit = Mod::evaluate(mods_of(params).arguments, point, score, 0.0F).value;
    const float probability =
        fast_exp2(fmaf(logit - offset, kLog2E, -entry(log_sums[column / 4 * 4], column % 4)));
    const bool keeps = ((row == 0 ? kept.x : kept.y) >> column & 1) != 0;
    if constexpr (kVariant.has_dropout) grad_probability *= keeps ? problem.dropout.rescale : 0.0F;
    if (!kHasGradients) return {keeps ? probability : 0.0F, 0.0F};

    const float grad_logit = probability * (grad_probability - entry(deltas[column / 4 * 4], column % 4));
    const ModResult<Mod> result = Mod::evaluate(mods_of(params).arguments, point, score, grad_logit);
    terms.add(result, ((row == 0 ? visible.x : visible.y) >> column & 1) != 0 && probability != 0.0F);
    // Where a mod gives minus infinity, its slope may not be finite.
    const float grad_score = Mod::kPassesGradient || probability != 0.0F ? result.grad_score : 0.0F;
    return {keeps ? probability : 0.0F,
            kVariant.has_softcap ? grad_score * fmaf(-capped, capped, 1.0F) : grad_score};
  }

  /// Clears the masked values. That comes last, so that an unmasked step pays nothing for it.
  STRETTO_DEVICE void finish(Rounded& values) const {
    if (__builtin_expect(is_masked, 0)) {
#pragma unroll
      for (int i = 0; i < Scores::kOwnColumns; ++i) {
        const unsigned bits = (i % 2 == 0 ? visible.x : visible.y) >> (i - i % 2);
        values.at[i] &= ((bits & 1) != 0 ? 0xffffU : 0U) | ((bits & 2) != 0 ? 0xffff0000U : 0U);
      }
    }
    values.fence();
  }
};

}  // namespace stretto::device::attention
