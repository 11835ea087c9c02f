#include "ops/moe/arguments.hpp"

#include <algorithm>
#include <cmath>

#include "ops/arguments.hpp"
#include "ops/moe/programs.hpp"
#include "ops/moe/routes.hpp"
#include "support/arithmetic.hpp"

namespace stretto {
namespace detail {
namespace {

constexpr int64_t kMaxPaddingOfAnExpert = abi::kTileRows - 1;

GateUpForm form_of(const Moe& call) { return {call.gate_layout, call.x.dtype}; }

const char* meaning_of(GateLayout layout) {
  if (layout == GateLayout::None)
    return "for each expert up's rows, as `gate_layout` says that there is no gate";
  return layout == GateLayout::Interleaved
             ? "for each expert the rows of gate and up in turn"
             : "for each expert the gate's rows, then up's. For experts without a gate, set `gate_layout`";
}

void require_dense(const char* name, const MatrixStack& stack) {
  const Matrix& first = stack.first;
  require((is_contiguous(first) || is_contiguous(first.transposed())) &&
              (stack.count == 1 || stack.stride == first.rows * first.columns),
          "`", name, "` has strides of ", stack.stride, ", ", first.row_stride, " and ", first.column_stride,
          ", but it or its transpose must be contiguous.");
}

void require_stack(const char* name, const MatrixStack& stack, int64_t count, Shape shape,
                   const char* meaning) {
  require(stack.count == count && stack.first.rows == shape.rows && stack.first.columns == shape.columns, "`",
          name, "` has shape [", stack.count, ", ", stack.first.rows, ", ", stack.first.columns,
          "], but must be [", count, ", ", shape.rows, ", ", shape.columns, "]: ", meaning, ".");
}

void check_weights(const Moe& call) {
  for (const auto& [name, weights] : {std::pair("w13", call.w13), std::pair("w2", call.w2)}) {
    require_floating(name, weights, true);
    const DType dtype = weights.first.dtype;
    if (is_quantized(dtype)) continue;
    require_dtype(dtype == call.x.dtype, "`", name, "` is ", dtype, ", but `x` is ", call.x.dtype,
                  ". Cast one, or use autocast.");
    require_dense(name, weights);
  }
  const int64_t experts = call.w2.count;
  const int64_t width = call.x.columns;
  const int64_t inner = call.w2.first.columns;
  require_stack("w2", call.w2, experts, {width, inner},
                "experts, the width of `x`, and the experts' own width");
  const int64_t rows = form_of(call).inputs() * inner;
  require_stack("w13", call.w13, experts, {rows, width}, meaning_of(call.gate_layout));
  require(experts > 0 && width > 0 && inner > 0 && experts <= abi::kMaxGroups, "`w2` has shape [", experts,
          ", ", width, ", ", inner, "], but must not be empty or have more than ", abi::kMaxGroups,
          " experts. Spread more than that over ranks.");
  require_matrix("b13", call.b13, {experts, rows}, "a row for each expert");
  require_matrix("b2", call.b2, {experts, width}, "a row for each expert");
  require_matrix("norm_weight", call.norm_weight, {experts, width}, "a row for each expert");
  require(call.norm_eps || !call.norm_weight,
          "`norm_weight` is given, but `norm_eps` is not. Pass that too, such as 1e-6.");
  const double eps = call.norm_eps.value_or(0);
  require(eps >= 0 && std::isfinite(eps), "`norm_eps` is ", eps,
          ", but must be a small number that is not negative.");
}

void check_routes(const Moe& call) {
  const Matrix& ids = call.expert_ids;
  require_dtype(ids.dtype == DType::Int32 || ids.dtype == DType::Int64, "`expert_ids` is ", ids.dtype,
                ", but must be int32 or int64. Cast it.");
  require_shape("`expert_ids`", ids, call.x.rows, ids.columns);
  require(ids.columns > 0, "`expert_ids` is ", ids, ", but each token needs a route. Pass -1.");
  require_matrix("scores", call.scores, {ids.rows, ids.columns}, "one for each of `expert_ids`");
  require_at_most("The number of routes in `expert_ids`", ids.rows * ids.columns,
                  kMaxRoutedRows - (call.w2.count - 1) * kMaxPaddingOfAnExpert, "Split the call by tokens.");
  require_contiguous("expert_ids", ids);
  require_contiguous("scores", call.scores);
}

void check_activation(const Moe& call) {
  const Program& activation = call.activation;
  const bool has_gate = call.gate_layout != GateLayout::None;
  require(has_gate || activation.accumulators() == 1,
          "`gate_layout` says that there is no gate, but `activation` takes ", activation.accumulators(),
          " values, as the default does. Pass a function of up alone.");
  require(activation.accumulators() == form_of(call).inputs() &&
              activation.results() == std::vector{Extent::Tile},
          "`activation` must take ", has_gate ? "two accumulators" : "one accumulator",
          ", and give one result with a value for each element.");
  const std::vector<Extent>& operands = activation.operands();
  require(std::none_of(operands.begin(), operands.end(), has_rows),
          "An operand of `activation` has a value for each row, but an expert's rows are not the tokens.");
  require(call.operands.size() == operands.size() &&
              (call.trains_operands.empty() || call.trains_operands.size() == operands.size()),
          "`activation` has ", operands.size(), " operand(s), but `operands` has ", call.operands.size(),
          " and `trains_operands` ", call.trains_operands.size(), ".");
  activation_programs(activation, form_of(call));
}

void check_peers(const MoePeers& peers) {
  require(peers.rank >= 0 && peers.rank < count_of(peers.shared), "`rank` is ", peers.rank,
          ", but `shared` has ", peers.shared.size(), " rank(s).");
  require(peers.plan.passes > 0 && peers.plan.pass_rows > 0 && peers.plan.pass_rows % abi::kTileRows == 0,
          "The peers' `plan` must come from plan_moe.");
  require(peers.timeout_seconds > 0 && peers.timeout_seconds <= 1e9, "`timeout_seconds` is ",
          peers.timeout_seconds, ", but must be positive and at most 1e9.");
}

void check_stack(const Moe& call, const ActivationStack& stack) {
  require(stack.memory.dtype == call.x.dtype, "The stack's `memory` is ", stack.memory.dtype, ", but `x` is ",
          call.x.dtype, ".");
  require_contiguous("memory", stack.memory);
  const auto require_table = [](const char* name, const Matrix& table, int64_t rows, int64_t columns) {
    require(table.dtype == DType::Int64 && table.rows == rows && rows > 0 && table.columns == columns &&
                is_contiguous(table),
            "The stack's `", name, "` is ", table, ", but must be ", rows, " x ", columns,
            " int64 and contiguous.");
  };
  require_table("state", stack.state, 1, kActivationStackState);
  require_table("records", stack.records, call.peers ? call.peers->plan.passes : 1, kAllocationRecord);
  if (stack.below) require_table("below", *stack.below, stack.below->rows, kAllocationRecord);
}

/// Interleaved gate and up are read as words that hold a pair.
void require_whole_words(const char* name, const Matrix& matrix) {
  require(reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) == 0 && is_contiguous(matrix),
          "With interleaved gate and up, `", name, "` must be contiguous and aligned to 4 bytes.");
}

/// Checks the arguments, and lists the outputs.
MoeOutputs describe(const Moe& call, MoeOutputs outputs, const OutputList& list, bool keeps_gate_up) {
  require_floating("x", call.x);
  require_precision(call.precision, call.training);
  check_weights(call);
  check_routes(call);
  check_activation(call);
  if (call.peers) check_peers(*call.peers);
  if (outputs.stack) check_stack(call, *outputs.stack);

  // There is room for every route, and for padding each expert's routes to whole tiles.
  const OutputSize routed_rows(call.w2.count * kMaxPaddingOfAnExpert, call.expert_ids.columns);
  list.result("y", outputs.y, {call.x.dtype, kTokens, call.x.columns});
  list.saved("gate_up", outputs.gate_up, keeps_gate_up && !call.peers && !outputs.stack,
             {call.x.dtype, routed_rows, call.w13.first.rows});
  if (form_of(call).has_words() && outputs.gate_up) require_whole_words("gate_up", *outputs.gate_up);
  if (form_of(call).has_words() && outputs.stack) require_whole_words("memory", outputs.stack->memory);
  return outputs;
}

}  // namespace

void check_call(const Moe& call, const MoeOutputs& outputs, Direction direction) {
  describe(call, outputs, {call.x.rows, direction}, outputs.gate_up.has_value());
}

void check_gradients(const Moe& call, const Matrix& d_y, const MoeGradients& gradients) {
  require_precision(call.precision, true);
  require_upstream("y", d_y, {call.x.rows, call.x.columns});
  require_gradient("x", gradients.x, call.x);
  require_gradient("scores", gradients.scores, call.scores);
  require_gradient("b13", gradients.b13, call.b13);
  require_gradient("b2", gradients.b2, call.b2);
  require_gradient("norm_weight", gradients.norm_weight, call.norm_weight);
  const auto check_weight = [](const char* name, const std::optional<MatrixStack>& gradient,
                               const MatrixStack& weights) {
    if (!gradient) return;
    require(!is_quantized(weights.first.dtype), "`", name, "` is asked for, but its weight is quantized.");
    require_floating(name, *gradient);
    require_stack(name, *gradient, weights.count, {weights.first.rows, weights.first.columns},
                  "the shape of its weight");
    require_dense(name, *gradient);
  };
  check_weight("gradients.w13", gradients.w13, call.w13);
  check_weight("gradients.w2", gradients.w2, call.w2);
  require(gradients.operands.empty() || gradients.operands.size() == call.operands.size(),
          "`gradients.operands` has ", gradients.operands.size(), " entries, but must have none or ",
          call.operands.size(), ".");
  for (size_t i = 0; i < gradients.operands.size(); ++i) {
    const std::optional<Matrix>& gradient = gradients.operands[i];
    require_gradient("operands", gradient, call.operands[i].matrix);
    require_dtype(!gradient || gradient->dtype == DType::Float32, "The gradient of operand ", i,
                  " must be float32.");
  }
}

}  // namespace detail

MoeOutputs allocate_outputs(const Moe& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.x.rows, allocate}, call.training);
}

}  // namespace stretto
