#include "ops/before_attention.hpp"

#include "ops/norm.hpp"
#include "program/gradients.hpp"
#include "support/memo.hpp"

namespace stretto::detail {
namespace {

constexpr int kValuePart = 2;

struct Programs {
  Program project;
  Program project_and_normalise;
  Program value_backward;
  Program rope_backward;
  Program norm_rope_backward;
};

/// RoPE is linear, so its gradient is the same at any `point`.
Value undo_rope(Value point, Value d_out, Value cos, Value sin, int head_size) {
  return gradients({{rope(point, cos, sin, head_size), d_out}}, {point})[0];
}

/// For one of q, k and v. `z_dz` need only have the same sum over a row as z * dz.
Values projection_backward(Value dz, Value z_dz, Value bias, Value sum_so_far) {
  return {dz, sum(z_dz - bias * dz) + sum_so_far, sum(dz, Axis::column())};
}

Programs trace_programs(int head_size) {
  return {
      Program::trace("qkv_rope",
                     [=](Accumulator product, PerColumn bias, Tile cos, Tile sin, Number rotated_columns) {
                       const Value z = product + bias;
                       return where(column_index() < rotated_columns, rope(z, cos, sin, head_size), z);
                     }),
      Program::trace("qk_norm_rope",
                     [=](Accumulator product, PerColumn bias, Tile cos, Tile sin, PerColumn q_gain,
                         PerColumn k_gain, Number q_columns, Number eps) {
                       const Value z = product + bias;
                       const Value gain = where(column_index() < q_columns, q_gain, k_gain);
                       const Value unit = rms_norm(z, eps, Axis::head(head_size));
                       return Values{rope(unit * gain, cos, sin, head_size), z};
                     }),
      Program::trace("value_backward",
                     [](Tile z, Tile dz, PerColumn bias, PerRow sum_so_far) {
                       return projection_backward(dz, z * dz, bias, sum_so_far);
                     }),
      Program::trace("rope_backward",
                     [=](Tile out, Tile d_out, PerColumn bias, PerRow sum_so_far, Tile cos, Tile sin) {
                       // The sum of z * dz is the same before and after a rotation, so z is not needed.
                       const Value dz = undo_rope(out, d_out, cos, sin, head_size);
                       return projection_backward(dz, out * d_out, bias, sum_so_far);
                     }),
      Program::trace("norm_rope_backward", [=](Tile z, Tile d_out, PerColumn bias, PerRow sum_so_far,
                                               Tile cos, Tile sin, PerColumn gain, Number eps) {
        // By hand, because the derived form scales every element before it sums a head.
        const Axis head = Axis::head(head_size);
        const Value d_gained = undo_rope(z, d_out, cos, sin, head_size);
        const Value d_unit = d_gained * gain;
        const Value scale = rsqrt(mean(z * z, head) + eps);
        const Value along_z = mean(d_unit * z, head) * scale * scale;
        // A norm ignores its input's size but for eps, so over a head the rest of z * dz cancels.
        Values results =
            projection_backward((d_unit - z * along_z) * scale, along_z * scale * eps, bias, sum_so_far);
        results.push_back(sum(d_gained * z * scale, Axis::column()));
        return results;
      })};
}

const Programs& programs_for(const BeforeAttention& half) {
  static Memo<Programs> programs;
  const int head_size = static_cast<int>(half.cos.columns);
  return programs.get(std::to_string(head_size), [=] { return trace_programs(head_size); });
}

std::optional<Matrix> column_range(const std::optional<Matrix>& matrix, int64_t first, int64_t count) {
  return matrix ? std::optional(matrix->column_range(first, count)) : std::nullopt;
}

std::optional<Matrix> transposed(const std::optional<Matrix>& matrix) {
  return matrix ? std::optional(matrix->transposed()) : std::nullopt;
}

int64_t qk_width(const BeforeAttention& half) { return half.weights[0].rows + half.weights[1].rows; }

/// v has a GEMM of its own, or its tiles would go through the norm and be stored twice.
void project_with_head_norms(Engine& engine, const BeforeAttention& half, const Matrix& normalised,
                             const std::optional<Matrix>& separate_qk) {
  static const Program add_bias =
      Program::trace("value_bias", [](Accumulator product, PerColumn bias) { return product + bias; });
  const auto& [wq, wk, wv] = half.weights;
  const auto& [q_gain, k_gain] = half.head_gains.value();
  const int64_t width = qk_width(half);
  const Matrix qk = half.qkv.column_range(0, width);
  engine.run(programs_for(half).project_and_normalise, product(normalised, {wq, wk}),
             {column_range(half.bias, 0, width), Operand::repeating(half.cos), Operand::repeating(half.sin),
              Operand::repeating(q_gain), Operand::repeating(k_gain), static_cast<double>(wq.rows), half.eps},
             {separate_qk.value_or(qk), separate_qk ? Result(qk) : std::nullopt});

  const Matrix v = half.qkv.column_range(width, wv.rows);
  if (!half.bias) return engine.matmul(normalised, wv, v);
  engine.run(add_bias, product(normalised, {wv}), {column_range(half.bias, width, wv.rows)}, {v});
}

/// What the passes over q, k and v write, side by side. An absent one is not computed.
struct ProjectionGradients {
  std::optional<Buffer> dz;                // T x N
  std::optional<Buffer> running_z_dot_dz;  // T x 3: each pass adds to the column before its own
  std::optional<Buffer> gain_by_head;      // 1 x the widths of q and k
};

void undo_part(Engine& engine, const BeforeAttention& half, const BeforeAttentionGradients& d, int part,
               int64_t first, const ProjectionGradients& found) {
  const Programs& programs = programs_for(half);
  const int64_t width = half.weights.at(part).rows;
  const Shape shape{half.x.rows, width};
  std::vector<Operand> operands = {
      half.qkv.column_range(first, width), d.qkv.at(part), column_range(half.bias, first, width),
      part > 0 ? column_range(found.running_z_dot_dz, part - 1, 1) : std::nullopt};
  std::vector<Result> results = {column_range(found.dz, first, width),
                                 column_range(found.running_z_dot_dz, part, 1),
                                 column_range(d.bias, first, width)};
  if (part == kValuePart) return engine.run(programs.value_backward, shape, operands, results);

  operands.insert(operands.end(), {Operand::repeating(half.cos), Operand::repeating(half.sin)});
  if (!half.head_gains) return engine.run(programs.rope_backward, shape, operands, results);

  operands.insert(operands.end(), {Operand::repeating(half.head_gains->at(part)), half.eps});
  results.emplace_back(d.head_gains.at(part) ? column_range(found.gain_by_head, first, width) : std::nullopt);
  engine.run(programs.norm_rope_backward, shape, operands, results);
}

/// With a column for each head, one kernel's row sums give both gradients.
void sum_over_heads(Engine& engine, const BeforeAttention& half, const Matrix& gain_by_head,
                    const BeforeAttentionGradients& d) {
  static const Program program = Program::trace("sum_over_heads", [](Tile by_head, Number q_heads) {
    const Value is_q = column_index() < q_heads;
    return Values{sum(where(is_q, by_head, 0)), sum(where(is_q, 0, by_head))};
  });
  const int64_t head_size = half.cos.columns;
  const int64_t heads = gain_by_head.columns / head_size;
  const int64_t q_heads = half.weights[0].rows / head_size;
  const Matrix by_head = Matrix::row_major(gain_by_head.data, gain_by_head.dtype, heads, head_size);
  engine.run(program, Shape{head_size, heads}, {by_head.transposed(), static_cast<double>(q_heads)},
             {transposed(d.head_gains[0]), transposed(d.head_gains[1])});
}

}  // namespace

void before_attention_forward(const Context& context, const BeforeAttention& half,
                              const std::optional<Matrix>& separate_qk) {
  Engine engine(context);
  const auto& [wq, wk, wv] = half.weights;
  // No GEMM of this layer precedes the norm, so it needs a pass, and that may as well apply the scale.
  const Buffer normalised = normalise(engine, {half.x, half.gain, half.scale}, half.eps, wq.dtype);
  if (half.head_gains) return project_with_head_norms(engine, half, normalised, separate_qk);
  engine.run(programs_for(half).project, product(normalised, {wq, wk, wv}),
             {half.bias, Operand::repeating(half.cos), Operand::repeating(half.sin),
              static_cast<double>(qk_width(half))},
             {half.qkv});
}

void before_attention_backward(const Context& context, const BeforeAttention& half,
                               const BeforeAttentionGradients& d) {
  Engine engine(context);
  const int64_t tokens = half.x.rows;
  const DType dtype = half.weights[0].dtype;
  ProjectionGradients found;
  if (d.x || d.gain || d.weights) found.dz = engine.allocate(dtype, tokens, half.qkv.columns);
  if (d.x) found.running_z_dot_dz = engine.allocate(DType::Float32, 3, tokens).transposed();
  if (d.head_gains[0] || d.head_gains[1])
    found.gain_by_head = engine.allocate(DType::Float32, 1, qk_width(half));

  Product dz_times_w;
  int64_t first = 0;
  for (int part = 0; part <= kValuePart; ++part) {
    const Matrix& weight = half.weights.at(part);
    undo_part(engine, half, d, part, first, found);
    if (found.dz)
      dz_times_w.terms.push_back({found.dz->column_range(first, weight.rows), {weight.transposed()}});
    first += weight.rows;
  }
  if (found.gain_by_head) sum_over_heads(engine, half, *found.gain_by_head, d);
  if (!found.dz) return;

  std::optional<Buffer> residual;
  std::optional<Buffer> normalised;
  if (d.x && d.residual) residual = engine.packed(d.residual->dtype, *d.residual);
  if (d.weights) normalised = engine.allocate(dtype, tokens, half.x.columns);
  norm_backward(engine, {half.x, half.gain, half.scale},
                {dz_times_w, column_range(found.running_z_dot_dz, kValuePart, 1), residual},
                {d.x, d.gain, normalised});
  if (d.weights && normalised) engine.matmul(found.dz->transposed(), normalised->transposed(), *d.weights);
}

}  // namespace stretto::detail
