// Launches the kernels of a paged cache.
#include "cuda/attention/operands.hpp"
#include "cuda/attention/paged_plan.hpp"
#include "cuda/gemm/tile_counters.hpp"
#include "cuda/tensor_map.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace attention {
namespace {

void launch_general(Launcher& launcher, const PagedProblem& call, const std::string& reason) {
  static const KernelSource source =
      small_kernel("paged_general", "paged_general", "PagedProblem", "paged_general");
  const int64_t blocks = int64_t{call.tiles(kGeneralRows)} * call.problem.kv_heads;
  if (blocks == 0) return;
  launcher.launch(source, "64 x 64 tiles in fp32 (general path: " + reason + ")",
                  {blocks, ceil_div(call.problem.value_size, kGeneralColumns)}, call);
  if (launcher.is_dry_run()) detail::reports_of(launcher.context())->back().fallback_reason = reason;
}

/// `problem` names the memory of the results.
void launch_tuned(Launcher& launcher, const PagedAttention& call, const PagedProblem& problem,
                  const PagedPlan& plan) {
  const AlignedTensor query = AlignedTensor::copy_of(launcher, detail::attention_of(call).query);
  const Kernel* kernel = launcher.load(plan.kernel->source, plan.kernel->description);
  if (kernel == nullptr) return;
  const PagedConfig& config = plan.kernel->config;
  const auto map_of = [&](const Tensor& pages) {
    return config.widens() ? abi::TensorMap{}
                           : heads_map(AlignedTensor::copy_of(launcher, pages).tensor(), config.box_rows());
  };
  const int64_t blocks =
      std::min<int64_t>(PagedItem::count(problem, config, plan.parts), launcher.sm_count());
  const bool plans_early =
      detail::releases_early(launcher.context(), call.q.sizes[0]) &&
      (!call.sinks || detail::decoding_of(launcher.context())->is_settled(call.sinks->data));
  // More than this would push its own beginning out of L2.
  constexpr int64_t kPrefetchedBytes = int64_t{16} << 20;
  const int64_t block_bytes =
      int64_t{2} * config.block_keys * (config.variant.head_size + config.variant.value_size);
  PagedParams params{
      .key = map_of(call.k_pages),
      .value = map_of(call.v_pages),
      .call = problem,
      .tickets = &tile_counter(launcher)->claimed,
      .parts = plan.parts,
      .plans_early = plans_early,
      .prefetched_blocks = plans_early ? static_cast<int>(kPrefetchedBytes / (blocks * block_bytes)) : 0};
  const View by_head = query.view();
  params.call.query = {by_head.data, by_head.row_stride, by_head.head_stride, 1, 0, by_head.dtype};
  std::array<void*, 1> arguments = {&params};
  kernel->launch(launcher.stream(), {blocks}, arguments);
}

void launch_in_parts(Launcher& launcher, const PagedAttention& call, const PagedProblem& whole,
                     const PagedPlan& plan) {
  static const KernelSource source = small_kernel("paged_merge", "paged_merge", "MergeParams", "merge_parts");
  const int rows = whole.problem.queries * whole.problem.heads;
  const int columns = whole.problem.value_size;
  const detail::Buffer outs = launcher.allocate(DType::Float32, 1, int64_t{plan.parts} * rows * columns);
  const detail::Buffer lses = launcher.allocate(DType::Float32, 1, int64_t{plan.parts} * rows);
  PagedProblem parts = whole;
  parts.out = outs.data;
  parts.lse = static_cast<float*>(lses.data);
  launch_tuned(launcher, call, parts, plan);
  launcher.launch(source, text("joins ", plan.parts, " parts"),
                  {ceil_div(int64_t{rows} * columns, kGeneralThreads)},
                  MergeParams{static_cast<const float*>(outs.data),
                              parts.lse,
                              {whole.out, 0, 0, 0, 0, call.q.dtype},
                              whole.lse,
                              plan.parts,
                              rows,
                              columns});
}

}  // namespace
}  // namespace attention

void launch(Launcher& launcher, const detail::PagedAttentionParams& params) {
  const attention::PagedProblem problem = detail::problem_of(params);
  const attention::PagedPlan plan = attention::plan_paged(launcher, params.call);
  if (plan.kernel == nullptr) return attention::launch_general(launcher, problem, plan.fallback_reason);
  if (plan.parts > 1) return attention::launch_in_parts(launcher, params.call, problem, plan);
  attention::launch_tuned(launcher, params.call, problem, plan);
}

void launch(Launcher& launcher, const abi::attention::WritePagesParams& params) {
  static const KernelSource source =
      attention::small_kernel("write_pages", "write_pages", "WritePagesParams", "write_pages");
  const int64_t warps = int64_t{params.tokens} * params.heads;
  if (warps == 0) return;
  abi::attention::WritePagesParams launched = params;
  launched.starts_early = detail::releases_early(launcher.context(), params.tokens);
  launcher.launch(source, "a warp for each head of each token",
                  {ceil_div(warps, attention::kGeneralThreads / abi::kWarpLanes), params.part_count},
                  launched);
}

}  // namespace stretto::cuda
