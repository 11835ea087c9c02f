// The DecayGate operation of stretto/recurrent.hpp.
#include "engine/engine.hpp"
#include "ops/arguments.hpp"
#include "ops/outputs.hpp"
#include "program/gradients.hpp"
#include "stretto/recurrent.hpp"
#include "support/memo.hpp"

namespace stretto {
namespace {

/// Checks the arguments, and lists the outputs.
DecayGateOutputs describe(const DecayGate& call, DecayGateOutputs outputs, const detail::OutputList& list) {
  detail::require_floating("x", call.x);
  detail::require_vector("rate", call.rate, call.x.columns, "the width of x");
  detail::require_vector("bias", call.bias, call.x.columns, "the width of x");
  list.result("log_decay", outputs.log_decay, {DType::Float32, detail::kTokens, call.x.columns});
  return outputs;
}

/// The operands are x, the rate, the bias and the bound, and in the backward pass the result's gradient.
const Program& program_for(const DecayGate& call, bool is_backward) {
  static Memo<Program> programs;
  std::string key;
  add_to_key(key, call.lower_bound.has_value(), is_backward);
  return programs.get(key, [&] {
    return Program::build(is_backward ? "decay_gate_backward" : "decay_gate", [&] {
      const Tile x;
      const PerColumn rate;
      const PerColumn bias;
      const Number bound;
      const Value log_decay =
          call.lower_bound ? bound * sigmoid(rate * (x + bias)) : -rate * softplus(x + bias);
      return is_backward ? detail::gradients({{log_decay, Tile()}}, {x, rate, bias}) : Values{log_decay};
    });
  });
}

}  // namespace

DecayGateOutputs allocate_outputs(const DecayGate& call, const Allocator& allocate) {
  return describe(call, {}, {call.x.rows, allocate});
}

void forward(const Context& context, const DecayGate& call, const DecayGateOutputs& outputs) {
  describe(call, outputs, {call.x.rows, detail::Direction::Forward});
  detail::Engine(context).run(program_for(call, false), Shape{call.x.rows, call.x.columns},
                              {call.x, call.rate, call.bias, call.lower_bound.value_or(0)},
                              {outputs.log_decay});
}

void backward(const Context& context, const DecayGate& call, const Matrix& d_log_decay,
              const DecayGateGradients& gradients) {
  describe(call, {}, {call.x.rows, detail::Direction::Backward});
  detail::require_upstream("log_decay", d_log_decay, {call.x.rows, call.x.columns});
  detail::require_gradient("x", gradients.x, call.x);
  detail::require_gradient("rate", gradients.rate, call.rate);
  detail::require_gradient("bias", gradients.bias, call.bias);
  detail::Engine(context).run(program_for(call, true), Shape{call.x.rows, call.x.columns},
                              {call.x, call.rate, call.bias, call.lower_bound.value_or(0), d_log_decay},
                              {gradients.x, gradients.rate, gradients.bias});
}

}  // namespace stretto
