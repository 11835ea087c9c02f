#include "ops/before_attention.hpp"

#include "ops/norm.hpp"
#include "program/gradients.hpp"
#include "support/memo.hpp"

namespace stretto::detail {
namespace {

struct Programs {
  Program project;
  Program rotated_backward;
  Program plain_backward;
};

/// For one of q, k and v. The sum of z * dz is the same before and after a rotation, so z is not needed.
Values projection_backward(Value dz, Value out, Value d_out, Value bias, Value sum_so_far) {
  return {dz, sum(out * d_out - bias * dz) + sum_so_far, sum(dz, Axis::column())};
}

Programs trace_programs(int head_size) {
  return {
      Program::trace("qkv_rope",
                     [=](Accumulator product, PerColumn bias, Tile cos, Tile sin, Number rotated_columns) {
                       const Value z = product + bias;
                       return where(column_index() < rotated_columns, rope(z, cos, sin, head_size), z);
                     }),
      Program::trace("rope_backward",
                     [=](Tile out, Tile d_out, PerColumn bias, PerRow sum_so_far, Tile cos, Tile sin) {
                       // RoPE is linear, so its gradient is the same at `out` as at z.
                       const Value dz = gradients({{rope(out, cos, sin, head_size), d_out}}, {out})[0];
                       return projection_backward(dz, out, d_out, bias, sum_so_far);
                     }),
      Program::trace("value_backward", [](Tile out, Tile d_out, PerColumn bias, PerRow sum_so_far) {
        return projection_backward(d_out, out, d_out, bias, sum_so_far);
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

}  // namespace

void before_attention_forward(const Context& context, const BeforeAttention& half) {
  Engine engine(context);
  const auto& [wq, wk, wv] = half.weights;
  // No GEMM of this layer precedes the norm, so it needs a pass, and that may as well apply the scale.
  const Buffer normalised = normalise(engine, {half.x, half.gain, half.scale}, half.eps, wq.dtype);
  engine.run(programs_for(half).project, product(normalised, {wq, wk, wv}),
             {half.bias, Operand::repeating(half.cos), Operand::repeating(half.sin),
              static_cast<double>(wq.rows + wk.rows)},
             {half.qkv});
}

void before_attention_backward(const Context& context, const BeforeAttention& half,
                               const BeforeAttentionGradients& d) {
  Engine engine(context);
  const int64_t tokens = half.x.rows;
  const DType dtype = half.weights[0].dtype;
  const Buffer dz = engine.allocate(dtype, tokens, half.qkv.columns);
  const Buffer sums = engine.allocate(DType::Float32, 3, tokens).transposed();

  Product dz_times_w;
  std::optional<Matrix> z_dot_dz;
  int64_t first = 0;
  for (int part = 0; part < 3; ++part) {
    const Matrix& weight = half.weights.at(part);
    const int64_t width = weight.rows;
    std::vector<Operand> operands = {half.qkv.column_range(first, width), d.qkv.at(part),
                                     column_range(half.bias, first, width), z_dot_dz};
    const bool rotated = part < 2;
    if (rotated)
      operands.insert(operands.end(), {Operand::repeating(half.cos), Operand::repeating(half.sin)});
    z_dot_dz = sums.column_range(part, 1);
    engine.run(rotated ? programs_for(half).rotated_backward : programs_for(half).plain_backward,
               Shape{tokens, width}, operands,
               {dz.column_range(first, width), z_dot_dz, column_range(d.bias, first, width)});
    dz_times_w.terms.push_back({dz.column_range(first, width), {weight.transposed()}});
    first += width;
  }

  std::optional<Buffer> residual;
  std::optional<Buffer> normalised;
  if (d.residual) residual = engine.packed(d.residual->dtype, *d.residual);
  if (d.weights) normalised = engine.allocate(dtype, tokens, half.x.columns);
  norm_backward(engine, {half.x, half.gain, half.scale}, {dz_times_w, z_dot_dz.value(), residual},
                {d.x, d.gain, normalised});
  if (d.weights && normalised) engine.matmul(dz.transposed(), normalised->transposed(), *d.weights);
}

}  // namespace stretto::detail
