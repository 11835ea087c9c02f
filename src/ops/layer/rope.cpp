#include "ops/layer/rope.hpp"

#include <array>
#include <tuple>

#include "ops/arguments.hpp"
#include "program/trace.hpp"

namespace stretto::detail {
namespace {

void check_tables(const BeforeAttention& call, const Matrix& cos, const Matrix& sin) {
  for (const auto& [name, table] : {std::pair("cos", cos), std::pair("sin", sin)}) {
    require_floating(name, table);
    require(table.rows > 0 || call.x.rows == 0, "`", name, "` is ", table,
            ", but needs a row for each position.");
  }
  if (!call.head_size) return;
  const int64_t size = *call.head_size;
  require(size % 2 == 0, "`head_size` is ", size, ", but must be even for RoPE.");
  require(cos.columns > 0 && cos.columns % 2 == 0 && cos.columns <= size && sin.columns == cos.columns,
          "`cos` and `sin` are ", cos.columns, " and ", sin.columns,
          " wide, but must both have an entry for each rotated column: an even number from 2 to `head_size`, "
          "which is ",
          size, ".");
}

}  // namespace

Value Rope::apply(Value z, Value cos, Value sin) const {
  if (width == 0) return z;
  return z * cos +
         (interleaved ? rotate_pairs(z, head_size) : rotate_half_in_parts(z, head_size, width)) * sin;
}

Rope rope_of(const BeforeAttention& call) {
  const auto& [cos, sin] = std::tie(call.cos, call.sin);
  require(cos.has_value() == sin.has_value(), cos ? "`cos`" : "`sin`", " is given but ",
          cos ? "`sin`" : "`cos`", " is not. Pass both, or neither for no RoPE.");
  require(cos || call.head_size,
          "Without `cos` and `sin`, nothing says how wide a head is. Pass `head_size`.");
  const std::array widths = {call.w_q.weight.rows, call.w_k.weight.rows, call.w_v.weight.rows};
  const int64_t width = cos ? cos->columns : 0;
  const int64_t size = call.head_size.value_or(width);
  const bool divides = size > 0 && size <= kMaxExactIndex && widths[0] % size == 0 && widths[1] % size == 0 &&
                       widths[2] % size == 0;
  require(divides || !call.head_size, "`head_size` is ", size,
          ", but must be a positive number that divides the widths of q, k and v, [", widths[0], ", ",
          widths[1], ", ", widths[2], "].");
  if (cos && sin) {
    check_tables(call, *cos, *sin);
    require(divides && size % 2 == 0 && sin->columns == width, "`cos` and `sin` are ", width, " and ",
            sin->columns,
            " wide, but must both be the head size: an even number that divides the widths of q, k and v, [",
            widths[0], ", ", widths[1], ", ", widths[2],
            "]. To rotate only a part of each head, pass `head_size`.");
  }
  return {static_cast<int>(size), static_cast<int>(width), call.interleaved && width > 0};
}

RopeTables::RopeTables(Engine& engine, const BeforeAttention& call) {
  if (!call.cos || !call.sin) return;
  const int64_t width = call.cos->columns;
  const int64_t size = call.head_size.value_or(width);
  if (size == width) {
    cos_ = Buffer{*call.cos};
    sin_ = Buffer{*call.sin};
    return;
  }

  static const Program copy_both = Program::trace("rope_tables", [](Tile cos, Tile sin) {
    return Values{cos, sin};
  });
  const int64_t rows = call.cos->rows == call.sin->rows ? call.cos->rows : call.x.rows;
  cos_ = engine.allocate(call.cos->dtype, rows, size);
  sin_ = engine.allocate(call.sin->dtype, rows, size);
  engine.run(copy_both, Shape{rows, width}, {Operand::repeating(*call.cos), Operand::repeating(*call.sin)},
             {cos_->column_range(0, width), sin_->column_range(0, width)});
  engine.run(copy_both, Shape{rows, size - width}, {1.0, 0.0},
             {cos_->column_range(width, size - width), sin_->column_range(width, size - width)});
}

}  // namespace stretto::detail
