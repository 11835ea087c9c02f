// The GatedNorm operation of stretto/recurrent.hpp.
#include "backend/recurrent.hpp"
#include "engine/engine.hpp"
#include "ops/arguments.hpp"
#include "ops/outputs.hpp"
#include "program/gradients.hpp"
#include "stretto/recurrent.hpp"
#include "support/memo.hpp"

namespace stretto {
namespace {

/// Checks the arguments, and lists the outputs.
GatedNormOutputs describe(const GatedNorm& call, GatedNormOutputs outputs, const detail::OutputList& list) {
  detail::require_floating("x", call.x);
  detail::require_matrix("z", call.z, {call.x.rows, call.x.columns}, "the shape of x");
  detail::require_vector("weight", call.weight, call.x.columns, "the width of x");
  const int64_t group = call.group_size.value_or(1);
  require(group > 0 && call.x.columns % group == 0, "`group_size` is ", group,
          ", but must divide the width of x, which is ", call.x.columns, ".");
  list.result("y", outputs.y, {call.x.dtype, detail::kTokens, call.x.columns});
  return outputs;
}

/// The operands are x, z, the weight and eps, and in the backward pass the gradient of y.
const Program& program_for(const GatedNorm& call, bool is_backward) {
  static Memo<Program> programs;
  const auto group = static_cast<int>(call.group_size == call.x.columns ? 0 : call.group_size.value_or(0));
  std::string key;
  add_to_key(key, group, call.norm_before_gate, call.gate, is_backward);
  return programs.get(key, [&] {
    return Program::build(is_backward ? "gated_norm_backward" : "gated_norm", [&] {
      const Tile x;
      const Tile z;
      const PerColumn weight;
      const Number eps;
      const Axis axis = group == 0 ? Axis::row() : Axis::head(group);
      const Value gate = call.gate == Gate::Silu ? silu(z) : sigmoid(z);
      const Value y = call.norm_before_gate ? rms_norm(x, eps, axis) * weight * gate
                                            : rms_norm(x * gate, eps, axis) * weight;
      return is_backward ? detail::gradients({{y, Tile()}}, {x, z, weight}) : Values{y};
    });
  });
}

}  // namespace

GatedNormOutputs allocate_outputs(const GatedNorm& call, const Allocator& allocate) {
  return describe(call, {}, {call.x.rows, allocate});
}

void forward(const Context& context, const GatedNorm& call, const GatedNormOutputs& outputs) {
  describe(call, outputs, {call.x.rows, detail::Direction::Forward});
  detail::Engine engine(context);
  if (engine.launch(detail::HeadNormParams{call, outputs.y, false, {}})) return;
  engine.run(program_for(call, false), Shape{call.x.rows, call.x.columns},
             {call.x, call.z, call.weight, call.eps}, {outputs.y});
}

void backward(const Context& context, const GatedNorm& call, const Matrix& d_y,
              const GatedNormGradients& gradients) {
  describe(call, {}, {call.x.rows, detail::Direction::Backward});
  detail::require_upstream("y", d_y, {call.x.rows, call.x.columns});
  detail::require_gradient("x", gradients.x, call.x);
  detail::require_gradient("z", gradients.z, call.z);
  detail::require_gradient("weight", gradients.weight, call.weight);
  detail::Engine engine(context);
  if (engine.launch(detail::HeadNormParams{call, d_y, true, gradients})) return;
  engine.run(program_for(call, true), Shape{call.x.rows, call.x.columns},
             {call.x, call.z, call.weight, call.eps, d_y}, {gradients.x, gradients.z, gradients.weight});
}

}  // namespace stretto
