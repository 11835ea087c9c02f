// Fits a mod's code to one call: which integers need 64 bits, and which indices need a check.
//
// Both follow from the range of each integer. A plan therefore changes, and a kernel is compiled again, only
// if a size or a number moves a range across a limit.
#pragma once

#include "kernels/attention/mod_abi.hpp"
#include "program/mod.hpp"

namespace stretto::detail {

struct StepPlan {
  bool is_wide = false;           // An integer that may not fit 32 bits.
  bool is_small = false;          // The conversion to float of an integer below kSmallInteger.
  bool has_reciprocal = false;    // A division of an int by a positive number. See ModArguments.
  unsigned checked_axes = 0;      // Of a load, a bit for each index that may be negative or too large.
  bool has_wide_offsets = false;  // Of a load.
  bool can_fail = false;          // It depends on a checked load.
  bool varies_in_block = false;   // It depends on the query or the key.
};

struct ModPlan {
  const BoundMod& bound;
  const ModCode& code;
  std::vector<StepPlan> steps;

  [[nodiscard]] bool can_fail() const { return steps[code.value].can_fail; }
  /// The plan holds only for positions that exist, so a kernel must clamp those that pad its tiles.
  [[nodiscard]] bool loads_by_position() const;
  /// Equal for two plans exactly when they give the same code.
  [[nodiscard]] std::string key() const;
};

/// Plans the value alone, or with `trained` the gradients too. See ModState::code_with_gradients.
ModPlan plan_mod(const BoundMod& bound, const abi::attention::Problem& problem,
                 std::optional<unsigned> trained = std::nullopt);

abi::attention::ModTable table_of(const Tensor& tensor);
abi::attention::ModArguments arguments_of(const BoundMod& bound);

}  // namespace stretto::detail
