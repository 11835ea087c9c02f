#include "ops/after_attention.hpp"

#include "ops/norm.hpp"
#include "ops/swiglu_programs.hpp"

namespace stretto::detail {
namespace {

std::optional<Matrix> half_of(const std::optional<Matrix>& pair, int which) {
  if (!pair) return std::nullopt;
  return pair->column_range(which * (pair->columns / 2), pair->columns / 2);
}

const SwigluPrograms& swiglu_of(const AfterAttention& half) {
  return swiglu_programs(half.w_gate.dtype, half.b_gate || half.b_up);
}

/// What the gate and up projections multiply, and the row scale that they must still apply.
struct MlpInput {
  Buffer values;
  Operand scale;
};

MlpInput project_out(Engine& engine, const AfterAttention& half, const Matrix& residual) {
  // The norm's scale commutes with the next GEMM, so this epilogue applies only the gain.
  static const Program program =
      Program::trace("out_residual_norm",
                     [](Accumulator product, PerColumn bias, Tile residual, PerColumn gain, Number eps) {
                       const Value h = product + bias + residual;
                       return Values{h, h * gain, rsqrt(mean(h * h) + eps)};
                     });
  const DType dtype = half.w_out.dtype;
  const auto project = [&](const Result& gained, const Result& scale) {
    engine.run(program, product(half.attention, {half.w_out}), {half.b_out, residual, half.gain, half.eps},
               {half.h, gained, scale});
  };
  if (dtype == DType::Float16) {
    // h * gain can overflow fp16 where the normalised value would not, so there the norm is not delayed.
    project(std::nullopt, std::nullopt);
    return {normalise(engine, {half.h, half.gain, half.scale}, half.eps, dtype), 1.0};
  }
  const Buffer gained = engine.allocate(dtype, half.h.rows, half.h.columns);
  project(gained, half.scale);
  return {gained, half.scale};
}

Buffer activate(Engine& engine, const AfterAttention& half, const MlpInput& input) {
  const SwigluPrograms& swiglu = swiglu_of(half);
  const bool keeps = half.kept && swiglu.keeps_activation;
  Buffer activation = keeps ? Buffer{half_of(half.kept, 1).value()}
                            : engine.allocate(input.values.dtype, half.h.rows, half.w_gate.rows);
  engine.run(swiglu.forward, product(input.values, {half.w_gate, half.w_up}),
             {input.scale, half.b_gate, half.b_up},
             {activation, half_of(half.kept, 0), keeps ? std::nullopt : half_of(half.kept, 1)});
  return activation;
}

void down_backward(Engine& engine, const AfterAttention& half, const AfterAttentionGradients& d,
                   const Matrix& dy, const Matrix& d_gate_up, const Matrix& z_dot_dz) {
  static const Program bias_program =
      Program::trace("bias_backward", [](Tile dy) { return sum(dy, Axis::column()); });

  const SwigluPrograms& swiglu = swiglu_of(half);
  const Matrix other = half_of(half.kept, 1).value();
  std::optional<Buffer> rebuilt;
  if (d.w_down && !swiglu.keeps_activation)
    rebuilt = engine.allocate(d_gate_up.dtype, dy.rows, half.w_gate.rows);
  const Buffer narrow_dy = engine.packed(d_gate_up.dtype, dy);
  engine.run(swiglu.backward, product(narrow_dy, {half.w_down.transposed()}),
             {half_of(half.kept, 0), other, half.b_gate, half.b_up},
             {half_of(d_gate_up, 0), half_of(d_gate_up, 1), z_dot_dz, std::optional<Matrix>(rebuilt),
              d.b_gate, d.b_up});
  const Matrix& activation = rebuilt ? *rebuilt : other;
  if (d.w_down) engine.matmul(narrow_dy.transposed(), activation.transposed(), *d.w_down);
  if (d.b_down) engine.run(bias_program, Shape{dy.rows, dy.columns}, {dy}, {d.b_down});
}

void mlp_backward(Engine& engine, const AfterAttention& half, const AfterAttentionGradients& d) {
  const int64_t tokens = half.h.rows;
  const int64_t width = half.w_gate.rows;
  const DType dtype = half.w_down.dtype;
  const Buffer dy = engine.packed(d.y.dtype, d.y);
  const Buffer d_gate_up = engine.allocate(dtype, tokens, 2 * width);
  const Buffer z_dot_dz = engine.allocate(DType::Float32, tokens, 1);
  down_backward(engine, half, d, dy, d_gate_up, z_dot_dz);

  std::optional<Buffer> normalised;
  if (d.w_gate_up) normalised = engine.allocate(dtype, tokens, half.h.columns);
  const Product dz_times_w{{{d_gate_up.column_range(0, width), {half.w_gate.transposed()}},
                            {d_gate_up.column_range(width, width), {half.w_up.transposed()}}}};
  norm_backward(engine, {half.h, half.gain, half.scale}, {dz_times_w, z_dot_dz, dy},
                {d.residual, d.gain, normalised, d.b_out});
  if (d.w_gate_up && normalised)
    engine.matmul(d_gate_up.transposed(), normalised->transposed(), *d.w_gate_up);
}

}  // namespace

void after_attention_forward(const Context& context, const AfterAttention& half, const Matrix& residual,
                             const Matrix& y) {
  static const Program down = Program::trace(
      "down_residual", [](Accumulator product, PerColumn bias, Tile h) { return product + bias + h; });
  Engine engine(context);
  const Buffer activation = activate(engine, half, project_out(engine, half, residual));
  engine.run(down, product(activation, {half.w_down}), {half.b_down, half.h}, {y});
}

void after_attention_backward(const Context& context, const AfterAttention& half,
                              const AfterAttentionGradients& d) {
  Engine engine(context);
  mlp_backward(engine, half, d);
  if (!d.attention && !d.w_out) return;
  const Buffer dh = engine.packed(half.w_out.dtype, d.residual);
  if (d.attention) engine.matmul(dh, half.w_out.transposed(), *d.attention);
  if (d.w_out) engine.matmul(dh.transposed(), half.attention.transposed(), *d.w_out);
}

}  // namespace stretto::detail
