// Operations that take no tensors and run nothing. They raise now what a later call would.
#pragma once

#include "binding/arguments.hpp"
#include "stretto/context.hpp"

namespace stretto::binding {

void check_program(const Context& context, Arguments& arguments);

/// The numbers are the fields of detail::Training in their order, each 0 or 1.
void check_linear_backward(const Context& context, Arguments& arguments);

/// The numbers say for each of the activation's operands whether its gradient is wanted.
void check_moe_backward(const Context& context, Arguments& arguments);

}  // namespace stretto::binding
