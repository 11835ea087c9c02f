#include "stretto/moe.hpp"

#include <nanobind/stl/tuple.h>

#include <array>

#include "binding/operation.hpp"
#include "ops/moe/exchange.hpp"

namespace stretto::binding {
namespace {

constexpr Form kExperts{.rank = 3, .may_be_quantized = true};
constexpr std::array kPhases = {std::pair("all", MoePhase::All), std::pair("publish", MoePhase::Publish),
                                std::pair("compute", MoePhase::Compute),
                                std::pair("collect", MoePhase::Collect)};

constexpr std::array kGateLayouts = {std::pair("concatenated", GateLayout::Concatenated),
                                     std::pair("interleaved", GateLayout::Interleaved),
                                     std::pair("none", GateLayout::None)};

/// The records below a call's own are only read, so they are one of the arguments here.
struct MoeCall : Moe {
  std::optional<Matrix> records_below;
};

void peers(Fields& fields, std::optional<MoePeers>& target) {
  MoePeers peers;
  fields.addresses("peer_memory", peers.shared);
  fields.option("peer_bytes", peers.plan.shared_bytes);
  fields.option("rank", peers.rank);
  fields.option("max_tokens", peers.plan.tokens);
  fields.option("pass_rows", peers.plan.pass_rows);
  fields.option("passes", peers.plan.passes);
  fields.option("timeout", peers.timeout_seconds);
  fields.option("layer", peers.layer);
  fields.choice("phase", peers.phase, kPhases);
  if (!peers.shared.empty()) target = std::move(peers);
}

void arguments(Fields& fields, MoeCall& call) {
  fields.tensor("x", call.x, kByToken);
  fields.tensor("expert_ids", call.expert_ids, kByToken);
  fields.tensor("scores", call.scores, kByToken);
  fields.tensor("w13", call.w13, kExperts);
  fields.tensor("w2", call.w2, kExperts);
  fields.tensor("b13", call.b13, kMatrix);
  fields.tensor("b2", call.b2, kMatrix);
  fields.option("norm_eps", call.norm_eps);
  fields.tensor("norm_weight", call.norm_weight, kMatrix);
  fields.choice("gate_layout", call.gate_layout, kGateLayouts);
  fields.program("activation", call.activation);
  fields.operands(call.operands);
  fields.format("precision", call.precision);
  fields.option("training", call.training);
  fields.option("trains_operands", call.trains_operands);
  peers(fields, call.peers);
  fields.tensor("records_below", call.records_below, kMatrix);
}

void saved(Fields& fields, MoeOutputs& outputs) {
  std::optional<Matrix> memory;
  std::optional<Matrix> state;
  std::optional<Matrix> records;
  fields.tensor("gate_up", outputs.gate_up, kByToken);
  fields.tensor("stack_memory", memory, kVector);
  fields.tensor("stack_state", state, kMatrix);
  fields.tensor("records", records, kMatrix);
  if (memory) outputs.stack = {*memory, state.value_or(Matrix()), records.value_or(Matrix())};
}

void outputs(Fields& fields, MoeOutputs& outputs) {
  fields.tensor("y", outputs.y, kByToken);
  saved(fields, outputs);
}

void upstream(Fields& fields, Matrix& d_y) { fields.tensor("d_y", d_y, kByToken); }

void gradients(Fields& fields, MoeGradients& d) {
  bool adds_to_w13 = false;
  bool adds_to_w2 = false;
  fields.tensor("d_x", d.x, kByToken);
  fields.tensor("d_scores", d.scores, kByToken);
  fields.tensor("d_w13", d.w13, {.rank = 3});
  fields.tensor("d_w2", d.w2, {.rank = 3});
  fields.tensor("d_b13", d.b13, kMatrix);
  fields.tensor("d_b2", d.b2, kMatrix);
  fields.tensor("d_norm_weight", d.norm_weight, kMatrix);
  fields.tensor("d_operands", d.operands, kAnyShape);
  fields.option("adds_to_w13", adds_to_w13);
  fields.option("adds_to_w2", adds_to_w2);
  d.w13_store = adds_to_w13 ? Store::Add : Store::Overwrite;
  d.w2_store = adds_to_w2 ? Store::Add : Store::Overwrite;
}

void run_forward(const Context& context, const MoeCall& call, const MoeOutputs& given) {
  MoeOutputs outputs = given;
  if (outputs.stack) outputs.stack->below = call.records_below;
  forward(context, call, outputs);
}

void run_backward(const Context& context, const MoeCall& call, const MoeOutputs& outputs, const Matrix& d_y,
                  const MoeGradients& gradients) {
  backward(context, call, outputs, d_y, gradients);
}

void sizes(Fields& fields, MoeSizes& sizes) {
  fields.option("tokens", sizes.tokens);
  fields.option("hidden", sizes.hidden);
  fields.option("intermediate", sizes.intermediate);
  fields.option("experts", sizes.experts);
  fields.option("top_k", sizes.top_k);
  fields.option("ranks", sizes.ranks);
  fields.dtype("dtype", sizes.dtype);
  fields.option("pass_load", sizes.pass_load);
  fields.option("most_load", sizes.most_load);
}

nb::dict plan(const nb::dict& given) {
  const MoePlan plan = plan_moe(read_struct<MoeSizes, sizes>(given));
  nb::dict found;
  found["pass_rows"] = plan.pass_rows;
  found["passes"] = plan.passes;
  found["shared_bytes"] = plan.shared_bytes;
  found["scratch_bytes"] = plan.scratch_bytes;
  found["layer_bytes"] = plan.layer_bytes;
  return found;
}

/// Returns the shapes of a stack's state and of one call's records.
auto stack_shapes(int64_t passes) {
  return std::tuple(std::tuple(1, kActivationStackState), std::tuple(passes, kAllocationRecord));
}

auto stack_usage(nb::handle records) {
  TensorReader reader(TensorReader::Mode::Run);
  const auto [bytes, kept_rows, recomputed_rows] =
      activation_usage(reader.matrix(records, "records", kMatrix));
  return std::tuple(bytes, kept_rows, recomputed_rows);
}

void bind(nb::module_& module) {
  define("moe", run_forward, arguments, outputs);
  define("moe_backward", run_backward, arguments, saved, upstream, gradients);
  module.def("plan_moe", plan);
  module.def("moe_stack_shapes", stack_shapes);
  module.def("moe_stack_usage", stack_usage);
  // Python chooses a transport, explains a plan and decides what to patch by these.
  module.attr("GROUP_ROWS") = abi::kTileRows;
  module.attr("MAX_EXPERTS") = abi::kMaxGroups;
  module.attr("MAX_RANKS") = abi::kMaxRanks;
  module.attr("MAX_ROUTED_ROWS") = detail::kMaxRoutedRows;
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
