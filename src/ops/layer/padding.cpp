// The Unpad and Repad operations of stretto/padding.hpp.
#include "stretto/padding.hpp"

#include <limits>

#include "engine/engine.hpp"
#include "engine/fault.hpp"
#include "ops/arguments.hpp"
#include "ops/outputs.hpp"

namespace stretto {
namespace detail {
namespace {

void check_padding(const Padding& padding) {
  for (const auto& [name, indices] :
       {std::pair("tokens", padding.tokens), std::pair("skipped", padding.skipped),
        std::pair("places", padding.places)}) {
    require_dtype(indices.dtype == DType::Int64, "`", name, "` is ", indices.dtype, ", but must be int64.");
    require(indices.columns == 1, "`", name, "` is ", indices, ", but must have one column.");
    require_contiguous(name, indices);
  }
  require(padding.tokens.rows + padding.skipped.rows == padding.places.rows, "`tokens` and `skipped` list ",
          padding.tokens.rows, " and ", padding.skipped.rows, " rows, but must list all ",
          padding.places.rows, " that `places` has.");
}

/// Row i of `to` becomes row `rows[i]` of `from`. If that is negative, it becomes row i of `fill` or zeros.
void copy_rows(Engine& engine, const Matrix& from, const Matrix& rows, const std::optional<Matrix>& fill,
               const Matrix& to) {
  static const Program program = Program::trace(
      "copy_rows", [](Tile values, PerRow row, Tile fill) { return where(row < 0, fill, values); });
  engine.run(program, Shape{to.rows, to.columns}, {Operand::gathered(from, rows), rows, fill}, {to});
}

UnpadOutputs describe(const Unpad& call, UnpadOutputs outputs, const OutputList& list) {
  check_padding(call.padding);
  require_matrix("x", call.x, {call.padding.places.rows, call.x.columns}, "a row for each of `places`");
  list.result("y", outputs.y, {call.x.dtype, call.padding.tokens.rows, call.x.columns});
  return outputs;
}

RepadOutputs describe(const Repad& call, RepadOutputs outputs, const OutputList& list) {
  check_padding(call.padding);
  const Shape whole{call.padding.places.rows, call.x.columns};
  require_matrix("x", call.x, {call.padding.tokens.rows, whole.columns}, "a row for each of `tokens`");
  require_matrix("fill", call.fill, whole, "a row for each of `places`, as wide as x");
  list.result("y", outputs.y, {call.x.dtype, whole.rows, whole.columns});
  return outputs;
}

/// Like `copy_rows` for the tokens, but a gradient at the padding is a fault. The NaN tells other ranks.
void copy_checked_gradient(Engine& engine, const Padding& padding, const Matrix& d_y, const Matrix& d_x) {
  static const Program count = Program::trace("gradient_at_padding", [](Tile gradient) {
    // A NaN does not count, because an overflow under a loss scale can put one anywhere.
    const Value has_any = sum(abs(gradient) > 0) > 0;
    return Values{has_any, sum(has_any, Axis::column())};
  });
  static const Program copy = Program::trace("copy_unless_faulty", [](Tile gradient, Number faulty_rows) {
    return where(faulty_rows > 0, std::numeric_limits<double>::quiet_NaN(), gradient);
  });
  const Buffer faulty_rows = engine.allocate(DType::Float32, 1, 1);
  engine.run(count, Shape{padding.skipped.rows, d_y.columns}, {Operand::gathered(d_y, padding.skipped)},
             {padding_fault(engine.context(), padding.skipped.rows), faulty_rows});
  engine.run(copy, Shape{d_x.rows, d_x.columns}, {Operand::gathered(d_y, padding.tokens), faulty_rows},
             {d_x});
  throw_cpu_fault();
}

}  // namespace
}  // namespace detail

UnpadOutputs allocate_outputs(const Unpad& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.x.rows, allocate});
}

void forward(const Context& context, const Unpad& call, const UnpadOutputs& outputs) {
  detail::describe(call, outputs, {call.x.rows, detail::Direction::Forward});
  detail::Engine engine(context);
  detail::copy_rows(engine, call.x, call.padding.tokens, std::nullopt, outputs.y);
}

void backward(const Context& context, const Unpad& call, const UnpadOutputs& outputs, const Matrix& d_y,
              const UnpadGradients& gradients) {
  detail::describe(call, outputs, {call.x.rows, detail::Direction::Backward});
  detail::require_upstream("y", d_y, {call.padding.tokens.rows, call.x.columns});
  detail::require_gradient("x", gradients.x, call.x);
  detail::Engine engine(context);
  detail::copy_rows(engine, d_y, call.padding.places, std::nullopt, gradients.x);
}

RepadOutputs allocate_outputs(const Repad& call, const Allocator& allocate) {
  return detail::describe(call, {}, {call.x.rows, allocate});
}

void forward(const Context& context, const Repad& call, const RepadOutputs& outputs) {
  detail::describe(call, outputs, {call.x.rows, detail::Direction::Forward});
  detail::Engine engine(context);
  detail::copy_rows(engine, call.x, call.padding.places, call.fill, outputs.y);
}

void backward(const Context& context, const Repad& call, const RepadOutputs& outputs, const Matrix& d_y,
              const RepadGradients& gradients) {
  detail::describe(call, outputs, {call.x.rows, detail::Direction::Backward});
  detail::require_upstream("y", d_y, {call.padding.places.rows, call.x.columns});
  detail::require_gradient("x", gradients.x, call.x);
  detail::Engine engine(context);
  if (call.forbids_gradient) return detail::copy_checked_gradient(engine, call.padding, d_y, gradients.x);
  detail::copy_rows(engine, d_y, call.padding.tokens, std::nullopt, gradients.x);
}

}  // namespace stretto
