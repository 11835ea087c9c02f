// How programs read gate and up from the matrix that holds both, and write their gradients in the same form.
#pragma once

#include "engine/precision.hpp"
#include "stretto/moe.hpp"

namespace stretto::detail {

/// A program has a tile for gate and one for up, or one for up alone. TMA cannot take every other column, so
/// if the two are interleaved in 16 bits, the program instead has one tile of 32-bit words that hold a pair.
struct GateUpForm {
  GateLayout layout;
  DType dtype;

  [[nodiscard]] bool is_interleaved() const { return layout == GateLayout::Interleaved; }
  [[nodiscard]] bool has_words() const { return is_interleaved() && is_half(dtype); }
  /// How many values the activation takes.
  [[nodiscard]] int inputs() const { return layout == GateLayout::None ? 1 : 2; }
  [[nodiscard]] int tiles() const { return has_words() ? 1 : inputs(); }
  /// The `part_width` of Quantizer::allocate, for a matrix that `results_for` will fill.
  [[nodiscard]] int64_t part_width(int64_t inner_width) const {
    if (layout == GateLayout::None) return 0;
    return is_interleaved() ? 1 : inner_width;
  }

  /// Views of `whole` as a program's tiles.
  [[nodiscard]] std::vector<Matrix> tiles_of(const Matrix& whole) const;
  /// The results that fill every copy in `whole`. If it is interleaved, it must have no quantized copy.
  [[nodiscard]] std::vector<Result> results_for(const QuantizedCopies& whole, int64_t inner_width) const;

  /// Declares the tiles of the program that is being traced, and returns the activation's inputs.
  [[nodiscard]] Values declare_inputs() const;
  /// Turns a value for each input into one for each tile.
  [[nodiscard]] Values as_tiles(const Values& values) const;
};

}  // namespace stretto::detail
