// The forward and backward passes of the Moe operation, on one rank and with peers.
#include "stretto/moe.hpp"

#include "engine/fault.hpp"
#include "engine/validate.hpp"
#include "ops/moe/arguments.hpp"
#include "ops/moe/exchange.hpp"

namespace stretto {
namespace detail {
namespace {

Matrix as_column(const Matrix& contiguous) {
  return Matrix::row_major(contiguous.data, contiguous.dtype, contiguous.rows * contiguous.columns, 1);
}

/// Gives matrices with a single row or column, and a stack of one, the strides that kernels expect.
MatrixStack with_usual_strides(MatrixStack stack) {
  Matrix& first = stack.first;
  if (is_quantized(first.dtype)) return stack;
  if (first.rows == 1 || first.columns == 1)
    first = Matrix::row_major(first.data, first.dtype, first.rows, first.columns);
  stack.stride = first.rows * first.columns;
  return stack;
}

Experts experts_of(const Moe& moe) {
  return {.count = moe.w2.count,
          .w13 = with_usual_strides(moe.w13),
          .w2 = with_usual_strides(moe.w2),
          .b13 = moe.b13,
          .b2 = moe.b2,
          .norm_gain = moe.norm_weight,
          .norm_eps = moe.norm_eps,
          .activation = moe.activation,
          .operands = moe.operands,
          .dtype = moe.x.dtype,
          .precision = moe.precision,
          .gate_layout = moe.gate_layout};
}

bool takes(const MoePeers& peers, MoePhase phase) {
  return peers.phase == MoePhase::All || peers.phase == phase;
}

Routes own_routes(Engine& engine, const Moe& moe, abi::RangeFault* fault) {
  const int64_t rows = rows_for(moe.expert_ids.rows * moe.expert_ids.columns, moe.w2.count);
  return {engine, moe.expert_ids, 0, moe.w2.count, {rows, 1}, nullptr, fault};
}

/// Finds where a pass's gate and up are kept, and owns the tables that say so.
class SavedGateUp {
 public:
  SavedGateUp(Engine& engine, const Moe& moe, const MoeOutputs& outputs, const Pass& pass, bool is_new) {
    if (outputs.gate_up) {
      kept_.gate_up = {outputs.gate_up->row_range(0, pass.rows()), pass.row_count};
      return;
    }
    if (!outputs.stack) {
      kept_.lost_count = pass.row_count;
      return;
    }

    const ActivationStack& stack = *outputs.stack;
    const int64_t columns = moe.w13.first.rows;
    const int64_t rows = stack.memory.rows * stack.memory.columns / columns;
    const Matrix matrix = Matrix::row_major(stack.memory.data, stack.memory.dtype,
                                            std::min<int64_t>(rows, kMaxStackRows), columns);
    places_ = engine.allocate(DType::Int64, pass.rows(), 1);
    counts_ = engine.allocate(DType::Int32, 2, 1);
    abi::AllocationRecord* record = static_cast<abi::AllocationRecord*>(stack.records.data) + pass.number;
    const abi::AllocationRecord* last_below =
        stack.below ? static_cast<const abi::AllocationRecord*>(stack.below->data) + stack.below->rows - 1
                    : nullptr;
    engine.launch(abi::StackAllocate{.below = pass.number > 0 ? record - 1 : last_below,
                                     .allocation = record,
                                     .record = static_cast<abi::StackRecord*>(stack.state.data),
                                     .is_new = is_new,
                                     .row_bytes = columns * size_of(matrix.dtype),
                                     .stack_rows = static_cast<int>(matrix.rows),
                                     .pass_rows = static_cast<int>(pass.rows()),
                                     .row_count = count_in(pass.row_count),
                                     .places = static_cast<abi::Index*>(places_.data),
                                     .kept_rows = static_cast<int*>(counts_.data),
                                     .lost_rows = static_cast<int*>(counts_.row_range(1, 1).data)});
    if (rows > 0) kept_.gate_up = {matrix, counts_.row_range(0, 1), places_};
    kept_.lost_count = counts_.row_range(1, 1);
  }

  [[nodiscard]] const Kept& kept() const { return kept_; }

 private:
  static constexpr int64_t kMaxStackRows = int64_t{1} << 30;

  Buffer places_;
  Buffer counts_;
  Kept kept_;
};

/// Sets the parameters' gradients to zero, for a call with no tokens at all.
void clear(Engine& engine, const Experts& experts, const MoeGradients& gradients) {
  for (const auto& [matrices, store] :
       {std::pair(gradients.w13, gradients.w13_store), std::pair(gradients.w2, gradients.w2_store)}) {
    if (!matrices || store == Store::Add) continue;
    const Matrix all =
        Matrix::row_major(matrices->first.data, matrices->first.dtype, experts.count, matrices->stride);
    for (int64_t first = 0; first < all.columns; first += kMaxSize)
      engine.copy(0.0, all.column_range(first, std::min(all.columns - first, kMaxSize)));
  }
  for (const std::optional<Matrix>& vectors : {gradients.b13, gradients.b2, gradients.norm_weight}) {
    if (vectors) engine.copy(0.0, *vectors);
  }
}

void forward_alone(Engine& engine, const Moe& moe, const MoeOutputs& outputs) {
  const Experts experts = experts_of(moe);
  const Matrix& y = outputs.y;
  const Routes routes = own_routes(engine, moe, expert_fault(engine.context()));
  const Pass pass = routes.pass(0);
  const SavedGateUp saved(engine, moe, outputs, pass, true);
  if (moe.x.rows == 0) return;
  const Buffer x = engine.packed(moe.x.dtype, moe.x);
  const Buffer out = engine.allocate(y.dtype, pass.rows(), y.columns);
  ExpertPass(engine, experts, pass, {x, pass.tokens}, saved.kept()).forward({out});
  combine(engine, out, routes.places(), moe.scores, std::nullopt, y);
}

void backward_alone(Engine& engine, const Moe& moe, const MoeOutputs& outputs, const Matrix& given_dy,
                    const MoeGradients& gradients) {
  const Experts experts = experts_of(moe);
  if (moe.x.rows == 0) return clear(engine, experts, gradients);
  const Routes routes = own_routes(engine, moe, nullptr);
  const Pass pass = routes.pass(0);
  const Buffer x = engine.packed(moe.x.dtype, moe.x);
  const Buffer dy = engine.packed(x.dtype, given_dy);
  const Buffer dx = engine.allocate(x.dtype, gradients.x ? pass.rows() : 0, x.columns);
  const Buffer d_scores = engine.allocate(DType::Float32, pass.rows(), 1);
  ExpertPass(engine, experts, pass, {x, pass.tokens}, SavedGateUp(engine, moe, outputs, pass, false).kept())
      .backward({{dy, pass.tokens}, as_column(moe.scores), std::nullopt},
                gradients.x ? std::optional(RoutedRows{dx}) : std::nullopt,
                gradients.scores ? std::optional<Matrix>(d_scores) : std::nullopt, gradients);
  if (gradients.x) combine(engine, dx, routes.places(), std::nullopt, std::nullopt, *gradients.x);
  if (gradients.scores) {
    const Matrix by_route = as_column(*gradients.scores);
    engine.copy(0.0, by_route);
    engine.run(
        expert_programs().copy_column, Shape{pass.rows(), 1}, {d_scores},
        {Result::scattered({by_route.data, by_route.dtype, pass.rows(), by_route.rows, 0, 1}, pass.routes)},
        pass.row_count);
  }
}

void forward_with_peers(Engine& engine, const Moe& moe, const MoePeers& peers, const MoeOutputs& outputs) {
  const Experts experts = experts_of(moe);
  const Matrix& y = outputs.y;
  Exchange exchange(engine, peers, experts, moe.expert_ids, false);
  if (takes(peers, MoePhase::Publish)) exchange.publish(moe.x, std::nullopt, std::nullopt);
  if (takes(peers, MoePhase::Compute)) {
    const Routes routes = exchange.route();
    const Buffer x = engine.allocate(y.dtype, peers.plan.pass_rows, y.columns);
    for (int64_t number = 0; number < peers.plan.passes; ++number) {
      const Pass pass = routes.pass(number);
      ExpertPass(engine, experts, pass, exchange.x(pass, x),
                 SavedGateUp(engine, moe, outputs, pass, true).kept())
          .forward(exchange.results(pass));
    }
    exchange.close();
  }
  if (takes(peers, MoePhase::Collect)) exchange.collect(moe.scores, y, std::nullopt);
}

/// Finds every gradient that a peer may want, whether this rank does or not.
void backward_with_peers(Engine& engine, const Moe& moe, const MoePeers& peers, const MoeOutputs& outputs,
                         const Matrix& given_dy, const MoeGradients& gradients) {
  const Experts experts = experts_of(moe);
  Exchange exchange(engine, peers, experts, moe.expert_ids, true);
  if (takes(peers, MoePhase::Publish)) exchange.publish(moe.x, given_dy, moe.scores);
  if (takes(peers, MoePhase::Compute)) {
    const Routes routes = exchange.route();
    const Buffer scores = exchange.all_scores();
    const Buffer x = engine.allocate(moe.x.dtype, peers.plan.pass_rows, moe.x.columns);
    const Buffer dy = engine.allocate(x.dtype, x.rows, x.columns);
    const Buffer d_scores = engine.allocate(DType::Float32, x.rows, 1);
    for (int64_t number = 0; number < peers.plan.passes; ++number) {
      const Pass pass = routes.pass(number);
      ExpertPass(engine, experts, pass, exchange.x(pass, x),
                 SavedGateUp(engine, moe, outputs, pass, false).kept())
          .backward({exchange.dy(pass, dy), as_column(scores), exchange.error()}, exchange.results(pass),
                    d_scores, gradients);
      exchange.send_score_gradients(pass, d_scores);
    }
    exchange.close();
  }
  if (takes(peers, MoePhase::Collect)) exchange.collect(std::nullopt, gradients.x, gradients.scores);
}

}  // namespace
}  // namespace detail

Program swiglu() {
  static const Program program =
      Program::trace("epilogue", [](Accumulator gate, Accumulator up) { return silu(gate) * up; });
  return program;
}

void forward(const Context& context, const Moe& call, const MoeOutputs& outputs) {
  detail::check_call(call, outputs, detail::Direction::Forward);
  if (call.training) {
    // An activation whose backward pass would be too large is refused now, before any state has changed.
    detail::Flags wanted = call.trains_operands;
    wanted.resize(call.operands.size());
    detail::require_runnable(
        context, detail::activation_backward(call.activation, {call.gate_layout, call.x.dtype}, wanted));
  }
  detail::Engine engine(context);
  if (call.peers) {
    detail::forward_with_peers(engine, call, *call.peers, outputs);
  } else {
    detail::forward_alone(engine, call, outputs);
  }
  detail::throw_cpu_fault();
}

void backward(const Context& context, const Moe& call, const MoeOutputs& outputs, const Matrix& d_y,
              const MoeGradients& gradients) {
  detail::check_call(call, outputs, detail::Direction::Backward);
  detail::check_gradients(call, d_y, gradients);
  MoeGradients targets = gradients;
  targets.operands.resize(call.operands.size());
  if (targets.w13) targets.w13 = detail::with_usual_strides(*targets.w13);
  if (targets.w2) targets.w2 = detail::with_usual_strides(*targets.w2);

  detail::Engine engine(context);
  for (const std::optional<Matrix>& operand : targets.operands) {
    if (operand && (!call.peers || detail::takes(*call.peers, MoePhase::Compute))) engine.copy(0.0, *operand);
  }
  if (!call.peers) return detail::backward_alone(engine, call, outputs, d_y, targets);
  detail::backward_with_peers(engine, call, *call.peers, outputs, d_y, targets);
  detail::throw_cpu_fault();
}

}  // namespace stretto
