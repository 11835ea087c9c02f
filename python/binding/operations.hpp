// Turns the flat arguments of a Python call into those of a C++ operation.
#pragma once

#include <string_view>

#include "binding/arguments.hpp"
#include "ops/cross_entropy.hpp"
#include "stretto/context.hpp"

namespace stretto::binding {

void run_operation(std::string_view name, const Context& context, Arguments& arguments);

/// `numbers` are ignore_index, label_smoothing, z_loss, softcap (0 for none) and the tokens in a chunk.
detail::LossOptions loss_options(const std::string& reduction, const std::vector<double>& numbers);

}  // namespace stretto::binding
