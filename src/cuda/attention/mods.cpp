#include "cuda/attention/mods.hpp"

#include <algorithm>

#include "cuda/attention/mod_source.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda::attention {

PassMods::PassMods(const detail::AttentionForwardParams& params)
    : call_(params.call),
      fault_(params.bad_index),
      max_scores_(params.outputs.max_scores ? &*params.outputs.max_scores : nullptr) {
  if (call_.score_mod) score_.emplace(detail::plan_mod(*call_.score_mod, detail::problem_of(call_)));
}

PassMods::PassMods(const detail::AttentionBackwardParams& params) : call_(params.call) {
  if (call_.score_mod)
    score_.emplace(detail::plan_mod(*call_.score_mod, detail::problem_of(call_), params.trained_tables()));
}

void PassMods::build_mask(Launcher& launcher, const Problem& problem, int width, bool by_keys) {
  mask_ = attention::build_mask(launcher, call_, problem, width, by_keys, fault_);
}

void PassMods::build_mask(Launcher& launcher, const Problem& problem, int width, const Tiling& tiling) {
  if (!call_.mask_mod) return;
  build_mask(launcher, problem, width, tiling.by_keys);
  lists_ = list_blocks(launcher, problem, mask_.cells, tiling);
}

CallMods PassMods::for_kernels() const {
  CallMods mods{};
  mods.mask = mask_.cells;
  mods.lists = lists_.lists;
  mods.max_scores = max_scores_ != nullptr ? static_cast<float*>(max_scores_->data) : nullptr;
  mods.fault = fault_;
  std::ranges::copy(sums_, mods.sums);
  if (score_) mods.arguments = detail::arguments_of(score_->bound);
  return mods;
}

void PassMods::find_bad_index(Launcher& launcher, const Problem& problem, float* lse) const {
  const int64_t rows = problem.row_index(problem.batch, 0, 0);
  if (!score_ || !score_->can_fail() || rows == 0) return;
  GeneralParams params{};
  params.problem = problem;
  params.mask = detail::view_of(call_.attn_mask);
  params.lse = lse;
  launcher.launch(kernel_with_mod("find_bad_index", "bad_index", "WithMods<GeneralParams>",
                                  "find_bad_index<UserMod>", kGeneralThreads, score()),
                  "a thread for each row", {ceil_div(rows, kGeneralThreads)}, added_to(params));
}

void PassMods::with_table_gradients(Launcher& launcher, const std::vector<std::optional<Tensor>>& gradients,
                                    const std::function<void()>& launch) {
  // With all limbs, this many entries take 24 MiB.
  constexpr int64_t kLargeTable = 1 << 18;
  const auto limbs_of = [](const TableSum& sum) {
    return sum.entries > kLargeTable ? TableSum::kTopLimbs : TableSum::kAllLimbs;
  };
  std::vector<detail::Buffer> memory;
  for (const std::optional<Tensor>& gradient : gradients) {
    TableSum& sum = sums_.emplace_back(TableSum{nullptr, gradient ? gradient->elements() : 0, 0});
    if (!gradient) continue;
    const int64_t words = 1 + limbs_of(sum) * sum.entries;
    sum.words = static_cast<abi::Index*>(memory.emplace_back(launcher.allocate(DType::Int64, 1, words)).data);
    launcher.clear(sum.words, words * sizeof(abi::Index));
  }
  if (std::ranges::any_of(sums_, [](const TableSum& sum) { return sum.entries > kLargeTable; })) launch();
  for (TableSum& sum : sums_) sum.limbs = limbs_of(sum);
  launch();

  static const KernelSource source =
      small_kernel("table_gradient", "table_gradient", "TableSumParams", "finish_table_gradient");
  for (size_t table = 0; table < sums_.size(); ++table) {
    const std::optional<Tensor>& gradient = gradients[table];
    if (!gradient || gradient->elements() == 0) continue;
    launcher.launch(source, "a thread for each entry", {ceil_div(gradient->elements(), kGeneralThreads)},
                    TableSumParams{sums_[table], detail::table_of(*gradient), gradient->dtype});
  }
}

}  // namespace stretto::cuda::attention
