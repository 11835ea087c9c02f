#include "ops/normed_input.hpp"

namespace stretto::detail {
namespace {

void add_both(Engine& engine, const Product& product, const std::optional<Matrix>& rest,
              const std::optional<Matrix>& residual, const Matrix& out) {
  static const Program program = Program::trace(
      "two_addends", [](Accumulator product, Tile rest, Tile residual) { return product + rest + residual; });
  if (rest && residual) return engine.run(program, product, {rest, residual}, {out});
  add_to_product(engine, product, std::nullopt, rest ? rest : residual, out);
}

}  // namespace

Buffer projection_input(Engine& engine, const NormedInput& input, DType dtype) {
  if (!input.norm) return engine.packed(dtype, input.stream);
  Buffer normalised = engine.allocate(dtype, input.stream.rows, input.stream.columns);
  normalise(engine, *input.norm, input.stream, normalised, input.scale);
  return normalised;
}

Buffer projection_input_again(Engine& engine, const NormedInput& input, DType dtype) {
  return projection_input(engine, {input.stream, input.norm, std::nullopt}, dtype);
}

void normed_projections_backward(Engine& engine, const NormedInput& input, const Projections& projections,
                                 const NormedInputGradients& d, const GroupGradients& d_projections,
                                 const std::optional<Buffer>& at_hand) {
  const DType dtype = projections.dtype();
  const auto like_stream = [&] { return engine.allocate(dtype, input.stream.rows, input.stream.columns); };
  ProjectionsBackward backward(engine, projections, d.dz);
  const bool lacks_input = !at_hand && needs_input(d_projections);
  const bool writes_input = lacks_input && input.norm && (d.stream || d.gain);
  Buffer multiplied = writes_input ? like_stream() : at_hand.value_or(Buffer{});

  if (d.stream || d.gain) {
    const std::optional<Buffer> rest = backward.masked_term();
    std::optional<Buffer> residual;
    if (d.stream && d.residual) residual = engine.packed(d.residual->dtype, *d.residual);
    const NormGradients gradients{d.stream, d.gain,
                                  writes_input ? std::optional<Matrix>(multiplied) : std::nullopt};
    if (!input.norm) {
      add_both(engine, backward.product(), rest, residual, d.stream.value());
    } else if (d.z_dot_dz || !d.stream) {
      norm_backward(engine, *input.norm, input.stream, input.scale.value(),
                    {backward.product(), rest, d.z_dot_dz, residual}, gradients);
    } else {
      const Buffer d_normalised = like_stream();
      add_to_product(engine, backward.product(), std::nullopt, rest, d_normalised);
      norm_backward(engine, *input.norm, input.stream, d_normalised, residual, gradients);
    }
  }
  if (lacks_input && !writes_input) multiplied = projection_input_again(engine, input, dtype);
  backward.find_gradients(multiplied, d_projections);
}

}  // namespace stretto::detail
