// The heads of q and k, and how RoPE rotates them.
#pragma once

#include "engine/engine.hpp"
#include "stretto/layer.hpp"

namespace stretto::detail {

struct Rope {
  int head_size;
  /// How many first columns of each head are rotated. It is zero without RoPE.
  int width;
  bool interleaved;

  /// Takes the tables of RopeTables.
  [[nodiscard]] Value apply(Value z, Value cos, Value sin) const;
};

/// Checks the tables and the head size of a call whose projections have been checked.
Rope rope_of(const BeforeAttention& call);

/// The tables as the programs read them, which is a whole head wide. Past the rotated columns cos is one and
/// sin is zero, so partial RoPE takes the same kernels as whole RoPE, with its columns paired differently.
class RopeTables {
 public:
  RopeTables(Engine& engine, const BeforeAttention& call);

  [[nodiscard]] Operand cos() const { return cos_ ? Operand::repeating(*cos_) : std::nullopt; }
  [[nodiscard]] Operand sin() const { return sin_ ? Operand::repeating(*sin_) : std::nullopt; }

 private:
  std::optional<Buffer> cos_;
  std::optional<Buffer> sin_;
};

}  // namespace stretto::detail
