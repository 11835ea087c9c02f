// The Distillation operation of stretto/loss.hpp. distillation_programs.hpp has the maths.
//
// One model's logits are computed for a whole chunk, and the other's for a quarter of it at a time. The
// gradient then overwrites the first model's, so the GEMMs for x and the weight get chunks as large as
// CrossEntropy's in little more memory.
#include <algorithm>
#include <cmath>
#include <string>

#include "ops/arguments.hpp"
#include "ops/loss/distillation_programs.hpp"
#include "ops/loss/lm_head.hpp"
#include "ops/outputs.hpp"
#include "support/arithmetic.hpp"

namespace stretto {
namespace detail {
namespace {

constexpr int64_t kPiecesInAChunk = 4;
// The elements in one 16-byte load of a map kernel.
constexpr int64_t kVector = 8;

Divergence divergence_of(double beta) {
  if (beta == 0) return Divergence::ForwardKl;
  return beta == 1 ? Divergence::ReverseKl : Divergence::JensenShannon;
}

/// fp16 has three more bits than bf16, and range enough for logits.
DType stored_dtype(const Distillation& call) {
  return call.student.x.dtype == DType::Float32 ? DType::Float32 : DType::Float16;
}

LmHead head_of(const Distillation& call, const Matrix& target) {
  const Logits& student = call.student;
  return {student.x, student.weight, target, student.bias, -1, student.softcap, call.chunk_tokens};
}

/// Returns labels for ChunkedLmHead: 0 for a token that counts, and otherwise -1.
Buffer labels_of(Engine& engine, const Distillation& call) {
  static const Program program =
      Program::trace("distillation_labels", [](PerRow counts) { return where(counts, 0, -1); });
  Buffer labels = engine.allocate(DType::Int64, call.student.x.rows, 1);
  engine.run(program, Shape{labels.rows, 1}, {call.mask ? Operand(call.mask) : 1.0}, {labels});
  return labels;
}

/// One model's share of some consecutive tokens of a chunk.
struct Side {
  [[nodiscard]] Side rows(int64_t first, int64_t count) const {
    return {model, program, x.row_range(first, count), logits.row_range(first, count),
            statistics.column_range(first, count)};
  }
  [[nodiscard]] Matrix largest() const { return statistic(statistics, 0); }
  [[nodiscard]] Matrix log_total() const { return statistic(statistics, 1); }

  const Logits& model;
  const BlockwiseProgram& program;
  Matrix x;
  Matrix logits;
  Matrix statistics;
};

/// The results for some consecutive tokens, in compacted order.
struct TokenResults {
  [[nodiscard]] TokenResults rows(int64_t first, int64_t count) const {
    return {all.column_range(first, count)};
  }
  [[nodiscard]] Matrix loss() const { return statistic(all, 0); }
  [[nodiscard]] Matrix entropy() const { return statistic(all, 1); }
  /// What the gradient subtracts from each logit's term.
  [[nodiscard]] Matrix expectation() const { return statistic(all, 2); }

  Matrix all;
};

/// The gradient of each token's loss is `d_loss / divisor`. Without `d_loss` it is 1.
struct Upstream {
  std::optional<Matrix> d_loss = std::nullopt;
  Operand divisor = 1.0;
};

class Distiller {
 public:
  Distiller(const Context& context, const Distillation& call)
      : engine_(context),
        call_(call),
        divergence_(divergence_of(call.beta)),
        programs_(distillation_programs({divergence_, stored_dtype(call), call.student.softcap.has_value(),
                                         call.teacher.softcap.has_value()})),
        labels_(labels_of(engine_, call)),
        head_(head_of(call, labels_)),
        chunks_(engine_, head_) {}

  void forward(const DistillationOutputs& outputs) {
    static const Program reduce =
        Program::trace("distillation_results", [](PerRow loss, PerRow entropy, PerRow place) {
          const Value count = sum(place >= 0, Axis::column());
          const Value losses = sum(loss, Axis::column());
          const Value entropies = sum(entropy, Axis::column());
          return Values{loss, losses, losses / count, entropy, entropies, entropies / count, count};
        });
    const LmHeadGradients& early = outputs.early;
    const Buffer by_place = engine_.allocate(DType::Float32, 3, chunks_.tokens());
    const TokenResults results{by_place};
    if (early.bias) engine_.copy(0.0, early.bias);
    chunks_.for_each_chunk([&](const Chunk& chunk) {
      const Buffer dz = chunks_.allocate_logits(chunk);
      chunks_.gather_x(chunk);
      compare(chunk, dz, results.rows(chunk.first, chunk.size),
              has_any(early) ? std::optional(Upstream{}) : std::nullopt);
      if (early.x) chunks_.find_x_gradient(chunk, dz, 1.0, *early.x);
      if (early.weight) chunks_.add_to_weight_gradient(chunk, dz, chunk.x, *early.weight);
      if (early.bias) chunks_.add_to_bias_gradient(chunk, dz, 1.0, *early.bias);
    });
    const auto [losses, loss_sum, loss_mean] = by_reduction(call_.reduction, outputs.loss);
    const auto [entropies, entropy_sum, entropy_mean] = by_reduction(call_.reduction, outputs.entropy);
    engine_.run(reduce, Shape{chunks_.tokens(), 1},
                {chunks_.in_callers_order(results.loss()), chunks_.in_callers_order(results.entropy()),
                 chunks_.places()},
                {losses, loss_sum, loss_mean, entropies, entropy_sum, entropy_mean, outputs.count});
  }

  void backward(const DistillationOutputs& outputs, const Matrix& d_loss, const LmHeadGradients& gradients) {
    const Operand divisor = call_.reduction == LossReduction::Mean ? Operand(outputs.count) : 1.0;
    if (has_any(outputs.early)) return chunks_.scale_early(outputs.early, d_loss, divisor, gradients);
    const Upstream upstream{for_each_token(d_loss, chunks_.tokens()), divisor};
    chunks_.recompute_gradients(gradients, [&](const Chunk& chunk, const std::vector<Result>& results) {
      const Buffer unread = engine_.allocate(DType::Float32, 3, chunk.size);
      const Matrix& dz = results[0].matrix.value();
      compare(chunk, dz, {unread}, upstream);
      if (const auto& d_bias = results[1].matrix) chunks_.add_to_bias_gradient(chunk, dz, 1.0, *d_bias);
    });
  }

 private:
  /// Finds the results of the chunk's tokens. With `upstream`, it leaves the gradient of the student's raw
  /// logits in `dz`, which is otherwise scratch.
  void compare(const Chunk& chunk, const Matrix& dz, const TokenResults& results,
               const std::optional<Upstream>& upstream) {
    if (chunk.size == 0) return;
    const int64_t piece_size =
        std::min(chunk.size, round_up(ceil_div(chunks_.chunk_tokens(), kPiecesInAChunk), abi::kClusterTile));
    const Buffer counts = counts_of_pieces(chunk, piece_size);
    const Buffer teacher_x = engine_.allocate(call_.teacher.x.dtype, chunk.size, call_.teacher.x.columns);
    chunks_.gather(chunk, call_.teacher.x, teacher_x);
    const Buffer statistics = engine_.allocate(DType::Float32, 4, chunk.size);
    const Buffer piece_logits = engine_.allocate(stored_dtype(call_), piece_size, chunks_.vocabulary());
    Matrix logits = dz;
    logits.dtype = stored_dtype(call_);
    const Side student{call_.student, programs_.student, chunk.x, logits, statistics.row_range(0, 2)};
    const Side teacher{call_.teacher, programs_.teacher, teacher_x, logits, statistics.row_range(2, 2)};

    // A KL is an expectation under one model, whose GEMM sums it and so has to come second.
    const bool student_is_first = divergence_ == Divergence::ForwardKl;
    const Side& first = student_is_first ? student : teacher;
    find_logits(first, nullptr, results, chunk.count);
    for (int64_t piece = 0; piece < counts.rows; ++piece) {
      const int64_t start = piece * piece_size;
      const int64_t size = std::min(piece_size, chunk.size - start);
      const Matrix count = counts.row_range(piece, 1);
      const TokenResults found = results.rows(start, size);
      const Side earlier = first.rows(start, size);
      Side later = (student_is_first ? teacher : student).rows(start, size);
      later.logits = piece_logits.row_range(0, size);
      find_logits(later, divergence_ == Divergence::JensenShannon ? nullptr : &earlier, found, count);

      const Side& students = student_is_first ? earlier : later;
      const Side& teachers = student_is_first ? later : earlier;
      if (divergence_ == Divergence::JensenShannon) sum_over_mixture(students, teachers, found, count);
      if (!upstream) continue;
      const Operand d_loss =
          upstream->d_loss ? Operand::gathered(upstream->d_loss, chunk.tokens.row_range(start, size)) : 1.0;
      find_logit_gradients(students, teachers, found, d_loss, upstream->divisor, dz.row_range(start, size),
                           count);
    }
  }

  Buffer counts_of_pieces(const Chunk& chunk, int64_t piece_size) {
    static const Program program = Program::trace("distillation_pieces", [](Number count, Number size) {
      return minimum(maximum(count - row_index() * size, 0), size);
    });
    Buffer counts = engine_.allocate(DType::Int32, ceil_div(chunk.size, piece_size), 1);
    engine_.run(program, Shape{counts.rows, 1}, {chunk.count, static_cast<double>(piece_size)}, {counts});
    return counts;
  }

  /// Stores a model's logits and their statistics. With `other`, it also finds its KL from that model.
  void find_logits(const Side& side, const Side* other, const TokenResults& results, const Matrix& count) {
    const Side& compared = other != nullptr ? *other : side;
    const auto if_compared = [&](const Matrix& matrix) {
      return other != nullptr ? std::optional(matrix) : std::nullopt;
    };
    const std::vector<Buffer> blocks =
        engine_.reduce_blocks(side.program, Product{{{side.x, {side.model.weight}}}, count},
                              {side.model.bias, inverse_cap(side), gain(side), if_compared(compared.logits),
                               inverse_cap(compared), gain(compared)},
                              {Result::padded(side.logits)});
    const bool is_student = &side.model == &call_.student;
    engine_.combine_blocks(
        side.program, blocks, {if_compared(compared.largest()), if_compared(compared.log_total())},
        {side.largest(), side.log_total(), is_student ? std::optional(results.entropy()) : std::nullopt,
         if_compared(results.expectation()), if_compared(results.loss())},
        count);
  }

  void sum_over_mixture(const Side& student, const Side& teacher, const TokenResults& results,
                        const Matrix& count) {
    std::vector<Operand> operands = pair(student, teacher, chunks_.vocabulary());
    operands.emplace_back(call_.beta);
    engine_.run(programs_.mixture, Shape{student.x.rows, chunks_.vocabulary()}, operands,
                {results.expectation(), results.loss()}, count);
  }

  void find_logit_gradients(const Side& student, const Side& teacher, const TokenResults& results,
                            const Operand& d_loss, const Operand& divisor, Matrix dz, const Matrix& count) {
    // Nothing is summed here, so taking the rows' padding along is harmless, and allows whole vectors.
    dz.columns = std::min(round_up(dz.columns, kVector), dz.row_stride);
    const double share = divergence_ == Divergence::JensenShannon ? 1 - call_.beta : 1;
    std::vector<Operand> operands = pair(student, teacher, dz.columns);
    operands.insert(operands.end(), {results.expectation(), d_loss, divisor,
                                     share * call_.student.scale / call_.temperature});
    engine_.run(programs_.logit_gradients, Shape{dz.rows, dz.columns}, operands, {dz}, count);
  }

  /// The first operands of the programs that read both models' logits.
  [[nodiscard]] std::vector<Operand> pair(const Side& student, const Side& teacher, int64_t columns) const {
    std::vector<Operand> operands;
    for (const Side* side : {&student, &teacher}) {
      operands.insert(operands.end(), {side->logits.column_range(0, columns), inverse_cap(*side), gain(*side),
                                       side->largest(), side->log_total()});
    }
    operands.insert(operands.end(), {std::log1p(-call_.beta), std::log(call_.beta)});
    return operands;
  }

  static double inverse_cap(const Side& side) { return side.model.scale / side.model.softcap.value_or(1); }
  [[nodiscard]] double gain(const Side& side) const {
    return side.model.softcap.value_or(side.model.scale) / call_.temperature;
  }

  Engine engine_;
  const Distillation& call_;
  Divergence divergence_;
  const DistillationPrograms& programs_;
  Buffer labels_;
  LmHead head_;
  ChunkedLmHead chunks_;
};

void require_factor(std::string_view name, double value) {
  require(value >= 1e-9 && value <= 1e9, "`", name, "` is ", value,
          ", but must be positive, from 1e-9 to 1e9.");
}

void check_teacher(const Logits& teacher, const Logits& student) {
  require_matrix("teacher_x", teacher.x, {student.x.rows, teacher.x.columns}, "a row for each row of `x`");
  require_floating("teacher_weight", teacher.weight);
  require(teacher.weight.rows == student.weight.rows, "`teacher_weight` has ", teacher.weight.rows,
          " rows and `weight` has ", student.weight.rows, ", but both models must have the same vocabulary. ",
          "If one is only padded, pass its first rows.");
  require_weight("teacher_weight", teacher.weight, teacher.x.dtype, teacher.x.columns);
  require_vector("teacher_bias", teacher.bias, teacher.weight.rows,
                 "one value for each row of `teacher_weight`");
  require_factor("teacher_logit_scale", teacher.scale);
  require_factor("teacher_softcap", teacher.softcap.value_or(1));
}

/// Checks the arguments, and lists the outputs.
DistillationOutputs describe(const Distillation& call, DistillationOutputs outputs, const OutputList& list) {
  const Logits& student = call.student;
  const LmHead head = head_of(call, Matrix::row_major(nullptr, DType::Int64, student.x.rows, 1));
  check_lm_head(head);
  require_factor("logit_scale", student.scale);
  require_factor("softcap", student.softcap.value_or(1));
  check_teacher(call.teacher, student);
  require_factor("temperature", call.temperature);
  require(call.beta >= 0 && call.beta <= 1, "`beta` is ", call.beta,
          ", but must be from 0, for the forward KL, to 1, for the reverse KL.");
  if (call.mask) {
    require_dtype(call.mask->dtype == DType::Bool, "`mask` is ", call.mask->dtype,
                  ", but must be bool, and true for the tokens that count, as `labels != -100` is.");
    require_shape("`mask`", *call.mask, student.x.rows, 1);
  }

  // fp16's loss scale has to be applied before anything is rounded.
  const bool is_early = student.x.dtype != DType::Float16 && call.reduction != LossReduction::None;
  list.saved("count", outputs.count, {DType::Float32, 1, 1});
  list_early_gradients(list, head, outputs.early, is_early && call.trains_x, is_early && call.trains_weight,
                       is_early && call.trains_bias);
  list.result("loss", outputs.loss, shape_of_loss(call.reduction));
  list.result("entropy", outputs.entropy, shape_of_loss(call.reduction));
  return outputs;
}

}  // namespace
}  // namespace detail

DistillationOutputs allocate_outputs(const Distillation& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.student.x.rows, allocate});
}

void forward(const Context& context, const Distillation& call, const DistillationOutputs& outputs) {
  detail::describe(call, outputs, {call.student.x.rows, detail::Direction::Forward});
  detail::Distiller(context, call).forward(outputs);
}

void backward(const Context& context, const Distillation& call, const DistillationOutputs& outputs,
              const Matrix& d_loss, const LmHeadGradients& gradients) {
  const int64_t tokens = call.student.x.rows;
  detail::describe(call, outputs, {tokens, detail::Direction::Backward});
  detail::require_upstream("loss", d_loss, {call.reduction == LossReduction::None ? tokens : 1, 1});
  detail::check_gradients(detail::head_of(call, {}), gradients);
  detail::Distiller(context, call).backward(outputs, d_loss, gradients);
}

}  // namespace stretto
