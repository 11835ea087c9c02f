// Quantized tensors, which Python passes as tuples, and the operations that make and undo them.
#pragma once

#include <string_view>

#include "binding/arguments.hpp"

namespace stretto::binding {

DType format_named(std::string_view name);

/// The tuple holds the format, codes, scales, outer scales or None, columns, and a block's rows and columns.
Matrix quantized_matrix_of(const nanobind::tuple& parts, bool is_dry_run);

/// The one number is how many matrices the tensor has.
void quantize(const Context& context, Arguments& arguments);
void dequantize(const Context& context, Arguments& arguments);

}  // namespace stretto::binding
