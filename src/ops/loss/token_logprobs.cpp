// The TokenLogprobs operation of stretto/loss.hpp. Its one GEMM stores no logits, except for `top_k`.
// softmax_statistics.hpp defines the gaps and the statistics.
#include <algorithm>
#include <limits>
#include <utility>

#include "engine/fault.hpp"
#include "ops/arguments.hpp"
#include "ops/loss/lm_head.hpp"
#include "ops/loss/softmax_statistics.hpp"
#include "ops/loss/top_logprobs.hpp"
#include "ops/outputs.hpp"
#include "program/trace.hpp"

namespace stretto {
namespace detail {
namespace {

// Each token has four statistics, in the compacted order of ChunkedLmHead: its largest logit, d_t, log_total
// and mean_gap.
constexpr int kStatistics = 4;

Program trace_results() {
  return Program::trace("logprobs_results",
                        [](PerRow target_gap, PerRow log_total, PerRow mean_gap, PerRow argmax, PerRow place,
                           PerRow target, Number vocabulary, PerRow temperature) {
                          const Label label(place, target, vocabulary);
                          return Values{label.nan_if_bad(target_gap - log_total),
                                        label.nan_if_bad(log_total - mean_gap),
                                        argmax,
                                        label.bad_index,
                                        label.bad_range,
                                        where(temperature > 0, 0, place >= 0)};
                        });
}

/// Logit j's gradient is exp(d_j) * (factor + per_gap * d_j), except at the target, where that would cancel.
Program trace_row_coefficients() {
  return Program::trace(
      "logprobs_row_coefficients", [](PerRow target_gap, PerRow log_total, PerRow mean_gap, PerRow d_logprob,
                                      PerRow d_entropy, PerRow temperature, PerRow d_top) {
        const Value logprob = target_gap - log_total;
        const Value at_largest = exp(-log_total) / temperature;
        const Value from_entropy = d_entropy * exp(logprob) * (mean_gap - maximum(target_gap, kWidestGap));
        return Values{(d_entropy * mean_gap - d_logprob - d_top) * at_largest, -d_entropy * at_largest,
                      (from_entropy - d_logprob * expm1(logprob) - d_top * exp(logprob)) / temperature};
      });
}

Program trace_logit_gradients(bool has_softcap) {
  return Program::trace("logprobs_logit_gradients", [=](Accumulator product, PerColumn bias, PerRow target,
                                                        PerRow largest, PerRow factor, PerRow per_gap,
                                                        PerRow at_target, Number inverse_cap, PerRow gain) {
    const Scaling scaling{has_softcap, inverse_cap, gain};
    const Value raw = product + bias;
    const Value gap = scaling.finite_gap(raw, largest);
    const Value is_target = column_index() == target;
    const Value d_capped = where(is_target, at_target, exp(gap) * (factor + per_gap * gap));
    const Value dz = d_capped * scaling.slope(raw);
    // A gap is inversely proportional to the temperature. The target's counts however wide it is.
    const Value d_temperature = -sum(d_capped * where(is_target, scaling.gap(raw, largest), gap));
    return Values{dz, sum(dz, Axis::column()), d_temperature};
  });
}

/// A gain that is not positive would turn the order of the logits around.
Program trace_gain() {
  return Program::trace("logprobs_gain", [](PerRow temperature, Number cap) {
    return where(temperature > 0, cap / temperature, std::numeric_limits<double>::quiet_NaN());
  });
}

struct Programs {
  explicit Programs(bool has_softcap)
      : statistics(softmax_statistics(has_softcap, false)),
        statistics_and_logits(softmax_statistics(has_softcap, true)),
        logit_gradients(trace_logit_gradients(has_softcap)) {}

  static const Programs& of(const LmHead& head) {
    static const Programs plain(false);
    static const Programs capped(true);
    return head.softcap ? capped : plain;
  }

  BlockwiseProgram statistics;
  BlockwiseProgram statistics_and_logits;
  Program gain = trace_gain();
  Program results = trace_results();
  Program row_coefficients = trace_row_coefficients();
  Program logit_gradients;
};

class Logprobs {
 public:
  Logprobs(const Context& context, const TokenLogprobs& call, const TokenLogprobsOutputs& outputs,
           Direction direction)
      : engine_(context),
        head_(call.head),
        programs_(Programs::of(head_)),
        chunks_(engine_, head_,
                call.top_k > 0 && direction == Direction::Forward ? DType::Float32 : head_.x.dtype),
        largest_(statistic(outputs.statistics, 0)),
        target_gap_(statistic(outputs.statistics, 1)),
        log_total_(statistic(outputs.statistics, 2)),
        mean_gap_(statistic(outputs.statistics, 3)),
        temperatures_(call.temperatures),
        temperature_(call.temperature),
        inverse_cap_(1 / head_.softcap.value_or(1)) {
    if (outputs.listed_labels && outputs.listed_logits)
      top_.emplace(engine_, *outputs.listed_labels, *outputs.listed_logits, head_.softcap.has_value());
  }

  void forward(const TokenLogprobsOutputs& results) {
    const Buffer argmax = per_token(chunks_.tokens());
    Buffer top_gaps;
    if (results.top_logprobs)
      top_gaps = engine_.allocate(DType::Float32, chunks_.tokens(), results.top_logprobs->columns);
    chunks_.for_each_chunk([&](const Chunk& chunk) {
      const std::optional<Buffer> gains = gains_of(chunk);
      chunks_.gather_x(chunk);
      const Buffer raw = engine_.allocate(DType::Float32, top_ ? chunk.size : 0, chunks_.vocabulary());
      const std::vector<Buffer> blocks =
          engine_.reduce_blocks(top_ ? programs_.statistics_and_logits : programs_.statistics,
                                chunks_.logits(chunk), {head_.bias, chunk.target, inverse_cap_, gain(gains)},
                                top_ ? std::vector{Result::padded(raw)} : std::vector<Result>());
      engine_.combine_blocks(programs_.statistics, blocks, {inverse_cap_, gain(gains)},
                             {chunk.of(largest_), chunk.of(target_gap_), chunk.of(log_total_),
                              chunk.of(mean_gap_), chunk.of(argmax)},
                             chunk.count);
      if (!top_) return;
      top_->select(chunk, raw, blocks);
      top_->find_gaps(chunk, softmax_of(chunk, gains), top_gaps);
    });
    if (top_) top_->finish(chunks_, top_gaps, log_total_, results);
    const auto [bad_label, label_range] = results_for(index_fault(engine_.context()), chunks_.tokens());
    engine_.run(programs_.results, Shape{chunks_.tokens(), 1},
                {chunks_.in_callers_order(target_gap_), chunks_.in_callers_order(log_total_),
                 chunks_.in_callers_order(mean_gap_), chunks_.in_callers_order(argmax), chunks_.places(),
                 head_.target, static_cast<double>(chunks_.vocabulary()),
                 temperatures_ ? Operand(temperatures_) : 1.0},
                {results.logprob, results.entropy, results.argmax, bad_label, label_range,
                 temperature_fault(engine_.context(), chunks_.tokens())});
    throw_cpu_fault();
  }

  void backward(const TokenLogprobsUpstream& upstream, const LmHeadGradients& gradients,
                const std::optional<Matrix>& d_temperatures) {
    std::optional<Buffer> by_place;
    if (d_temperatures) by_place = per_token(chunks_.tokens());
    chunks_.recompute_gradients(gradients, [&](const Chunk& chunk, std::vector<Result> results) {
      const std::optional<Buffer> gains = gains_of(chunk);
      results.emplace_back(chunk.of_any(by_place));
      const Buffer factor = per_token(chunk.size);
      const Buffer at_target = per_token(chunk.size);
      std::optional<Buffer> per_gap;
      if (upstream.entropy) per_gap = per_token(chunk.size);
      std::optional<Buffer> d_top;
      if (top_ && upstream.top_logprobs) d_top = top_->sum_upstream(chunk, *upstream.top_logprobs);
      // The GEMM's result lacks the listed labels' own terms, so the bias's gradient is then summed later.
      const std::optional<Matrix> d_bias =
          d_top ? std::exchange(results[1].matrix, std::nullopt) : std::nullopt;
      engine_.run(
          programs_.row_coefficients, Shape{chunk.size, 1},
          {chunk.of(target_gap_), chunk.of(log_total_), chunk.of(mean_gap_), chunk.gather(upstream.logprob),
           chunk.gather(upstream.entropy), temperature_of(chunk), std::optional<Matrix>(d_top)},
          {factor, std::optional<Matrix>(per_gap), at_target}, chunk.count);
      engine_.run(programs_.logit_gradients, chunks_.logits(chunk),
                  {head_.bias, chunk.target, chunk.of(largest_), factor, std::optional<Matrix>(per_gap),
                   at_target, inverse_cap_, gain(gains)},
                  results);
      if (!top_ || !d_top) return;
      const Matrix& dz = results[0].matrix.value();
      top_->set_gradients(chunk, softmax_of(chunk, gains), upstream, *d_top, dz, chunk.of_any(by_place));
      if (d_bias) chunks_.add_to_bias_gradient(chunk, dz, 1.0, *d_bias);
    });
    if (d_temperatures) engine_.copy(chunks_.in_callers_order(by_place), d_temperatures);
  }

 private:
  Buffer per_token(int64_t count) { return engine_.allocate(DType::Float32, count, 1); }

  /// Returns each token's soft cap divided by its temperature, or nothing if all tokens share one
  /// temperature.
  std::optional<Buffer> gains_of(const Chunk& chunk) {
    if (!temperatures_) return std::nullopt;
    Buffer gains = per_token(chunk.size);
    engine_.run(programs_.gain, Shape{chunk.size, 1},
                {chunk.gather(temperatures_), head_.softcap.value_or(1)}, {gains}, chunk.count);
    return gains;
  }
  [[nodiscard]] Operand gain(const std::optional<Buffer>& gains) const {
    return gains ? Operand(*gains) : Operand(head_.softcap.value_or(1) / temperature_);
  }
  [[nodiscard]] Operand temperature_of(const Chunk& chunk) const {
    return temperatures_ ? chunk.gather(temperatures_) : temperature_;
  }
  [[nodiscard]] ChunkSoftmax softmax_of(const Chunk& chunk, const std::optional<Buffer>& gains) const {
    return {chunk.of(largest_), chunk.of(log_total_), chunk.of(mean_gap_),
            inverse_cap_,       gain(gains),          temperature_of(chunk)};
  }

  Engine engine_;
  const LmHead& head_;
  const Programs& programs_;
  ChunkedLmHead chunks_;
  Matrix largest_, target_gap_, log_total_, mean_gap_;
  std::optional<Matrix> temperatures_;
  double temperature_, inverse_cap_;
  std::optional<TopLogprobs> top_;
};

/// Checks the arguments, and lists the outputs.
TokenLogprobsOutputs describe(const TokenLogprobs& call, TokenLogprobsOutputs outputs,
                              const OutputList& list) {
  check_lm_head(call.head);
  require(call.temperature >= 1e-30 && call.temperature <= 1e30, "`temperature` is ", call.temperature,
          ", but must be positive, from 1e-30 to 1e30. For greedy decoding pass 1.0 and read `argmax`.");
  require_matrix("temperatures", call.temperatures, {call.head.x.rows, 1}, "one for each token");
  const int64_t k = call.top_k;
  require_at_most("`top_k`", k, std::min(call.head.weight.rows, kMaxTopK), "Ask for fewer labels.");
  list.saved("statistics", outputs.statistics, {DType::Float32, kStatistics, kTokens});
  list.result("logprob", outputs.logprob, {DType::Float32, kTokens, 1});
  list.result("entropy", outputs.entropy, {DType::Float32, kTokens, 1});
  list.result("argmax", outputs.argmax, {DType::Int64, kTokens, 1});
  list.result("top_logprobs", outputs.top_logprobs, k > 0, {DType::Float32, kTokens, k});
  list.result("top_labels", outputs.top_labels, k > 0, {DType::Int64, kTokens, k});
  list.saved("listed_labels", outputs.listed_labels, k > 0, {DType::Int64, k, kTokens});
  list.saved("listed_logits", outputs.listed_logits, k > 0, {DType::Float32, k, kTokens});
  return outputs;
}

}  // namespace
}  // namespace detail

TokenLogprobsOutputs allocate_outputs(const TokenLogprobs& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.head.x.rows, allocate});
}

void forward(const Context& context, const TokenLogprobs& call, const TokenLogprobsOutputs& outputs) {
  detail::describe(call, outputs, {call.head.x.rows, detail::Direction::Forward});
  detail::Logprobs(context, call, outputs, detail::Direction::Forward).forward(outputs);
}

void backward(const Context& context, const TokenLogprobs& call, const TokenLogprobsOutputs& outputs,
              const TokenLogprobsUpstream& upstream, const TokenLogprobsGradients& gradients) {
  detail::describe(call, outputs, {call.head.x.rows, detail::Direction::Backward});
  detail::require_upstream("logprob", upstream.logprob, {call.head.x.rows, 1});
  detail::require_upstream("entropy", upstream.entropy, {call.head.x.rows, 1});
  detail::require_upstream("top_logprobs", upstream.top_logprobs, {call.head.x.rows, call.top_k});
  detail::check_gradients(call.head, gradients.head);
  detail::require_gradient("temperatures", gradients.temperatures, call.temperatures);
  detail::Logprobs(context, call, outputs, detail::Direction::Backward)
      .backward(upstream, gradients.head, gradients.temperatures);
}

}  // namespace stretto
