#include "stretto/quantize.hpp"

#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

void quantize_arguments(Fields& fields, Quantize& call) {
  Precision format;
  Shape block{};
  fields.tensor("tensor", call.tensor, kAnyShape);
  fields.format("format", format);
  fields.option("block_rows", block.rows);
  fields.option("block_columns", block.columns);
  fields.option("search", call.search);
  fields.tensor("factor", call.factor, kAnyShape);
  call.format = format.value_or(call.format);
  call.block = block;
}

void parts(Fields& fields, Quantized& outputs) {
  fields.tensor("codes", outputs.codes, {.may_be_bytes = true});
  fields.tensor("scales", outputs.scales, {.may_be_bytes = true});
  fields.tensor("outer", outputs.outer, kAnyShape);
}

void quantize_into_parts(const Context& context, const Quantize& call, const Quantized& given) {
  Quantized outputs = allocate_outputs(call, [](const OutputSpec& /*spec*/) { return nullptr; });
  outputs.codes = given.codes;
  outputs.scales = given.scales;
  outputs.outer = given.outer;
  forward(context, call, outputs);
}

/// Only Python reads the dtype, to allocate the values.
void quantized(Fields& fields, MatrixStack& stack) {
  DType dtype = DType::Float32;
  fields.tensor("quantized", stack, {.may_be_quantized = true});
  fields.dtype("dtype", dtype);
}

void values(Fields& fields, MatrixStack& stack) { fields.tensor("values", stack, kAnyShape); }

void bind(nb::module_& /*module*/) {
  define("quantize", quantize_into_parts, quantize_arguments, parts);
  define("dequantize", dequantize, quantized, values);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
