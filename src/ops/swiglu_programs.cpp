#include "ops/swiglu_programs.hpp"

#include <optional>

#include "program/gradients.hpp"
#include "program/trace.hpp"

namespace stretto::detail {
namespace {

// A gate nearer to zero is moved here, so that the activation still tells what up was.
constexpr double kSmallestGate = 0x1p-60;

Value swiglu(Value gate, Value up) { return silu(gate) * up; }

/// Backward divides the activation by the stored gate, so it must be made of exactly that value.
Value as_stored(Value gate, DType dtype) {
  return where(abs(gate) < kSmallestGate, kSmallestGate,
               dtype == DType::Float32 ? gate : round_to(gate, dtype));
}

/// `activation_dtype` is set if the activation is kept.
Program trace_forward(std::optional<DType> activation_dtype) {
  return Program::trace("gate_up_swiglu", [=](Accumulator gate_product, Accumulator up_product, PerRow scale,
                                              PerColumn b_gate, PerColumn b_up) {
    const Value exact = gate_product * scale;
    const Value gate = activation_dtype ? as_stored(exact, *activation_dtype) : exact;
    const Value up = up_product * scale;
    return Values{swiglu(gate + b_gate, up + b_up), gate, up};
  });
}

Values backward_results(Value d_gate, Value d_up, Value z_dz, Value activation) {
  return {d_gate, d_up, sum(z_dz), activation, sum(d_gate, Axis::column()), sum(d_up, Axis::column())};
}

Values backward_from_up(Accumulator d_activation, Tile gate, Tile up, PerColumn b_gate, PerColumn b_up) {
  const Value activation = swiglu(gate + b_gate, up + b_up);
  const Values dz = gradients({{activation, d_activation}}, {gate, up});
  return backward_results(dz[0], dz[1], gate * dz[0] + up * dz[1], activation);
}

/// The activation is up times silu(gate), and silu's derivative over silu needs only the gate.
Values backward_from_activation(Accumulator d_activation, Tile gate, Tile activation, PerColumn /*b_gate*/,
                                PerColumn /*b_up*/) {
  const Value open = sigmoid(gate);
  const Value up_d_up = d_activation * activation;
  const Value d_gate = up_d_up * (reciprocal(gate) + (1 - open));
  const Value d_up = d_activation * (gate * open);
  return backward_results(d_gate, d_up, gate * d_gate + up_d_up, activation);
}

SwigluPrograms trace_programs(std::optional<DType> activation_dtype) {
  return {activation_dtype.has_value(), trace_forward(activation_dtype),
          Program::trace("swiglu_backward", activation_dtype ? backward_from_activation : backward_from_up)};
}

}  // namespace

const SwigluPrograms& swiglu_programs(DType dtype, bool has_biases) {
  static const SwigluPrograms keeping_up = trace_programs(std::nullopt);
  static const SwigluPrograms in_bfloat16 = trace_programs(DType::BFloat16);
  static const SwigluPrograms in_float32 = trace_programs(DType::Float32);
  // In fp16 the activation would underflow. And z * dz would cancel if biases had to be taken out of it.
  if (dtype == DType::Float16 || has_biases) return keeping_up;
  return dtype == DType::BFloat16 ? in_bfloat16 : in_float32;
}

}  // namespace stretto::detail
