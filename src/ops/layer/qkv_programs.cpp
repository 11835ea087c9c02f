#include "ops/layer/qkv_programs.hpp"

#include "program/gradients.hpp"
#include "support/memo.hpp"

namespace stretto::detail {
namespace {

/// RoPE is linear, so its gradient is the same at any `point`.
Value undo_rope(Value point, Value d_out, Value cos, Value sin, const Rope& rope) {
  return gradients({{rope.apply(point, cos, sin), d_out}}, {point})[0];
}

/// `z_dz` need only have the same sum over a row as z * dz.
Values backward_results(Value dz, Value z_dz, Value sum_so_far) {
  return {dz, sum(z_dz) + sum_so_far, sum(dz, Axis::column())};
}

Program trace_norm_rope_backward(const std::string& name, Axis axis, const Rope& rope) {
  return Program::trace(name, [=](Tile z, Tile d_out, PerRow sum_so_far, Tile cos, Tile sin, PerColumn gain,
                                  Number offset, Number eps) {
    // This is written by hand, because the derived program would scale every element before it sums them.
    const Value d_gained = undo_rope(z, d_out, cos, sin, rope);
    const Value d_unit = d_gained * (gain + offset);
    const Value scale = rsqrt(mean(z * z, axis) + eps);
    const Value along_z = mean(d_unit * z, axis) * scale * scale;
    // Apart from eps, a norm does not depend on its input's size. So over the norm's range, all of z * dz
    // cancels but the term with eps.
    Values results = backward_results((d_unit - z * along_z) * scale, along_z * scale * eps, sum_so_far);
    results.push_back(sum(d_gained * z * scale, Axis::column()));
    return results;
  });
}

QkvPrograms trace_programs(const Rope& rope) {
  const auto project = [=](Accumulator product, PerColumn bias, Tile cos, Tile sin, Number rotated_columns) {
    const Value z = product + bias;
    return where(column_index() < rotated_columns, rope.apply(z, cos, sin), z);
  };
  const auto project_and_norm_heads = [=](Accumulator product, PerColumn bias, Tile cos, Tile sin,
                                          PerColumn q_gain, PerColumn k_gain, Number offset, Number q_columns,
                                          Number eps) {
    const Value z = product + bias;
    const Value gain = where(column_index() < q_columns, q_gain, k_gain) + offset;
    return Values{rope.apply(rms_norm(z, eps, Axis::head(rope.head_size)) * gain, cos, sin), z};
  };
  const auto norm_rope = [=](Tile z, Tile cos, Tile sin, PerColumn gain, Number offset, Number eps) {
    return rope.apply(rms_norm(z, eps) * (gain + offset), cos, sin);
  };
  const auto value_backward = [](Tile z, Tile dz, PerRow sum_so_far) {
    return backward_results(dz, z * dz, sum_so_far);
  };
  const auto rope_backward = [=](Tile out, Tile d_out, PerRow sum_so_far, Tile cos, Tile sin) {
    // For any matrix R, out = R z and dz = transpose(R) d_out give z . dz = out . d_out. So z is not needed,
    // even if the tables are scaled or rotate only a part of each head.
    return backward_results(undo_rope(out, d_out, cos, sin, rope), out * d_out, sum_so_far);
  };
  return {Program::trace("qkv_rope", project),
          Program::trace("qk_norm_rope", project_and_norm_heads),
          Program::trace("row_norm_rope", norm_rope),
          Program::trace("value_backward", value_backward),
          Program::trace("rope_backward", rope_backward),
          trace_norm_rope_backward("norm_rope_backward", Axis::head(rope.head_size), rope),
          trace_norm_rope_backward("row_norm_rope_backward", Axis::row(), rope)};
}

}  // namespace

const QkvPrograms& qkv_programs(const Rope& rope) {
  static Memo<QkvPrograms> programs;
  std::string key;
  add_to_key(key, rope.head_size, rope.width, rope.interleaved);
  return programs.get(key, [&] { return trace_programs(rope); });
}

}  // namespace stretto::detail
