// What the tuned path and the general path both do for a call with mods.
#pragma once

#include <functional>

#include "backend/mod_plan.hpp"
#include "cuda/attention/mask.hpp"
#include "kernels/attention/call_mods.hpp"

namespace stretto::cuda::attention {

/// The mods of one pass.
class PassMods {
 public:
  explicit PassMods(const detail::AttentionForwardParams& params);
  explicit PassMods(const detail::AttentionBackwardParams& params);

  /// Whether the pass needs kernels that take WithMods.
  [[nodiscard]] bool exist() const { return score_ || call_.mask_mod || stores_maxima(); }
  /// Null without a `score_mod`.
  [[nodiscard]] const detail::ModPlan* score() const { return score_ ? &*score_ : nullptr; }
  [[nodiscard]] bool stores_maxima() const { return max_scores_ != nullptr; }
  [[nodiscard]] const MaskCells& cells() const { return mask_.cells; }

  /// See attention::build_mask.
  void build_mask(Launcher& launcher, const Problem& problem, int width, bool by_keys);
  /// The same, and the lists for the tiles of a tuned kernel.
  void build_mask(Launcher& launcher, const Problem& problem, int width, const Tiling& tiling);

  template <class Params>
  [[nodiscard]] WithMods<Params> added_to(const Params& params) const {
    return {params, for_kernels()};
  }

  /// Follows a forward kernel. See kernels/attention/bad_index.cuh.
  void find_bad_index(Launcher& launcher, const Problem& problem, float* lse) const;

  /// Calls `launch` for a kernel that adds the tables' terms, twice if a table is large, and then stores the
  /// gradients. Without any it calls `launch` once.
  void with_table_gradients(Launcher& launcher, const std::vector<std::optional<Tensor>>& gradients,
                            const std::function<void()>& launch);

 private:
  [[nodiscard]] CallMods for_kernels() const;

  const Attention& call_;
  std::optional<detail::ModPlan> score_;
  BadIndex* fault_ = nullptr;
  const Tensor* max_scores_ = nullptr;
  BuiltMask mask_{};
  BuiltLists lists_{};
  std::vector<TableSum> sums_;
};

}  // namespace stretto::cuda::attention
