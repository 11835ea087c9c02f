// Reverse-mode differentiation inside a trace.
#pragma once

#include "stretto/program.hpp"

namespace stretto::detail {

/// The gradient of one value. `extent` is that of the memory it stands for, which may be larger than
/// the value's own; the gradient has one entry for each of its elements.
struct Seed {
  Value value;
  Value gradient;
  Extent extent = Extent::Tile;
};

/// The gradient of each of `inputs`, summed over whatever it was broadcast to.
Values gradients(const std::vector<Seed>& seeds, const Values& inputs);

}  // namespace stretto::detail
