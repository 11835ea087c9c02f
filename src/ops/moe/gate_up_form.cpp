#include "ops/moe/gate_up_form.hpp"

#include "program/trace.hpp"

namespace stretto::detail {

std::vector<Matrix> GateUpForm::tiles_of(const Matrix& whole) const {
  const int64_t width = whole.columns / inputs();
  if (has_words()) return {{whole.data, DType::Float32, whole.rows, width, whole.row_stride / 2, 1}};
  std::vector<Matrix> parts;
  for (int64_t part = 0; part < inputs(); ++part) {
    parts.push_back(whole.column_range(is_interleaved() ? part : part * width, width));
    if (is_interleaved()) parts.back().column_stride *= 2;
  }
  return parts;
}

std::vector<Result> GateUpForm::results_for(const QuantizedCopies& whole, int64_t inner_width) const {
  if (is_interleaved() && whole.plain) {
    const std::vector<Matrix> views = tiles_of(*whole.plain);
    return {views.begin(), views.end()};
  }
  std::vector<Result> results;
  for (int64_t tile = 0; tile < tiles(); ++tile)
    results.push_back(whole.column_range(tile * inner_width, inner_width).as_result());
  return results;
}

Values GateUpForm::declare_inputs() const {
  Values declared;
  for (int tile = 0; tile < tiles(); ++tile) declared.push_back(Tile());
  if (!has_words()) return declared;
  const bool is_bfloat16 = dtype == DType::BFloat16;
  return {Trace::add(is_bfloat16 ? Op::FirstBFloat16 : Op::FirstFloat16, declared),
          Trace::add(is_bfloat16 ? Op::SecondBFloat16 : Op::SecondFloat16, declared)};
}

Values GateUpForm::as_tiles(const Values& values) const {
  if (!has_words()) return values;
  return {Trace::add(dtype == DType::BFloat16 ? Op::PackBFloat16 : Op::PackFloat16, values)};
}

}  // namespace stretto::detail
