// How much memory a mixture of experts needs on each rank. It touches no device.
#pragma once

#include "ops/moe/routes.hpp"

namespace stretto::detail {

/// Loads are multiples of the routes that a rank sends, which with even routing it also receives.
struct MoeSizes {
  int64_t tokens;
  int64_t width;
  int64_t inner_width;
  int64_t experts;  // Of all ranks.
  int64_t top_k;
  int64_t ranks;
  int64_t element_bytes;
  double pass_load;
  double most_load;
};

struct MoeMemory {
  Capacity capacity;
  int64_t shared_bytes;
  /// The most that a backward pass holds at once, without its results, biases or a norm.
  int64_t scratch_bytes;
  /// What a layer saves under even routing, with as much padding as there can be.
  int64_t layer_bytes;
};

MoeMemory plan_memory(const MoeSizes& sizes);

}  // namespace stretto::detail
