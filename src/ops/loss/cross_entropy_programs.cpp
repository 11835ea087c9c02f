#include "ops/loss/cross_entropy_programs.hpp"

#include "ops/loss/lm_head.hpp"
#include "program/trace.hpp"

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

Program trace_exponentials(Softcap softcap) {
  return Program::trace("loss_exponentials",
                        [=](Accumulator product, PerColumn bias, PerRow target, PerRow shift, Number cap) {
                          const Value logit = softcap.apply(product + bias, cap);
                          const Value exponential = where(column_index() == target, 0, exp(logit - shift));
                          const Value largest = amax_as_shift(logit);
                          const Value overflows = largest - shift > kLargestExponent;
                          // The second launch takes all rows or none, because a count in between would leave
                          // the rows just past it unspecified.
                          const Value redo = sum(overflows, Axis::column()) > 0;
                          return Values{exponential * softcap.slope(logit, cap), sum(exponential),
                                        mean(logit), where(overflows, largest, shift), redo * row_count()};
                        });
}

Program trace_token_losses() {
  return Program::trace(
      "loss_per_token", [](PerRow place, PerRow logit, PerRow shift, PerRow others, PerRow mean_logit,
                           Number smoothing, Number z_loss, PerRow target, Number vocabulary) {
        const Label label(place, target, vocabulary);
        const Token token(logit, shift, others);
        const Value counts = place >= 0;
        const Value loss =
            where(counts,
                  (1 - smoothing) * token.negative_log_likelihood +
                      smoothing * (token.logsumexp - mean_logit) + z_loss * pow(token.logsumexp, 2),
                  label.nan_if_bad(0));
        const Value total = sum(loss, Axis::column());
        const Value count = sum(counts, Axis::column());
        return Values{loss, total, total / count, count, label.bad_index, label.bad_range};
      });
}

/// Makes `scale * exponentials` the logits' gradient, by putting -others at the target.
Program trace_early_scale(Softcap softcap) {
  return Program::trace("loss_early_scale", [=](Tile x, PerRow logit, PerRow shift, PerRow others, Number cap,
                                                Number is_bfloat16) {
    const Token token(logit, shift, others);
    const Value at_target = -others * softcap.slope(logit, cap);
    // The target's term is by far the largest, so it must not suffer either rounding. The scale makes up for
    // the rounding of the stored value. What rounding takes from the scaled x is added to dW afterwards.
    const Value stored = where(is_bfloat16, round_to(at_target, DType::BFloat16), at_target);
    const Value scale = where(stored == 0, 1, at_target / stored) / token.total;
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

Program trace_logit_gradients(Softcap softcap) {
  return Program::trace(
      "loss_logit_gradients", [=](Accumulator product, PerColumn bias, PerRow target, PerRow shift,
                                  PerRow factor, PerRow uniform, PerRow at_target, Number cap) {
        const Value logit = softcap.apply(product + bias, cap);
        const Value dz = where(column_index() == target, at_target, factor * exp(logit - shift) - uniform) *
                         softcap.slope(logit, cap);
        return Values{dz, sum(dz, Axis::column())};
      });
}

LossPrograms trace_programs(Softcap softcap) {
  return {
      .target_logit = trace_target_logit(softcap),
      .exponentials = trace_exponentials(softcap),
      .token_losses = trace_token_losses(),
      .early_scale = trace_early_scale(softcap),
      .row_coefficients = trace_row_coefficients(),
      .logit_gradients = trace_logit_gradients(softcap),
  };
}

}  // namespace

const LossPrograms& loss_programs(bool has_softcap) {
  static const LossPrograms plain = trace_programs({false});
  static const LossPrograms capped = trace_programs({true});
  return has_softcap ? capped : plain;
}

}  // namespace stretto::detail
