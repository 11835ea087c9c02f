#include "ops/loss/cross_entropy_programs.hpp"

#include <limits>

#include "ops/loss/lm_head.hpp"
#include "ops/loss/softmax_statistics.hpp"
#include "program/trace.hpp"
#include "support/memo.hpp"

namespace stretto::detail {
namespace {

// exp(40) is 2e17. That leaves fp32's range room for a vocabulary of them, and for their reciprocal times x.
constexpr double kLargestExponent = 40;

struct Softcap {
  bool enabled;

  [[nodiscard]] Value apply(Value raw, Value cap) const { return enabled ? cap * tanh(raw / cap) : raw; }
  /// Returns the soft cap's derivative, computed from the capped logit.
  [[nodiscard]] Value slope(Value logit, Value cap) const {
    return enabled ? 1 - pow(logit / cap, 2) : Value(1);
  }
};

/// The quantities that follow from a token's saved statistics.
struct Token {
  Token(Value logit, Value shift, Value others)
      : own(exp(logit - shift)),
        total(others + own),
        log_total(log1p(others + expm1(logit - shift))),
        negative_log_likelihood(log_total + (shift - logit)),
        logsumexp(log_total + shift) {}

  Value own;
  Value total;
  Value log_total;
  Value negative_log_likelihood;
  Value logsumexp;
};

/// Finds the logit of each token's label. It also writes the gathered x, which saves a kernel.
Program trace_target_logit(Softcap softcap) {
  return Program::trace("loss_target_logit", [=](Tile x, Tile weight_row, PerRow bias, Number cap) {
    return Values{x, softcap.apply(sum(x * weight_row) + bias, cap)};
  });
}

/// Applies a class weight, if the call has them.
struct Weighting {
  bool enabled;

  [[nodiscard]] Value apply(Value value, Value weight) const { return enabled ? value * weight : value; }
};

/// Whether the target is the first of the likeliest labels. Its logit is taken from this GEMM too, since the
/// one that is known already was summed in another order.
Value is_likeliest(Value raw, Value target) {
  constexpr double kLowest = -std::numeric_limits<double>::infinity();
  const Value own = sum(where(column_index() == target, raw, 0));
  return own > amax_as_shift(where(column_index() < target, raw, kLowest)) && own >= amax_as_shift(raw);
}

Program trace_exponentials(Softcap softcap, Weighting weighting) {
  return Program::trace("loss_exponentials", [=](Accumulator product, PerColumn bias, PerRow target,
                                                 PerRow shift, Number cap, PerColumn class_weight) {
    const Value logit = softcap.apply(product + bias, cap);
    const Value exponential = where(column_index() == target, 0, exp(logit - shift));
    const Value largest = amax_as_shift(logit);
    const Value overflows = largest - shift > kLargestExponent;
    // The second launch takes all rows or none, because a count in between would leave the rows just past it
    // unspecified.
    const Value redo = sum(overflows, Axis::column()) > 0;
    return Values{exponential * softcap.slope(logit, cap),
                  sum(exponential),
                  mean(weighting.apply(logit, class_weight)),
                  where(overflows, largest, shift),
                  redo * row_count(),
                  sum(exponential * maximum(logit - shift, kWidestGap)),
                  is_likeliest(product + bias, target)};
  });
}

Program trace_token_losses(Weighting weighting) {
  return Program::trace(
      "loss_per_token",
      [=](PerRow place, PerRow logit, PerRow shift, PerRow others, PerRow mean_logit, Number smoothing,
          Number z_loss, PerRow target, Number vocabulary, PerRow class_weight, Number mean_weight) {
        const Label label(place, target, vocabulary);
        const Token token(logit, shift, others);
        const Value counts = place >= 0;
        const Value entropy_term =
            (1 - smoothing) * weighting.apply(token.negative_log_likelihood, class_weight) +
            smoothing * (weighting.apply(token.logsumexp, mean_weight) - mean_logit);
        const Value z_term = z_loss * pow(token.logsumexp, 2);
        const Value loss = where(counts, entropy_term + z_term, label.nan_if_bad(0));
        const Value total = sum(loss, Axis::column());
        const Value count = sum(counts, Axis::column());
        const Value total_weight = sum(where(counts, class_weight, 0), Axis::column());
        const Value weighted_mean =
            sum(where(counts, entropy_term, label.nan_if_bad(0)), Axis::column()) / total_weight +
            sum(where(counts, z_term, 0), Axis::column()) / count;
        return Values{loss,        total,           weighting.enabled ? weighted_mean : total / count,
                      count,       label.bad_index, label.bad_range,
                      total_weight};
      });
}

Program trace_metrics() {
  return Program::trace("loss_metrics", [](PerRow place, PerRow logit, PerRow shift, PerRow others,
                                           PerRow others_gaps, PerRow correct) {
    const Label label(place, 0, 0);
    const Token token(logit, shift, others);
    const Value counts = place >= 0;
    const Value entropy = token.log_total - (others_gaps + token.own * (logit - shift)) / token.total;
    return Values{sum(label.nan_if_bad(correct), Axis::column()) / sum(counts, Axis::column()), correct,
                  where(counts, -token.negative_log_likelihood, label.nan_if_bad(0)),
                  where(counts, maximum(entropy, 0), label.nan_if_bad(0))};
  });
}

/// Makes `scale * exponentials` the logits' gradient, by putting -others at the target.
Program trace_early_scale(Softcap softcap, Weighting weighting) {
  return Program::trace("loss_early_scale", [=](Tile x, PerRow logit, PerRow shift, PerRow others, Number cap,
                                                Number is_bfloat16, PerRow class_weight) {
    const Token token(logit, shift, others);
    const Value at_target = -others * softcap.slope(logit, cap);
    // The target's term is by far the largest, so it must not suffer either rounding. The scale makes up for
    // the rounding of the stored value. What rounding takes from the scaled x is added to dW afterwards.
    const Value stored = where(is_bfloat16, round_to(at_target, DType::BFloat16), at_target);
    const Value scale =
        weighting.apply(where(stored == 0, 1, at_target / stored) / token.total, class_weight);
    const Value scaled = x * scale;
    return Values{scaled, stored * (scaled - round_to(scaled, DType::BFloat16)), scale, at_target};
  });
}

Program trace_row_coefficients() {
  return Program::trace(
      "loss_row_coefficients", [](PerRow logit, PerRow shift, PerRow others, PerRow d_loss, Number divisor,
                                  Number smoothing, Number z_loss, Number vocabulary) {
        const Token token(logit, shift, others);
        const Value weight = upstream_weight(d_loss, divisor);
        const Value from_z_loss = 2 * z_loss * token.logsumexp;
        const Value uniform = smoothing / vocabulary;
        const Value at_target = (from_z_loss * token.own - others) / token.total + smoothing - uniform;
        return Values{weight * (1 + from_z_loss) / token.total, weight * uniform, weight * at_target};
      });
}

/// The divisor of a weighted mean may lie below 1. If it is zero, the loss is NaN and nothing is learnt.
Value over_total_weight(Value d_loss, Value total_weight) {
  return where(total_weight == 0, 0, d_loss / total_weight);
}

Program trace_weighted_row_coefficients() {
  return Program::trace(
      "loss_weighted_row_coefficients",
      [](PerRow logit, PerRow shift, PerRow others, PerRow d_loss, Number divisor, Number smoothing,
         Number z_loss, Number vocabulary, PerRow class_weight, Number mean_weight, Number total_weight) {
        const Token token(logit, shift, others);
        const Value weight = over_total_weight(d_loss, total_weight);
        const Value of_label = weight * (1 - smoothing) * class_weight;
        const Value uniform = weight * smoothing / vocabulary;
        // Smoothing and the z-loss both add multiples of the softmax.
        const Value of_softmax = weight * smoothing * mean_weight +
                                 upstream_weight(d_loss, divisor) * 2 * z_loss * token.logsumexp;
        return Values{(of_label + of_softmax) / token.total, uniform,
                      (of_softmax * token.own - of_label * others) / token.total - uniform * class_weight};
      });
}

Program trace_logit_gradients(Softcap softcap, Weighting weighting) {
  return Program::trace("loss_logit_gradients", [=](Accumulator product, PerColumn bias, PerRow target,
                                                    PerRow shift, PerRow factor, PerRow uniform,
                                                    PerRow at_target, Number cap, PerColumn class_weight) {
    const Value logit = softcap.apply(product + bias, cap);
    const Value dz = where(column_index() == target, at_target,
                           factor * exp(logit - shift) - weighting.apply(uniform, class_weight)) *
                     softcap.slope(logit, cap);
    return Values{dz, sum(dz, Axis::column())};
  });
}

LossPrograms trace_programs(Softcap softcap, Weighting weighting) {
  return {
      .target_logit = trace_target_logit(softcap),
      .exponentials = trace_exponentials(softcap, weighting),
      .token_losses = trace_token_losses(weighting),
      .metrics = trace_metrics(),
      .mean_weight = Program::trace("loss_mean_weight", [](Tile weights) { return mean(weights); }),
      .early_scale = trace_early_scale(softcap, weighting),
      .over_total_weight = Program::trace(
          "loss_over_total_weight",
          [](PerRow d_loss, PerRow total_weight) { return over_total_weight(d_loss, total_weight); }),
      .row_coefficients = weighting.enabled ? trace_weighted_row_coefficients() : trace_row_coefficients(),
      .logit_gradients = trace_logit_gradients(softcap, weighting),
  };
}

}  // namespace

const LossPrograms& loss_programs(bool has_softcap, bool has_class_weights) {
  static Memo<LossPrograms> programs;
  std::string key;
  add_to_key(key, has_softcap, has_class_weights);
  return programs.get(key, [&] { return trace_programs({has_softcap}, {has_class_weights}); });
}

}  // namespace stretto::detail
