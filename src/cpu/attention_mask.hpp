// The reference for `mask_mod` and `block_mask`, one row at a time.
#pragma once

#include "backend/attention.hpp"
#include "cpu/mod_evaluator.hpp"

namespace stretto::cpu {

class RowMask {
 public:
  /// `fault` may be null.
  RowMask(const BoundMod& mask_mod, const std::optional<BlockMask>& blocks,
          const abi::attention::Problem& problem, abi::attention::BadIndex* fault);

  /// Whether the query at `first` sees each of `count` keys from there on.
  std::vector<bool> visible(const abi::attention::ModPoint& first, int count);

 private:
  std::vector<abi::attention::BlockKind> kinds_in_row(const abi::attention::ModPoint& point);
  void report(const abi::attention::BadIndex& bad);

  ModEvaluator mod_;
  std::optional<BlockMask> blocks_;
  int keys_;
  abi::attention::BadIndex* fault_;
};

}  // namespace stretto::cpu
