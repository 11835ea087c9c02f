// The BeforeAttention operation of stretto/layer.hpp.
#include "ops/arguments.hpp"
#include "ops/layer/normed_input.hpp"
#include "ops/layer/qkv_programs.hpp"
#include "ops/outputs.hpp"

namespace stretto {
namespace detail {
namespace {

constexpr int kValuePart = 2;

/// The arguments and the saved outputs, grouped as the kernels take them.
struct Half {
  NormedInput x;
  Projections projections;  // q, k and v
  Rope rope;
  RopeTables tables;
  std::optional<std::array<Norm, 2>> qk_norms;
  Matrix qkv;
};

struct HalfGradients {
  /// These two are given.
  std::array<std::optional<Matrix>, 3> qkv;
  std::optional<Matrix> residual;

  /// The rest are computed.
  std::optional<Matrix> x;
  std::optional<Matrix> gain;
  std::array<std::optional<Matrix>, 2> qk_gains;
  GroupGradients projections;
};

const QkvPrograms& programs_for(const Half& half) { return qkv_programs(half.rope); }

std::optional<Matrix> column_range(const std::optional<Matrix>& matrix, int64_t first, int64_t count) {
  return matrix ? std::optional(matrix->column_range(first, count)) : std::nullopt;
}

std::optional<Matrix> transposed(const std::optional<Matrix>& matrix) {
  return matrix ? std::optional(matrix->transposed()) : std::nullopt;
}

int64_t width_of(const Half& half, int part) { return half.projections.parts.at(part).weight.rows; }

int64_t qk_width(const Half& half) { return width_of(half, 0) + width_of(half, 1); }

bool has_head_norms(const Half& half) {
  const auto is_of_a_head = [&](const Norm& norm) { return norm.gain.columns == half.rope.head_size; };
  return half.qk_norms && is_of_a_head(half.qk_norms->front()) && is_of_a_head(half.qk_norms->back());
}

std::optional<Buffer> biases_side_by_side(Engine& engine, const Projections& projections) {
  if (!projections.has_bias()) return std::nullopt;
  Buffer biases = engine.allocate(DType::Float32, 1, projections.width());
  int64_t first = 0;
  for (const Projection& part : projections.parts) {
    engine.copy(part.bias ? Operand(part.bias) : 0.0, biases.column_range(first, part.weight.rows));
    first += part.weight.rows;
  }
  return biases;
}

Product parts_of(Product product, int first, int end) {
  for (Term& term : product.terms) term.b = {term.b.begin() + first, term.b.begin() + end};
  return product;
}

/// Projects q and k with their head norms and RoPE in one GEMM. v has a GEMM of its own, or its tiles would
/// go through the norm and be stored twice.
void project_with_head_norms(Engine& engine, const Half& half, const Product& product,
                             const std::optional<Matrix>& bias, const std::optional<Matrix>& separate_qk) {
  const auto& [q_norm, k_norm] = half.qk_norms.value();
  const int64_t width = qk_width(half);
  const Matrix qk = half.qkv.column_range(0, width);
  engine.run(
      programs_for(half).project_and_norm_heads, parts_of(product, 0, kValuePart),
      {column_range(bias, 0, width), half.tables.cos(), half.tables.sin(), Operand::repeating(q_norm.gain),
       Operand::repeating(k_norm.gain), q_norm.offset(), static_cast<double>(width_of(half, 0)), q_norm.eps},
      {separate_qk.value_or(qk), separate_qk ? Result(qk) : std::nullopt});
  const int64_t v_width = width_of(half, kValuePart);
  add_to_product(engine, parts_of(product, kValuePart, kValuePart + 1), column_range(bias, width, v_width),
                 std::nullopt, half.qkv.column_range(width, v_width));
}

/// Applies norms that span all heads. No tile holds a whole row of q or k, so each takes a kernel of its own.
void norm_whole_projections(Engine& engine, const Half& half, const Matrix& separate_qk) {
  int64_t first = 0;
  for (int part = 0; part < kValuePart; first += width_of(half, part++)) {
    const Norm& norm = half.qk_norms.value().at(part);
    const Matrix z = half.qkv.column_range(first, width_of(half, part));
    engine.run(programs_for(half).norm_rope, Shape{z.rows, z.columns},
               {z, half.tables.cos(), half.tables.sin(), norm.gain, norm.offset(), norm.eps},
               {separate_qk.column_range(first, z.columns)});
  }
}

/// What the backward kernels of q, k and v write, side by side. An absent matrix is not computed.
struct PassResults {
  std::optional<Buffer> dz;                // T x N
  std::optional<Buffer> running_z_dot_dz;  // T x 3: each pass adds to the column before its own
  std::optional<Buffer> gain_by_head;      // 1 x the widths of q and k
};

void undo_part(Engine& engine, const Half& half, const HalfGradients& d, int part, int64_t first,
               const PassResults& found) {
  const QkvPrograms& programs = programs_for(half);
  const int64_t width = width_of(half, part);
  const Shape shape{half.qkv.rows, width};
  std::vector<Operand> operands = {
      half.qkv.column_range(first, width), d.qkv.at(part),
      part > 0 ? column_range(found.running_z_dot_dz, part - 1, 1) : std::nullopt};
  std::vector<Result> results = {column_range(found.dz, first, width),
                                 column_range(found.running_z_dot_dz, part, 1), d.projections.at(part).bias};
  const bool is_plain = part == kValuePart || (half.rope.width == 0 && !half.qk_norms);
  if (is_plain) return engine.run(programs.value_backward, shape, operands, results);

  operands.insert(operands.end(), {half.tables.cos(), half.tables.sin()});
  if (!half.qk_norms) return engine.run(programs.rope_backward, shape, operands, results);

  const Norm& norm = half.qk_norms->at(part);
  const bool by_head = has_head_norms(half);
  const std::optional<Matrix>& d_gain = d.qk_gains.at(part);
  operands.insert(operands.end(),
                  {by_head ? Operand::repeating(norm.gain) : norm.gain, norm.offset(), norm.eps});
  results.emplace_back(d_gain && by_head ? column_range(found.gain_by_head, first, width) : d_gain);
  engine.run(by_head ? programs.head_norm_rope_backward : programs.norm_rope_backward, shape, operands,
             results);
}

/// Sums each head's share of the two gains' gradients. The shares are viewed with a column for each head, so
/// one kernel's row sums give both gradients.
void sum_over_heads(Engine& engine, const Half& half, const Matrix& gain_by_head, const HalfGradients& d) {
  static const Program program = Program::trace("sum_over_heads", [](Tile by_head, Number q_heads) {
    const Value is_q = column_index() < q_heads;
    return Values{sum(where(is_q, by_head, 0)), sum(where(is_q, 0, by_head))};
  });
  const int64_t head_size = half.rope.head_size;
  const int64_t heads = gain_by_head.columns / head_size;
  const int64_t q_heads = width_of(half, 0) / head_size;
  const Matrix by_head = Matrix::row_major(gain_by_head.data, gain_by_head.dtype, heads, head_size);
  engine.run(program, Shape{head_size, heads}, {by_head.transposed(), static_cast<double>(q_heads)},
             {transposed(d.qk_gains[0]), transposed(d.qk_gains[1])});
}

void run_forward(Engine& engine, const Half& half, const std::optional<Matrix>& separate_qk) {
  // No GEMM of this layer precedes the norm, so it needs a kernel of its own, which then also applies the
  // scale.
  const QuantizedCopies input =
      projection_input(engine, half.x, half.projections, half.projections.input_uses());
  const OwnedProduct product = project(engine, half.projections, input);
  const std::optional<Buffer> bias = biases_side_by_side(engine, half.projections);
  if (has_head_norms(half)) return project_with_head_norms(engine, half, product, bias, separate_qk);
  if (half.qk_norms) {
    add_to_product(engine, product, bias, std::nullopt, half.qkv);
    return norm_whole_projections(engine, half, separate_qk.value());
  }
  if (half.rope.width == 0) return add_to_product(engine, product, bias, std::nullopt, half.qkv);
  engine.run(programs_for(half).project, product,
             {std::optional<Matrix>(bias), half.tables.cos(), half.tables.sin(),
              static_cast<double>(qk_width(half))},
             {half.qkv});
}

void run_backward(Engine& engine, const Half& half, const HalfGradients& d) {
  const int64_t tokens = half.qkv.rows;
  PassResults found;
  if (d.x || d.gain || wants_any(d.projections))
    found.dz = engine.allocate(half.projections.dtype(), tokens, half.qkv.columns);
  // With biases, the norm's backward pass takes its own sums. Qwen2's biases dwarf the products, so
  // subtracting the bias from a stored z would leave mostly rounding error.
  if (d.x && half.x.norm && !half.projections.has_bias())
    found.running_z_dot_dz = engine.allocate(DType::Float32, 3, tokens).transposed();
  if (has_head_norms(half) && (d.qk_gains[0] || d.qk_gains[1]))
    found.gain_by_head = engine.allocate(DType::Float32, 1, qk_width(half));

  int64_t first = 0;
  for (int part = 0; part <= kValuePart; first += width_of(half, part++))
    undo_part(engine, half, d, part, first, found);
  if (found.gain_by_head) sum_over_heads(engine, half, *found.gain_by_head, d);
  if (!found.dz) return;
  normed_projections_backward(
      engine, half.x, half.projections,
      {{found.dz}, column_range(found.running_z_dot_dz, kValuePart, 1), d.residual, d.x, d.gain},
      d.projections);
}

void check_qk_gains(const BeforeAttention& call, int64_t head_size) {
  const int64_t q_size = call.norms_each_head ? head_size : call.w_q.weight.rows;
  const int64_t k_size = call.norms_each_head ? head_size : call.w_k.weight.rows;
  require(call.q_gain.has_value() == call.k_gain.has_value(), call.q_gain ? "`q_gain`" : "`k_gain`",
          " is given but ", call.q_gain ? "`k_gain`" : "`q_gain`",
          " is not. Pass both or neither; for a norm without a weight, pass ", call.q_gain ? k_size : q_size,
          " ones.");
  const char* meaning = call.norms_each_head
                            ? "the head size, which is `head_size` or else the width of `cos`"
                            : "the width of its projection";
  require_vector("q_gain", call.q_gain, q_size, meaning);
  require_vector("k_gain", call.k_gain, k_size, meaning);
}

/// Checks the arguments, and lists the outputs.
BeforeAttentionOutputs describe(const BeforeAttention& call, BeforeAttentionOutputs outputs,
                                const OutputList& list) {
  require_floating("x", call.x);
  require_vector("gain", call.gain, call.x.columns, "the width of x");
  require_precision(call.precision, call.training);
  const DType dtype = call.w_q.weight.dtype;
  const Matrix normalised = Matrix::row_major(nullptr, dtype, call.x.rows, call.x.columns);
  require_projection("w_q", call.w_q, normalised);
  require_projection("w_k", call.w_k, normalised);
  require_projection("w_v", call.w_v, normalised);
  check_qk_gains(call, rope_of(call).head_size);

  // One GEMM tells the projections apart by the positions of their columns. With gains, v has its own GEMM.
  const int64_t qk = call.w_q.weight.rows + call.w_k.weight.rows;
  const int64_t qkv = qk + call.w_v.weight.rows;
  require_at_most("The sum of the rows of `w_q`, `w_k` and, without gains, `w_v`", call.q_gain ? qk : qkv,
                  kMaxExactIndex, "Use fewer heads.");

  // The backward pass needs q and k as they were before their norms, which a gain of zero would erase. So
  // those values stay in `qkv`. A norm over a whole projection is a second pass, which needs both as well.
  const bool separates_qk = call.q_gain && (call.training || !call.norms_each_head);
  const std::optional<int64_t> ranks = low_rank_columns({call.w_q, call.w_k, call.w_v});
  list.saved("qkv", outputs.qkv, {dtype, kTokens, qkv});
  list.saved("scale", outputs.scale, call.gain.has_value(), {DType::Float32, kTokens, 1});
  list.saved("low_rank", outputs.low_rank, ranks.has_value(), {dtype, kTokens, ranks.value_or(0)});
  list.result("separate_qk", outputs.separate_qk, separates_qk, {dtype, kTokens, qk});
  return outputs;
}

Half grouped(Engine& engine, const BeforeAttention& call, const BeforeAttentionOutputs& outputs) {
  std::optional<std::array<Norm, 2>> qk_norms;
  if (call.q_gain && call.k_gain) qk_norms = {Norm{call.norms, *call.q_gain}, Norm{call.norms, *call.k_gain}};
  return {.x = {call.x, norm_with(call.norms, call.gain), outputs.scale},
          .projections = {{call.w_q, call.w_k, call.w_v}, outputs.low_rank, call.precision},
          .rope = rope_of(call),
          .tables = RopeTables(engine, call),
          .qk_norms = qk_norms,
          .qkv = outputs.qkv};
}

void check_gradients(const BeforeAttention& call, const BeforeAttentionUpstream& upstream,
                     const BeforeAttentionGradients& d) {
  require(call.training, "`training` is false, so the forward pass kept too little. Set it for both passes.");
  require_upstream("q", upstream.q, {call.x.rows, call.w_q.weight.rows});
  require_upstream("k", upstream.k, {call.x.rows, call.w_k.weight.rows});
  require_upstream("v", upstream.v, {call.x.rows, call.w_v.weight.rows});
  require_upstream("residual", upstream.residual, {call.x.rows, call.x.columns});
  require_gradient("x", d.x, call.x);
  require_gradient("gain", d.gain, call.gain);
  require_gradients("w_q", d.w_q, call.w_q);
  require_gradients("w_k", d.w_k, call.w_k);
  require_gradients("w_v", d.w_v, call.w_v);
  require_gradient("q_gain", d.q_gain, call.q_gain);
  require_gradient("k_gain", d.k_gain, call.k_gain);
}

}  // namespace
}  // namespace detail

BeforeAttentionOutputs allocate_outputs(const BeforeAttention& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.x.rows, allocate});
}

void forward(const Context& context, const BeforeAttention& call, const BeforeAttentionOutputs& outputs) {
  detail::describe(call, outputs, {call.x.rows, detail::Direction::Forward});
  detail::Engine engine(context);
  detail::run_forward(engine, detail::grouped(engine, call, outputs), outputs.separate_qk);
}

std::array<Matrix, 3> attention_inputs(const BeforeAttention& call, const BeforeAttentionOutputs& outputs) {
  const Matrix qk = outputs.separate_qk.value_or(outputs.qkv);
  const int64_t q = call.w_q.weight.rows;
  const int64_t k = call.w_k.weight.rows;
  return {qk.column_range(0, q), qk.column_range(q, k),
          outputs.qkv.column_range(q + k, call.w_v.weight.rows)};
}

void backward(const Context& context, const BeforeAttention& call, const BeforeAttentionOutputs& outputs,
              const BeforeAttentionUpstream& upstream, const BeforeAttentionGradients& gradients) {
  detail::describe(call, outputs, {call.x.rows, detail::Direction::Backward});
  detail::check_gradients(call, upstream, gradients);
  detail::Engine engine(context);
  detail::run_backward(engine, detail::grouped(engine, call, outputs),
                       {.qkv = {upstream.q, upstream.k, upstream.v},
                        .residual = upstream.residual,
                        .x = gradients.x,
                        .gain = gradients.gain,
                        .qk_gains = {gradients.q_gain, gradients.k_gain},
                        .projections = {gradients.w_q, gradients.w_k, gradients.w_v}});
}

}  // namespace stretto
