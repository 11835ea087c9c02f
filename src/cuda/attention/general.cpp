#include "cuda/attention/general.hpp"

#include "cuda/attention/mod_source.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda::attention {
namespace {

using detail::view_of;

GeneralParams general_params(const Problem& problem, const Attention& call, const AttentionOutputs& outputs) {
  GeneralParams params{};
  params.problem = problem;
  params.query = view_of(call.query);
  params.key = view_of(call.key);
  params.value = view_of(call.value);
  params.mask = view_of(call.attn_mask);
  params.out = view_of(outputs.out);
  params.lse = static_cast<float*>(outputs.lse.data);
  params.statistics = static_cast<RowStatistics*>(outputs.statistics.data);
  return params;
}

/// Launches the kernels of kernels/attention/general.cuh that work on tiles of scores.
struct TileLauncher {
  /// `function` has `UserMod` among its template arguments.
  void launch(const char* name, const char* function, const GeneralParams& params, Grid grid) const {
    if (grid.x == 0) return;
    const std::string description = "64 x 64 tiles in fp32 (general path: " + reason + ")";
    const KernelSource& source =
        kernel_with_mod(name, "general", mods.exist() ? "WithMods<GeneralParams>" : "GeneralParams", function,
                        kGeneralThreads, mods.score());
    if (mods.exist()) {
      launcher.launch(source, description, grid, mods.added_to(params));
    } else {
      launcher.launch(source, description, grid, params);
    }
    if (launcher.is_dry_run()) detail::reports_of(launcher.context())->back().fallback_reason = reason;
  }

  /// Launches a block for each 64 x 128 part of `result`.
  void launch_over(const char* name, const char* function, GeneralParams params,
                   const std::optional<Tensor>& result) const {
    if (!result) return;
    const auto& [batch, heads, rows, columns] = result->sizes;
    params.result = view_of(result);
    params.blocks = blocks_covering(params.problem, static_cast<int>(rows), kGeneralRows);
    launch(name, function, params, {batch * heads * params.blocks, ceil_div(columns, kGeneralColumns)});
  }

  Launcher& launcher;
  const PassMods& mods;
  const std::string& reason;
};

}  // namespace

void launch_general(Launcher& launcher, const detail::AttentionForwardParams& params, PassMods& mods,
                    const std::string& reason) {
  const ListedProblem listed = list_sequences(launcher, params.call, std::nullopt, params.fault);
  mods.build_mask(launcher, listed.problem, kGeneralRows, false);
  const GeneralParams general = general_params(listed.problem, params.call, params.outputs);
  TileLauncher{launcher, mods, reason}.launch_over("general", "general_forward<UserMod>", general,
                                                   params.outputs.out);
  mods.find_bad_index(launcher, listed.problem, general.lse);
}

void launch_general(Launcher& launcher, const detail::AttentionBackwardParams& params, PassMods& mods,
                    const std::string& reason) {
  static const KernelSource of_delta =
      small_kernel("general_delta", "general", "GeneralParams", "general_delta");
  const ListedProblem listed = list_sequences(launcher, params.call, std::nullopt, nullptr);
  const Problem& problem = listed.problem;
  mods.build_mask(launcher, problem, kGeneralRows, false);
  const int64_t rows = params.outputs.lse.elements();
  const detail::Buffer delta = launcher.allocate(DType::Float32, rows, 1);
  GeneralParams general = general_params(problem, params.call, params.outputs);
  general.grad_out = view_of(params.grad_out);
  general.grad_lse = params.grad_lse;
  general.delta = static_cast<float*>(delta.data);
  if (rows > 0)
    launcher.launch(of_delta, "a warp for each row", {ceil_div(rows, kGeneralThreads / abi::kWarpLanes)},
                    general);

  const TileLauncher tiles{launcher, mods, reason};
  const AttentionGradients& gradients = params.gradients;
  tiles.launch_over("general_grad_query", "general_grad_query<UserMod>", general, gradients.query);
  tiles.launch_over("general_grad_key", "general_grad_of_keys<Gradient::Key, UserMod>", general,
                    gradients.key);
  tiles.launch_over("general_grad_value", "general_grad_of_keys<Gradient::Value, UserMod>", general,
                    gradients.value);
  sum_grad_sinks(launcher, problem, params, general.delta);
  general.blocks = blocks_covering(problem, problem.queries, kGeneralRows);
  if (params.trained_tables() != 0) {
    mods.with_table_gradients(launcher, gradients.tables, [&] {
      tiles.launch("general_grad_tables", "general_grad_tables<UserMod>", general,
                   {int64_t{problem.batch} * problem.heads * general.blocks});
    });
  }
  if (const std::optional<Tensor>& mask = gradients.attn_mask) {
    general.result = view_of(mask);
    general.mask_batch = static_cast<int>(mask->sizes[0]);
    general.mask_heads = static_cast<int>(mask->sizes[1]);
    const int64_t count = general.blocks * ceil_div(problem.keys, kGeneralRows);
    tiles.launch("general_grad_mask", "general_grad_mask<UserMod>", general,
                 {count * general.mask_batch * general.mask_heads});
  }
}

}  // namespace stretto::cuda::attention
