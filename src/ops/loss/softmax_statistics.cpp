#include "ops/loss/softmax_statistics.hpp"

#include <limits>

#include "program/trace.hpp"

namespace stretto::detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Program trace_blocks(bool has_softcap, Axis block, bool stores_logits) {
  return Program::trace("logprobs_blocks", [=](Accumulator product, PerColumn bias, PerRow target,
                                               Number inverse_cap, PerRow gain) {
    const Value raw = where(column_index() < column_count(), product + bias, -kInfinity);
    const Value largest = amax_as_shift(raw, block);
    const Value is_lower = raw < largest;
    const Value gap =
        where(is_lower, Scaling{has_softcap, inverse_cap, gain}.finite_gap(raw, largest), kWidestGap);
    const Value exponential = exp(gap);
    Values results{amax_as_shift(largest), amin(where(is_lower, kInfinity, column_index())),
                   sum(!is_lower),         sum(exponential),
                   sum(exponential * gap), sum(where(column_index() == target, raw, 0))};
    if (stores_logits) results.push_back(raw);
    return results;
  });
}

Program trace_combine(bool has_softcap) {
  return Program::trace(
      "logprobs_combine", [=](Tile block_largest, Tile first_largest, Tile ties, Tile lower, Tile lower_gaps,
                              Tile raw_target, Number inverse_cap, PerRow gain) {
        const Scaling scaling{has_softcap, inverse_cap, gain};
        const Value largest = amax_as_shift(block_largest);
        const Value is_lower = block_largest < largest;
        const Value gap = scaling.finite_gap(block_largest, largest);
        const Value weight = exp(gap);
        const Value others =
            sum(weight * (lower + where(is_lower, ties, 0))) + (sum(where(is_lower, 0, ties)) - 1);
        return Values{largest, scaling.gap(sum(raw_target), largest), log1p(others),
                      sum(weight * (lower_gaps + gap * (lower + ties))) / (1 + others),
                      amin(where(is_lower, kInfinity, first_largest))};
      });
}

}  // namespace

BlockwiseProgram softmax_statistics(bool has_softcap, bool stores_logits) {
  return {trace_blocks(has_softcap, Axis::head(kReductionBlock), stores_logits),
          trace_blocks(has_softcap, Axis::row(), stores_logits), trace_combine(has_softcap)};
}

}  // namespace stretto::detail
