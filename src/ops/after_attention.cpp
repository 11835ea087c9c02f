#include "ops/after_attention.hpp"

#include "ops/norm.hpp"
#include "program/trace.hpp"

namespace stretto::detail {
namespace {

// A gate nearer to zero is moved here, so that the activation still tells what up was.
constexpr double kSmallestGate = 0x1p-60;

std::optional<Matrix> half_of(const std::optional<Matrix>& gate_up, int which) {
  if (!gate_up) return std::nullopt;
  return gate_up->column_range(which * (gate_up->columns / 2), gate_up->columns / 2);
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

/// The backward pass needs up only as up * sigmoid(gate), which is the activation over the gate. So keeping
/// the activation instead of up saves writing one of them in each direction. In fp16 it would underflow.
bool keeps_activation(const AfterAttention& half) { return half.w_gate.dtype != DType::Float16; }

Program trace_swiglu(bool keeps_activation) {
  return Program::trace("gate_up_swiglu", [=](Accumulator gate_product, Accumulator up_product, PerRow scale,
                                              PerColumn b_gate, PerColumn b_up) {
    const Value exact_gate = gate_product * scale + b_gate;
    const Value up = up_product * scale + b_up;
    const Value gate =
        keeps_activation ? where(abs(exact_gate) < kSmallestGate, kSmallestGate, exact_gate) : exact_gate;
    return Values{silu(gate) * up, gate, up};
  });
}

Program trace_swiglu_backward(bool keeps_activation) {
  return Program::trace("swiglu_backward", [=](Accumulator d_activation, Tile gate, Tile other,
                                               PerColumn b_gate, PerColumn b_up) {
    const Value open = sigmoid(gate);
    const Value passed = keeps_activation ? other * reciprocal(gate) : other * open;
    const Value activation = keeps_activation ? Value(other) : gate * passed;
    const Value gated = gate * open;
    const Value d_gate = d_activation * passed * (1 + gate - gated);
    const Value d_up = d_activation * gated;
    // up * d_up is activation * d_activation. The norm's backward wants z without the biases.
    const Value z_dot_dz = sum(d_activation * activation + gate * d_gate - b_gate * d_gate - b_up * d_up);
    return Values{d_gate, d_up, z_dot_dz, activation, sum(d_gate, Axis::column()), sum(d_up, Axis::column())};
  });
}

Buffer activate(Engine& engine, const AfterAttention& half, const MlpInput& input) {
  static const Program for_activation = trace_swiglu(true);
  static const Program for_up = trace_swiglu(false);
  const bool keeps = half.kept && keeps_activation(half);
  Buffer activation = keeps ? Buffer{half_of(half.kept, 1).value()}
                            : engine.allocate(input.values.dtype, half.h.rows, half.w_gate.rows);
  engine.run(keeps_activation(half) ? for_activation : for_up,
             product(input.values, {half.w_gate, half.w_up}), {input.scale, half.b_gate, half.b_up},
             {activation, half_of(half.kept, 0), keeps ? std::nullopt : half_of(half.kept, 1)});
  return activation;
}

void down_backward(Engine& engine, const AfterAttention& half, const AfterAttentionGradients& d,
                   const Matrix& dy, const Matrix& d_gate_up, const Matrix& z_dot_dz) {
  static const Program from_activation = trace_swiglu_backward(true);
  static const Program from_up = trace_swiglu_backward(false);
  static const Program bias_program =
      Program::trace("bias_backward", [](Tile dy) { return sum(dy, Axis::column()); });

  const Matrix other = half_of(half.kept, 1).value();
  std::optional<Buffer> rebuilt;
  if (d.w_down && !keeps_activation(half))
    rebuilt = engine.allocate(d_gate_up.dtype, dy.rows, half.w_gate.rows);
  const Buffer narrow_dy = engine.packed(d_gate_up.dtype, dy);
  engine.run(keeps_activation(half) ? from_activation : from_up,
             product(narrow_dy, {half.w_down.transposed()}),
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
