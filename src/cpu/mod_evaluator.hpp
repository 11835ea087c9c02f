// Evaluates a mod on the CPU, for one query and a run of keys at a time.
//
// It follows the plan as the kernels do: narrow integers are cut to 32 bits, and only checked indices are
// checked. So the tests without a GPU cover the plan too.
#pragma once

#include <span>

#include "backend/mod_plan.hpp"

namespace stretto::cpu {

class ModEvaluator {
 public:
  explicit ModEvaluator(detail::ModPlan plan);

  /// Returns the mod's values for `count` keys from `first` on. A `mask_mod` needs no scores.
  std::span<const float> run(const abi::attention::ModPoint& first, int count,
                             std::span<const float> scores = {});
  /// The index that spoiled a value of the latest run, if any.
  [[nodiscard]] std::optional<abi::attention::BadIndex> bad_index(int i) const;

  /// Takes the gradients of the latest run's values, and returns those of its scores. It adds the tables' to
  /// `sums`, which has a dense array for each. Keys that are not `visible` add nothing.
  std::span<const float> run_backward(std::span<const float> gradients, const std::vector<bool>& visible,
                                      std::vector<std::vector<double>>& sums);

 private:
  /// One step's results, for each key.
  struct Results {
    std::vector<float> floats;
    std::vector<int64_t> integers;
    std::vector<int64_t> entries;  // Where a load reads in a dense table, or -1 outside it.
    std::vector<std::optional<abi::attention::BadIndex>> bad;
  };

  void evaluate(int number);
  void evaluate_input(const detail::ModStep& step, Results& out) const;
  void evaluate_integer(const detail::ModStep& step, Results& out) const;
  void load(const detail::ModStep& step, unsigned checked_axes, Results& out) const;
  void inherit_bad_indices(const detail::ModStep& step, Results& out) const;

  detail::ModPlan plan_;
  std::vector<Results> results_;
  abi::attention::ModPoint first_{};
  int count_ = 0;
  std::span<const float> scores_;
  std::span<const float> gradients_;
};

}  // namespace stretto::cpu
