#include "cuda/attention/common.hpp"

#include "support/text.hpp"

namespace stretto::cuda::attention {

KernelSource small_kernel(const char* name, const char* header, const char* params_type,
                          const char* function) {
  return source_calling(text("attention_", name).c_str(), text("attention/", header).c_str(),
                        text("attention::", params_type).c_str(), text("attention::", function),
                        kGeneralThreads);
}

ListedProblem list_sequences(Launcher& launcher, const Attention& call, std::optional<Tiling> tiling,
                             BoundaryFault* fault) {
  ListedProblem listed{detail::problem_of(call), {}, {}, nullptr};
  if (!call.cu_seqlens) return listed;
  Problem& problem = listed.problem;
  listed.table =
      launcher.allocate(DType::Int32, problem.table_size * int64_t{sizeof(Sequence) / sizeof(int)}, 1);
  ListParams params{.packing = detail::packing_of(call),
                    .band = problem.band,
                    .fault = fault,
                    .table = static_cast<Sequence*>(listed.table.data),
                    .tiling = tiling.value_or(Tiling{}),
                    .list = nullptr,
                    .listed = nullptr,
                    .cleared = nullptr};
  problem.table = params.table;
  if (tiling) {
    const int64_t units =
        int64_t{blocks_covering(problem, tiling->by_keys ? problem.keys : problem.queries, tiling->rows)} *
        tiling->heads;
    const int64_t max_tiles = units / tiling->units_per_tile + problem.table_size;
    const int64_t list_size = (1 + max_tiles) * int64_t{sizeof(ListedTile) / sizeof(int)};
    listed.list = launcher.allocate(DType::Int32, list_size + problem.table_size, 1);
    params.listed = static_cast<int*>(listed.list.data);
    if (!launcher.is_dry_run()) {
      params.list = static_cast<ListedTile*>(listed.list.data) + 1;
      params.cleared = listed.cleared = params.listed + list_size;
    }
  }
  static const KernelSource source =
      small_kernel("sequences", "list_sequences", "ListParams", "list_sequences");
  launcher.launch(source, "a block for each sequence", {problem.table_size}, params);
  return listed;
}

void sum_grad_sinks(Launcher& launcher, const Problem& problem, const detail::AttentionBackwardParams& params,
                    const float* delta) {
  if (!params.gradients.sinks) return;
  static const KernelSource source =
      small_kernel("grad_sinks", "side_passes", "SinkParams", "sum_grad_sinks");
  launcher.launch(source, "a block for each head", {problem.heads},
                  SinkParams{problem, static_cast<const float*>(params.outputs.lse.data), delta,
                             detail::view_of(params.gradients.sinks)});
}

int blocks_covering(const Problem& problem, int length, int rows) {
  return problem.table_size > 0 ? length / rows + problem.table_size : abi::ceil_div(length, rows);
}

}  // namespace stretto::cuda::attention
