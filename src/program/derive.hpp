// Derives the programs that train through an epilogue, and decides what its forward pass must keep.
#pragma once

#include <vector>

#include "stretto/program.hpp"

namespace stretto::detail {

using Flags = std::vector<bool>;

struct Training {
  /// Whose gradients are wanted.
  bool accumulators;
  Flags operands;
  /// The tile results that are stored precisely enough to stand in for what they were computed from.
  Flags reusable_results;
  /// The only result feeds a second GEMM. Its gradient is then the accumulator of the backward program,
  /// which also computes the result again, for that GEMM's weight gradient.
  bool feeds_gemm;
  bool rebuilds_result;
};

struct Derivation {
  /// Operands: the epilogue's operands, accumulators and results, then each result's gradient.
  /// Results: the gradients of the accumulators and operands, then the first result again.
  Program backward;

  /// What the backward program reads.
  Flags saved_operands;
  Flags saved_accumulators;
  Flags saved_results;
};

/// The epilogue with further results: each accumulator, and for each row a bad index of `pick` and the
/// number of columns, or else zeros.
const Program& forward_program(const Program& epilogue);

const Derivation& derive(const Program& epilogue, const Training& training);

}  // namespace stretto::detail
