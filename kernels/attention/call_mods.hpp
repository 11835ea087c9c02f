// What an attention kernel is told beside its usual parameters if the call has a mod.
#pragma once

#include "kernels/attention/block_lists.hpp"

namespace stretto::abi::attention {

/// The gradient of a table, as integers. Their sum is exact, so it has the same bits in any order.
///
/// An entry has a word for every kLimbBits of the exponent's range. That leaves 39 bits for carries.
struct TableSum {
  static constexpr int kLimbBits = 24;
  static constexpr int kAllLimbs = 12;
  /// A large table keeps only the two limbs below its largest term, which an earlier pass has found.
  static constexpr int kTopLimbs = 2;

  Index* words;  // First the bits of the largest term's magnitude, and then each limb of all entries.
  Index entries;
  int limbs;  // Zero in the pass that finds the largest term.
};

struct TableSumParams {
  TableSum sum;
  ModTable gradient;
  DType dtype;
};

struct CallMods {
  MaskCells mask;
  BlockLists lists;   // Only for the tuned kernels.
  float* max_scores;  // May be null.
  BadIndex* fault;
  TableSum sums[kMaxTables];
  ModArguments arguments;  // Of `score_mod`.
};

template <class Params>
struct WithMods : Params {
  CallMods mods;
};

}  // namespace stretto::abi::attention
