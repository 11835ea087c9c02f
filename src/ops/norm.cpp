#include "ops/norm.hpp"

#include "program/gradients.hpp"

namespace stretto::detail {
namespace {

void run_norm(Engine& engine, const Matrix& input, const Matrix& gain, float eps, const Matrix& output,
              const Result& scale) {
  static const Program program = Program::trace("rms_norm", [](Tile h, PerColumn gain, Number eps) {
    const Value scale = rsqrt(mean(h * h) + eps);
    return Values{h * scale * gain, scale};
  });
  engine.run(program, Shape{input.rows, input.columns}, {input, gain, eps}, {output, scale});
}

}  // namespace

Buffer normalise(Engine& engine, const Norm& norm, float eps, DType dtype) {
  Buffer normalised = engine.allocate(dtype, norm.input.rows, norm.input.columns);
  run_norm(engine, norm.input, norm.gain, eps, normalised, norm.scale);
  return normalised;
}

void rms_norm_forward(const Context& context, const Matrix& input, const Matrix& gain, float eps,
                      const Matrix& output) {
  Engine engine(context);
  run_norm(engine, input, gain, eps, output, std::nullopt);
}

void rms_norm_backward(const Context& context, const Matrix& input, const Matrix& gain, float eps,
                       const Matrix& d_output, const std::optional<Matrix>& d_input,
                       const std::optional<Matrix>& d_gain) {
  static const Program program =
      Program::trace("rms_norm_backward", [](Tile h, PerColumn gain, Number eps, Tile d_output) {
        return gradients({{rms_norm(h, eps) * gain, d_output}}, {h, gain});
      });
  Engine(context).run(program, Shape{input.rows, input.columns}, {input, gain, eps, d_output},
                      {d_input, d_gain});
}

void norm_backward(Engine& engine, const Norm& norm, const NormUpstream& upstream,
                   const NormGradients& gradients) {
  // A norm's backward needs the sum of normalised * d_normalised over a whole row, which no tile has.
  // But that sum equals the sum of z * dz, which whoever produced dz has taken already.
  static const Program program = Program::trace(
      "norm_backward",
      [](Accumulator d_normalised, Tile h, PerColumn gain, PerRow scale, PerRow z_dot_dz, Tile d_residual) {
        const Value unit = h * scale;
        const Value dh = (d_normalised * gain - unit * (z_dot_dz / column_count())) * scale + d_residual;
        return Values{dh, sum(d_normalised * unit, Axis::column()), unit * gain, sum(dh, Axis::column())};
      });
  engine.run(program, upstream.dz_times_w,
             {norm.input, norm.gain, norm.scale, upstream.z_dot_dz, upstream.residual},
             {gradients.input, gradients.gain, gradients.normalised, gradients.input_bias});
}

}  // namespace stretto::detail
