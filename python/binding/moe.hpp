#pragma once

#include "binding/arguments.hpp"
#include "stretto/context.hpp"

namespace stretto::binding {

void moe(const Context& context, Arguments& arguments);
void moe_gradients(const Context& context, Arguments& arguments);

void bind_moe_planning(nanobind::module_& module);

}  // namespace stretto::binding
