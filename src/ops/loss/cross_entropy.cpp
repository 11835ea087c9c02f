// The CrossEntropy operation of stretto/loss.hpp. docs/numerics.md derives the method.
#include <cmath>

#include "engine/fault.hpp"
#include "ops/arguments.hpp"
#include "ops/loss/cross_entropy_programs.hpp"
#include "ops/loss/lm_head.hpp"
#include "ops/outputs.hpp"

namespace stretto {
namespace detail {
namespace {

// Each token has three statistics: its label's logit, the shift of its exponentials, and the sum of those of
// the other labels. Like the early gradient of x, they are in the compacted order of ChunkedLmHead.
constexpr int kStatistics = 3;

Operand unless_zero(double value) { return value != 0 ? Operand(value) : Operand(std::nullopt); }

/// What some options need of the logits' GEMM for each token, in compacted order.
struct FurtherSums {
  std::optional<Buffer> mean_logit;
  /// The sum of `exp(z - c) * (z - c)` over the other labels.
  std::optional<Buffer> others_gaps;
  std::optional<Buffer> correct;
};

class Loss {
 public:
  Loss(const Context& context, const CrossEntropy& call, const CrossEntropyOutputs& outputs)
      : engine_(context),
        head_(call.head),
        options_(call),
        programs_(loss_programs(head_.softcap.has_value(), call.class_weights.has_value())),
        chunks_(engine_, head_),
        logit_(statistic(outputs.statistics, 0)),
        shift_(statistic(outputs.statistics, 1)),
        others_(statistic(outputs.statistics, 2)),
        count_(outputs.count),
        total_weight_(outputs.total_weight),
        cap_(head_.softcap.value_or(0)) {}

  void forward(const Matrix& loss, const LmHeadGradients& early, const CrossEntropyMetrics& metrics) {
    FurtherSums sums;
    if (options_.label_smoothing != 0) sums.mean_logit = per_token(chunks_.tokens());
    if (options_.finds_metrics) {
      sums.others_gaps = per_token(chunks_.tokens());
      sums.correct = per_token(chunks_.tokens());
    }
    if (early.bias) engine_.copy(0.0, early.bias);

    chunks_.for_each_chunk([&](const Chunk& chunk) {
      std::optional<Buffer> exponentials;
      if (has_any(early)) exponentials = chunks_.allocate_logits(chunk);
      gather_x_and_target_logits(chunk);
      sum_exponentials(chunk, exponentials, sums);
      if (exponentials) find_early_gradients(chunk, *exponentials, early);
    });

    const std::optional<Buffer> mean_weight = find_mean_weight();
    const auto [losses, loss_sum, loss_mean] = by_reduction(options_.reduction, loss);
    const auto [bad_label, label_range] = results_for(index_fault(engine_.context()), chunks_.tokens());
    engine_.run(programs_.token_losses, Shape{chunks_.tokens(), 1},
                {chunks_.places(), chunks_.in_callers_order(logit_), chunks_.in_callers_order(shift_),
                 chunks_.in_callers_order(others_), chunks_.in_callers_order(sums.mean_logit),
                 unless_zero(options_.label_smoothing), unless_zero(options_.z_loss), head_.target,
                 vocabulary(), class_weights_of(head_.target), std::optional<Matrix>(mean_weight)},
                {losses, loss_sum, loss_mean, count_, bad_label, label_range, total_weight_});
    if (options_.finds_metrics) {
      engine_.run(programs_.metrics, Shape{chunks_.tokens(), 1},
                  {chunks_.places(), chunks_.in_callers_order(logit_), chunks_.in_callers_order(shift_),
                   chunks_.in_callers_order(others_), chunks_.in_callers_order(sums.others_gaps),
                   chunks_.in_callers_order(sums.correct)},
                  {metrics.accuracy, metrics.correct, metrics.logprob, metrics.entropy});
    }
    throw_cpu_fault();
  }

  void scale_early(const Matrix& d_loss, const LmHeadGradients& early, const LmHeadGradients& gradients) {
    if (!total_weight_) return chunks_.scale_early(early, d_loss, divisor(), gradients);
    const Buffer factor = per_token(1);
    engine_.run(programs_.over_total_weight, Shape{1, 1}, {d_loss, total_weight_}, {factor});
    chunks_.scale_early(early, factor, 1.0, gradients);
  }

  void recompute_gradients(const Matrix& d_loss, const LmHeadGradients& gradients) {
    const Matrix upstream = for_each_token(d_loss, chunks_.tokens());
    const std::optional<Buffer> mean_weight = find_mean_weight();
    chunks_.recompute_gradients(gradients, [&](const Chunk& chunk, const std::vector<Result>& results) {
      const Buffer factor = per_token(chunk.size);
      const Buffer uniform = per_token(chunk.size);
      const Buffer at_target = per_token(chunk.size);
      std::vector<Operand> operands{chunk.of(logit_),
                                    chunk.of(shift_),
                                    chunk.of(others_),
                                    chunk.gather(upstream),
                                    divisor(),
                                    unless_zero(options_.label_smoothing),
                                    unless_zero(options_.z_loss),
                                    vocabulary()};
      if (options_.class_weights) {
        operands.insert(operands.end(), {class_weights_of(chunk.target), std::optional<Matrix>(mean_weight),
                                         total_weight_ ? Operand(total_weight_) : 1.0});
      }
      engine_.run(programs_.row_coefficients, Shape{chunk.size, 1}, operands, {factor, uniform, at_target},
                  chunk.count);
      engine_.run(programs_.logit_gradients, chunks_.logits(chunk),
                  {head_.bias, chunk.target, chunk.of(shift_), factor,
                   options_.label_smoothing != 0 ? Operand(uniform) : std::nullopt, at_target, cap_,
                   options_.class_weights},
                  results);
    });
  }

 private:
  Buffer per_token(int64_t count) { return engine_.allocate(DType::Float32, count, 1); }
  [[nodiscard]] double vocabulary() const { return static_cast<double>(chunks_.vocabulary()); }
  [[nodiscard]] Operand divisor() const {
    return options_.reduction == LossReduction::Mean ? Operand(count_) : 1.0;
  }

  [[nodiscard]] Operand class_weights_of(const Matrix& labels) const {
    const std::optional<Matrix>& weights = options_.class_weights;
    return weights ? Operand::gathered(weights->transposed(), labels) : std::nullopt;
  }

  /// Only label smoothing needs the mean of the class weights.
  std::optional<Buffer> find_mean_weight() {
    if (!options_.class_weights || options_.label_smoothing == 0) return std::nullopt;
    Buffer mean = per_token(1);
    engine_.run(programs_.mean_weight, Shape{1, chunks_.vocabulary()}, {options_.class_weights}, {mean});
    return mean;
  }

  void gather_x_and_target_logits(const Chunk& chunk) {
    const auto bias_by_label = head_.bias ? std::optional(head_.bias->transposed()) : std::nullopt;
    engine_.run(programs_.target_logit, Shape{chunk.size, head_.x.columns},
                {chunk.gather(head_.x), Operand::gathered(head_.weight, chunk.target),
                 Operand::gathered(bias_by_label, chunk.target), cap_},
                {chunk.x, chunk.of(logit_)}, chunk.count);
  }

  /// Sums each token's exponentials. The GEMM is queued twice. The second launch has a row count of zero,
  /// unless some token's exponentials overflowed. Such a token then has its largest logit as a new shift, and
  /// the other tokens come out the same.
  void sum_exponentials(const Chunk& chunk, const std::optional<Matrix>& exponentials,
                        const FurtherSums& sums) {
    const Buffer rows_to_redo = engine_.allocate(DType::Int32, 1, 1);
    Product logits = chunks_.logits(chunk);
    const auto run = [&](const Matrix& shift, const Matrix& new_shift, const std::optional<Matrix>& redo) {
      engine_.run(programs_.exponentials, logits,
                  {head_.bias, chunk.target, shift, cap_, options_.class_weights},
                  {Result::padded(exponentials), chunk.of(others_), chunk.of_any(sums.mean_logit), new_shift,
                   redo, chunk.of_any(sums.others_gaps), chunk.of_any(sums.correct)});
    };
    run(chunk.of(logit_), chunk.of(shift_), rows_to_redo);
    logits.row_count = rows_to_redo;
    // The second launch also writes a shift, which nothing reads, so that both launches are the same kernel.
    run(chunk.of(shift_), per_token(chunk.size), std::nullopt);
  }

  void find_early_gradients(const Chunk& chunk, const Buffer& exponentials, const LmHeadGradients& early) {
    const bool is_bfloat16 = chunk.x.dtype == DType::BFloat16;
    const Buffer scale = per_token(chunk.size);
    std::optional<Buffer> scaled_x;
    std::optional<Buffer> lost_to_rounding;
    if (early.weight) scaled_x = engine_.allocate(chunk.x.dtype, chunk.size, chunk.x.columns);
    if (early.weight && is_bfloat16)
      lost_to_rounding = engine_.allocate(chunk.x.dtype, chunk.size, chunk.x.columns);
    engine_.run(programs_.early_scale, Shape{chunk.size, chunk.x.columns},
                {chunk.x, chunk.of(logit_), chunk.of(shift_), chunk.of(others_), cap_,
                 is_bfloat16 ? 1.0 : 0.0, class_weights_of(chunk.target)},
                {std::optional<Matrix>(scaled_x), std::optional<Matrix>(lost_to_rounding), scale,
                 Result::scattered(exponentials, chunk.target)},
                chunk.count);
    if (early.x) chunks_.find_x_gradient(chunk, exponentials, scale, *early.x);
    if (early.weight && scaled_x) {
      chunks_.add_to_weight_gradient(chunk, exponentials, *scaled_x, *early.weight);
      // Past the count the targets are -1, so those rows are left out.
      if (lost_to_rounding) engine_.launch(AddRowsParams{*lost_to_rounding, chunk.target, *early.weight});
    }
    if (early.bias) chunks_.add_to_bias_gradient(chunk, exponentials, scale, *early.bias);
  }

  Engine engine_;
  const LmHead& head_;
  const CrossEntropy& options_;
  const LossPrograms& programs_;
  ChunkedLmHead chunks_;
  Matrix logit_, shift_, others_, count_;
  std::optional<Matrix> total_weight_;
  double cap_;
};

/// Whether the forward pass can find the gradients as well, up to one factor.
bool finds_gradients_early(const CrossEntropy& call) {
  // fp16 cannot hold the exponentials, and its loss scale has to be applied before anything is rounded.
  return call.head.x.dtype != DType::Float16 && call.reduction != LossReduction::None &&
         call.label_smoothing == 0 && call.z_loss == 0;
}

/// Checks the arguments, and lists the outputs.
CrossEntropyOutputs describe(const CrossEntropy& call, CrossEntropyOutputs outputs, const OutputList& list) {
  check_lm_head(call.head);
  require(call.label_smoothing >= 0 && call.label_smoothing <= 1, "`label_smoothing` is ",
          call.label_smoothing, ", but must be from 0 to 1.");
  require(call.z_loss >= 0 && std::isfinite(call.z_loss), "`z_loss` is ", call.z_loss,
          ", but must be finite and not negative.");
  require_vector("class_weights", call.class_weights, call.head.weight.rows,
                 "one value for each row of `weight`");
  const bool is_early = finds_gradients_early(call);
  const int64_t width = call.head.weight.columns;
  if (is_early && call.trains_weight && call.head.x.dtype == DType::BFloat16)
    require_at_most("For its gradient, the width of `weight`", width, kMaxAddedColumns,
                    "Use a narrower head.");

  constexpr DType kFloat = DType::Float32;
  list.saved("statistics", outputs.statistics, {kFloat, kStatistics, kTokens});
  list.saved("count", outputs.count, {kFloat, 1, 1});
  list_early_gradients(list, call.head, outputs.early, is_early && call.trains_x,
                       is_early && call.trains_weight, is_early && call.trains_bias);
  list.result("loss", outputs.loss, shape_of_loss(call.reduction));
  list.saved("total_weight", outputs.total_weight,
             call.class_weights && call.reduction == LossReduction::Mean, {kFloat, 1, 1});
  list.result("accuracy", outputs.metrics.accuracy, call.finds_metrics, {kFloat, 1, 1});
  list.result("correct", outputs.metrics.correct, call.finds_metrics, {DType::Bool, kTokens, 1});
  list.result("logprob", outputs.metrics.logprob, call.finds_metrics, {kFloat, kTokens, 1});
  list.result("entropy", outputs.metrics.entropy, call.finds_metrics, {kFloat, kTokens, 1});
  return outputs;
}

}  // namespace
}  // namespace detail

CrossEntropyOutputs allocate_outputs(const CrossEntropy& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.head.x.rows, allocate});
}

void forward(const Context& context, const CrossEntropy& call, const CrossEntropyOutputs& outputs) {
  detail::describe(call, outputs, {call.head.x.rows, detail::Direction::Forward});
  detail::Loss(context, call, outputs).forward(outputs.loss, outputs.early, outputs.metrics);
}

void backward(const Context& context, const CrossEntropy& call, const CrossEntropyOutputs& outputs,
              const Matrix& d_loss, const LmHeadGradients& gradients) {
  const int64_t tokens = call.head.x.rows;
  detail::describe(call, outputs, {tokens, detail::Direction::Backward});
  detail::require_upstream("loss", d_loss, {call.reduction == LossReduction::None ? tokens : 1, 1});
  detail::check_gradients(call.head, gradients);
  detail::Loss loss(context, call, outputs);
  if (detail::has_any(outputs.early)) return loss.scale_early(d_loss, outputs.early, gradients);
  loss.recompute_gradients(d_loss, gradients);
}

}  // namespace stretto
