#include "ops/cross_entropy.hpp"

#include <algorithm>
#include <bit>

#include "ops/cross_entropy_programs.hpp"
#include "ops/engine.hpp"
#include "ops/fault.hpp"
#include "ops/validate.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

// 4096 tokens fill the GPU in all three GEMMs, and make the pass over the weight gradient rare enough.
constexpr int64_t kLargestChunk = 4096;
constexpr int64_t kSmallestChunk = 256;
constexpr int64_t kChunkBytes = int64_t{5} << 28;

Operand unless_zero(double value) { return value != 0 ? Operand(value) : Operand(std::nullopt); }

bool has_any(const LossGradients& gradients) { return gradients.x || gradients.weight || gradients.bias; }

/// The problem's per-token vectors, for all tokens or for a chunk.
struct Tokens {
  Tokens(const CrossEntropy& problem, int64_t first, int64_t count)
      : first(first),
        count(count),
        x(of(problem.x)),
        target(of(problem.target)),
        logit(statistic(problem, 0)),
        shift(statistic(problem, 1)),
        others(statistic(problem, 2)) {}

  [[nodiscard]] Matrix of(const Matrix& per_token) const { return per_token.row_range(first, count); }
  [[nodiscard]] std::optional<Matrix> of_any(const std::optional<Matrix>& per_token) const {
    return per_token ? std::optional(of(*per_token)) : std::nullopt;
  }
  /// The first chunk starts the sums over tokens.
  [[nodiscard]] Store store() const { return first == 0 ? Store::Overwrite : Store::Add; }

  int64_t first;
  int64_t count;
  Matrix x, target, logit, shift, others;

 private:
  [[nodiscard]] Matrix statistic(const CrossEntropy& problem, int which) const {
    return of(problem.statistics.row_range(which, 1).transposed());
  }
};

class Loss {
 public:
  Loss(const Context& context, const CrossEntropy& problem)
      : engine_(context),
        problem_(problem),
        options_(problem.options),
        programs_(loss_programs(options_.softcap.has_value())),
        all_(problem, 0, problem.x.rows),
        vocabulary_(problem.weight.rows),
        cap_(options_.softcap.value_or(0)) {
    require(vocabulary_ > 0, "`weight` is ", problem.weight, ", but needs a row for at least one label.");
    require_shape("`target`", problem.target, all_.count, 1);
    require_shape("the loss's statistics", problem.statistics, kLossStatistics, all_.count);
  }

  void forward(const Matrix& loss, const LossGradients& early) {
    const Buffer first_shift = per_token(all_.count);
    find_target_logits(first_shift);
    std::optional<Buffer> mean_logit;
    if (options_.label_smoothing != 0) mean_logit = per_token(all_.count);

    for_each_chunk([&](const Tokens& chunk) {
      std::optional<Buffer> exponentials;
      if (has_any(early)) exponentials = logits_buffer(chunk);
      sum_exponentials(chunk, chunk.of(first_shift), exponentials, chunk.of_any(mean_logit));
      if (exponentials) find_early_gradients(chunk, *exponentials, early);
    });

    const auto if_reduction = [&](LossReduction reduction) {
      return options_.reduction == reduction ? std::optional(loss) : std::nullopt;
    };
    engine_.run(programs_.token_losses, Shape{all_.count, 1},
                {all_.target, options_.ignore_index, all_.logit, all_.shift, all_.others,
                 std::optional<Matrix>(mean_logit), unless_zero(options_.label_smoothing),
                 unless_zero(options_.z_loss)},
                {if_reduction(LossReduction::None), if_reduction(LossReduction::Sum),
                 if_reduction(LossReduction::Mean), problem_.count});
  }

  void scale_early(const Matrix& d_loss, const std::optional<Matrix>& early,
                   const std::optional<Matrix>& gradient) {
    if (!gradient) return;
    engine_.run(programs_.apply_upstream, Shape{gradient->rows, gradient->columns},
                {early.value(), d_loss, divisor()}, {gradient});
  }

  void recompute_gradients(const Matrix& d_loss, const LossGradients& gradients) {
    // Sums over chunks are kept in fp32, so their error does not grow with the number of chunks.
    std::optional<Buffer> d_weight;
    std::optional<Buffer> d_bias;
    if (gradients.weight) d_weight = engine_.allocate(DType::Float32, vocabulary_, all_.x.columns);
    if (gradients.bias) d_bias = engine_.allocate(DType::Float32, 1, vocabulary_);

    const Buffer coefficients = engine_.allocate(DType::Float32, 3, all_.count).transposed();
    const Matrix factor = coefficients.column_range(0, 1);
    const Matrix uniform = coefficients.column_range(1, 1);
    const Matrix at_target = coefficients.column_range(2, 1);
    engine_.run(programs_.row_coefficients, Shape{all_.count, 1},
                {all_.target, options_.ignore_index, all_.logit, all_.shift, all_.others,
                 options_.reduction == LossReduction::None ? d_loss : for_every_token(d_loss.data), divisor(),
                 unless_zero(options_.label_smoothing), unless_zero(options_.z_loss),
                 static_cast<double>(vocabulary_)},
                {factor, uniform, at_target});

    for_each_chunk([&](const Tokens& chunk) {
      const Buffer dz = logits_buffer(chunk);
      engine_.run(programs_.logit_gradients, product(chunk.x, {problem_.weight}),
                  {problem_.bias, chunk.target, chunk.shift, chunk.of(factor),
                   options_.label_smoothing != 0 ? Operand(chunk.of(uniform)) : std::nullopt,
                   chunk.of(at_target), cap_},
                  {Result::padded(dz), {std::optional<Matrix>(d_bias), chunk.store()}});
      if (gradients.x) engine_.matmul(dz, problem_.weight.transposed(), chunk.of(*gradients.x));
      if (d_weight) engine_.matmul(dz.transposed(), chunk.x.transposed(), *d_weight, chunk.store());
    });
    if (d_weight) engine_.copy(*d_weight, gradients.weight);
    if (d_bias) engine_.copy(*d_bias, gradients.bias);
  }

 private:
  Buffer per_token(int64_t count) { return engine_.allocate(DType::Float32, count, 1); }
  Buffer logits_buffer(const Tokens& chunk) {
    return engine_.allocate(all_.x.dtype, chunk.count, vocabulary_);
  }
  [[nodiscard]] Matrix for_every_token(void* value) const {
    return {value, DType::Float32, all_.count, 1, 0, 1};
  }
  [[nodiscard]] Operand divisor() const {
    return options_.reduction == LossReduction::Mean ? Operand(problem_.count) : 1.0;
  }

  /// There is a first chunk even without tokens, because it sets the sums to zero.
  template <class Body>
  void for_each_chunk(const Body& body) const {
    const auto fitting =
        std::bit_floor(static_cast<uint64_t>(kChunkBytes / (vocabulary_ * size_of(all_.x.dtype))));
    const int64_t size = options_.chunk_tokens > 0
                             ? options_.chunk_tokens
                             : std::clamp(static_cast<int64_t>(fitting), kSmallestChunk, kLargestChunk);
    for (int64_t first = 0; first == 0 || first < all_.count; first += size) {
      body(Tokens(problem_, first, std::min(size, all_.count - first)));
    }
  }

  void find_target_logits(const Matrix& first_shift) {
    const auto [bad_label, label_range] = index_fault(engine_.context(), all_.count);
    const auto bias_by_label = problem_.bias ? std::optional(problem_.bias->transposed()) : std::nullopt;
    engine_.run(programs_.target_logit, Shape{all_.count, all_.x.columns},
                {all_.x, Operand::gathered(problem_.weight, all_.target),
                 Operand::gathered(bias_by_label, all_.target), all_.target, options_.ignore_index,
                 static_cast<double>(vocabulary_), cap_},
                {all_.logit, first_shift, bad_label, label_range});
    throw_cpu_fault();
  }

  /// The GEMM is queued twice. The second has its row count on the device, and that is zero unless some
  /// token overflowed and got its largest logit as a new shift. The other tokens come out the same.
  void sum_exponentials(const Tokens& chunk, const Matrix& first_shift,
                        const std::optional<Matrix>& exponentials, const std::optional<Matrix>& mean_logit) {
    const Buffer rows_to_redo = engine_.allocate(DType::Int32, 1, 1);
    Product logits = product(chunk.x, {problem_.weight});
    engine_.run(programs_.exponentials, logits, {problem_.bias, chunk.target, first_shift, cap_},
                {Result::padded(exponentials), chunk.others, mean_logit, chunk.shift, rows_to_redo});
    logits.row_count = rows_to_redo;
    // Nothing reads the shift that this writes, but asking for it means the same GEMM kernel serves twice.
    engine_.run(programs_.exponentials, logits, {problem_.bias, chunk.target, chunk.shift, cap_},
                {Result::padded(exponentials), chunk.others, mean_logit, first_shift, std::nullopt});
  }

  void find_early_gradients(const Tokens& chunk, const Matrix& exponentials, const LossGradients& early) {
    const bool is_bfloat16 = chunk.x.dtype == DType::BFloat16;
    const Buffer scale = per_token(chunk.count);
    std::optional<Buffer> scaled_x;
    std::optional<Buffer> lost_to_rounding;
    if (early.weight) scaled_x = engine_.allocate(chunk.x.dtype, chunk.count, chunk.x.columns);
    if (early.weight && is_bfloat16)
      lost_to_rounding = engine_.allocate(chunk.x.dtype, chunk.count, chunk.x.columns);
    engine_.run(programs_.early_scale, Shape{chunk.count, chunk.x.columns},
                {chunk.x, chunk.target, options_.ignore_index, chunk.logit, chunk.shift, chunk.others, cap_,
                 is_bfloat16 ? 1.0 : 0.0},
                {std::optional<Matrix>(scaled_x), std::optional<Matrix>(lost_to_rounding), scale,
                 Result::scattered(exponentials, chunk.target)});
    if (early.x) {
      engine_.run(programs_.early_dx, product(exponentials, {problem_.weight.transposed()}), {scale},
                  {chunk.of(*early.x)});
    }
    if (early.weight && scaled_x) {
      engine_.matmul(exponentials.transposed(), scaled_x->transposed(), *early.weight, chunk.store());
      if (lost_to_rounding) engine_.add_rows(*lost_to_rounding, chunk.target, *early.weight);
    }
    if (early.bias) {
      engine_.run(programs_.early_dbias, Shape{chunk.count, vocabulary_}, {exponentials, scale},
                  {{early.bias, chunk.store()}});
    }
  }

  Engine engine_;
  const CrossEntropy& problem_;
  const LossOptions& options_;
  const LossPrograms& programs_;
  Tokens all_;
  int64_t vocabulary_;
  double cap_;
};

}  // namespace

bool finds_gradients_early(DType dtype, const LossOptions& options) {
  // fp16 cannot hold the exponentials, and its loss scale has to be applied before anything is rounded.
  return dtype != DType::Float16 && options.reduction != LossReduction::None &&
         options.label_smoothing == 0 && options.z_loss == 0;
}

void cross_entropy_forward(const Context& context, const CrossEntropy& problem, const Matrix& loss,
                           const LossGradients& early) {
  require(!has_any(early) || finds_gradients_early(problem.x.dtype, problem.options),
          "this loss cannot find its gradients during the forward pass.");
  Loss(context, problem).forward(loss, early);
}

void cross_entropy_backward(const Context& context, const CrossEntropy& problem, const Matrix& d_loss,
                            const LossGradients& early, const LossGradients& gradients) {
  Loss loss(context, problem);
  if (!has_any(early)) return loss.recompute_gradients(d_loss, gradients);
  loss.scale_early(d_loss, early.x, gradients.x);
  loss.scale_early(d_loss, early.weight, gradients.weight);
  loss.scale_early(d_loss, early.bias, gradients.bias);
}

}  // namespace stretto::detail
