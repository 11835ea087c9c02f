#include "ops/precision.hpp"

#include "support/text.hpp"

namespace stretto::detail {

Factor Factor::column_range(int64_t first, int64_t count) const {
  Factor range = *this;
  for (std::optional<Buffer>* form : {&range.plain, &range.across, &range.down}) {
    if (*form) *form = Buffer{(*form)->column_range(first, count), (*form)->owner};
  }
  return range;
}

Result Factor::as_result() const {
  Result result{std::optional<Matrix>(plain)};
  for (const std::optional<Buffer>& form : {across, down}) {
    if (form && is_quantized(form->dtype)) result.quantized.push_back(*form);
  }
  return result;
}

Factor Rounding::allocate(DType dtype, Shape shape, Uses uses, int64_t part_width) {
  Factor factor;
  const bool has_forms = precision_ && starts_block(part_width);
  if (has_forms ? uses.plain : uses.any()) factor.plain = engine_.allocate(dtype, shape.rows, shape.columns);
  if (has_forms || !precision_) add_forms(factor, shape, uses);
  return factor;
}

Factor Rounding::beside(const Buffer& plain, Uses uses) {
  Factor factor{plain};
  add_forms(factor, {plain.rows, plain.columns}, uses);
  return factor;
}

void Rounding::add_forms(Factor& factor, Shape shape, Uses uses) {
  if (!precision_) {
    factor.across = factor.down = factor.plain;
    return;
  }
  if (uses.across) factor.across = engine_.allocate_quantized(*precision_, shape, Blocks::Lines);
  if (uses.down) {
    require(precision_ != DType::NvFp4,
            R"(`precision` is "nvfp4", which has no backward pass. Use "fp8" or "mxfp8".)");
    factor.down =
        engine_.allocate_quantized(*precision_, {shape.columns, shape.rows}, Blocks::Lines).transposed();
  }
}

Factor Rounding::complete(Factor factor, Uses uses, const ChosenRows& rows) {
  const Uses missing{.across = uses.across && !factor.across, .down = uses.down && !factor.down};
  if (!missing.any()) return factor;
  const Buffer& plain = factor.plain.value();
  Factor found{plain};
  add_forms(found, {rows.sources ? rows.sources->rows : plain.rows, plain.columns}, missing);
  if (precision_) engine_.quantize({plain, found.as_result().quantized, {}, rows});
  if (missing.across) factor.across = found.across;
  if (missing.down) factor.down = found.down;
  return factor;
}

Buffer Rounding::weights(const Matrix& b, Series stack, const std::optional<Matrix>& unless_zero) {
  if (!precision_ || is_quantized(b.dtype)) return {b};
  Buffer rounded = engine_.allocate_quantized(*precision_, {b.rows, b.columns}, Blocks::Weights, stack.count);
  stack.to_stride = stride_in_stack(rounded);
  engine_.quantize({b, {rounded}, stack, {.unless_zero = unless_zero}});
  return rounded;
}

void OwnedProduct::add(Rounding& rounding, const Buffer& a, const std::vector<Matrix>& weights) {
  Term& term = terms.emplace_back(Term{a, {}});
  if (a.owner) owners.push_back(a);
  term.b.reserve(weights.size());
  for (const Matrix& weight : weights) {
    Buffer rounded = rounding.weights(weight);
    term.b.push_back(rounded);
    if (rounded.owner) owners.push_back(std::move(rounded));
  }
}

}  // namespace stretto::detail
