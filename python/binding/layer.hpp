// The operations of a decoder layer, and the norm after the last one.
#pragma once

#include "binding/arguments.hpp"
#include "stretto/context.hpp"

namespace stretto::binding {

void norm(const Context& context, Arguments& arguments);
void norm_gradients(const Context& context, Arguments& arguments);
void before_attention(const Context& context, Arguments& arguments);
void before_attention_gradients(const Context& context, Arguments& arguments);
void after_attention(const Context& context, Arguments& arguments);
void after_attention_gradients(const Context& context, Arguments& arguments);

}  // namespace stretto::binding
