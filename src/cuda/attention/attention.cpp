// Launches the tuned attention kernels, or hands the call to the general path.
#include "backend/attention.hpp"

#include "cuda/attention/general.hpp"
#include "cuda/attention/operands.hpp"
#include "cuda/attention/plan.hpp"
#include "cuda/gemm/tile_counters.hpp"
#include "cuda/tensor_map.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda {
namespace attention {
namespace {

TileOrder order_of(const Launcher& launcher, const ListedProblem& listed, const Tiling& tiling,
                   Sections sections) {
  const Problem& problem = listed.problem;
  const int lanes = problem.batch * problem.kv_heads;
  const auto* list = static_cast<const ListedTile*>(listed.list.data);
  return {.tickets = &tile_counter(launcher)->claimed,
          .lanes = lanes,
          .section_lanes = sections.lanes,
          .leading_lanes = std::max(lanes - sections.last_lanes, 0) / sections.lanes * sections.lanes,
          .tiles = tiling.tiles(problem.member(0)),
          .list = list != nullptr ? list + 1 : nullptr,
          .listed = static_cast<const int*>(listed.list.data)};
}

template <class Params>
void launch_persistent(const Launcher& launcher, const Kernel& kernel, int cluster, const Params& params,
                       const PassMods& mods) {
  const int64_t tiles = int64_t{params.order.lanes} * (params.order.tiles + params.problem.table_size);
  // A kernel without mods reads only the first part of this.
  WithMods<Params> whole = mods.added_to(params);
  std::array<void*, 1> arguments = {&whole};
  const int resident = cluster > 1 ? kernel.resident_clusters() : launcher.sm_count();
  kernel.launch(launcher.stream(), {cluster * std::min<int64_t>(tiles, resident)}, arguments);
}

void launch_tuned(Launcher& launcher, const detail::AttentionForwardParams& params, PassMods& mods) {
  const Attention& call = params.call;
  const Plan<ForwardConfig>& plan = plan_forward(launcher, call, mods);
  const Tiling tiling = plan.config.tiling(static_cast<int>(call.query.sizes[1] / call.key.sizes[1]));
  const ListedProblem listed = list_sequences(launcher, call, tiling, params.fault);
  mods.build_mask(launcher, listed.problem, plan.config.block_keys, tiling);
  const AlignedTensor query = AlignedTensor::copy_of(launcher, call.query);
  const AlignedTensor key = AlignedTensor::copy_of(launcher, call.key);
  const AlignedTensor value = AlignedTensor::copy_of(launcher, call.value);
  const AlignedTensor out = AlignedTensor::in_place_of(launcher, params.outputs.out, params.outputs.out);
  if (const Kernel* kernel = launcher.load(plan.source, plan.description)) {
    const bool is_packed = call.cu_seqlens.has_value();
    launch_persistent(
        launcher, *kernel, plan.config.cluster,
        ForwardParams{.query = sequence_map(query.tensor(), kGroupRows, is_packed),
                      .key = sequence_map(key.tensor(), plan.config.block_keys, is_packed),
                      .value = sequence_map(value.tensor(), plan.config.block_keys, is_packed),
                      .problem = listed.problem,
                      .order = order_of(launcher, listed, tiling, forward_sections(listed.problem)),
                      .out = out.view(),
                      .lse = static_cast<float*>(params.outputs.lse.data),
                      .statistics = static_cast<RowStatistics*>(params.outputs.statistics.data)},
        mods);
  }
  mods.find_bad_index(launcher, listed.problem, static_cast<float*>(params.outputs.lse.data));
  out.write_back(launcher);
}

/// The arrays of QueryBlocks. They share one allocation, which saves the host's time.
struct BlockMemory {
  detail::Buffer whole;
  float* sums = nullptr;
  float* statistics = nullptr;
  unsigned* counters = nullptr;
};

BlockMemory allocate_blocks(Launcher& launcher, const BackwardConfig& config, int64_t blocks) {
  constexpr int64_t kAlignedWords = 128;
  const int64_t sums = round_up(blocks * config.pieces() * kPieceValues, kAlignedWords);
  const int64_t statistics = round_up(blocks * config.statistics(), kAlignedWords);
  BlockMemory memory{launcher.allocate(DType::Float32, sums + statistics + blocks * kBackwardGroups, 1)};
  if (launcher.is_dry_run()) return memory;
  memory.sums = static_cast<float*>(memory.whole.data);
  memory.statistics = memory.sums + sums;
  memory.counters = static_cast<unsigned*>(memory.whole.data) + sums + statistics;
  return memory;
}

void launch_tuned(Launcher& launcher, const detail::AttentionBackwardParams& params, PassMods& mods) {
  const Attention& call = params.call;
  const Plan<BackwardConfig>& plan = plan_backward(launcher, call, mods);
  const BackwardConfig& config = plan.config;
  ListedProblem listed = list_sequences(launcher, call, config.tiling(), nullptr);
  Problem& problem = listed.problem;
  const int parts = kv_parts(problem, config);
  problem.kv_heads *= parts;
  problem.group /= parts;
  mods.build_mask(launcher, problem, config.block_queries, config.tiling());
  const AlignedTensor query = AlignedTensor::copy_of(launcher, call.query);
  const AlignedTensor key = AlignedTensor::copy_of(launcher, call.key);
  const AlignedTensor value = AlignedTensor::copy_of(launcher, call.value);
  const AlignedTensor out = AlignedTensor::copy_of(launcher, params.outputs.out);
  const AlignedTensor grad_out = AlignedTensor::copy_of(launcher, params.grad_out);
  const AlignedTensor grad_query = AlignedTensor::in_place_of(launcher, params.gradients.query, call.query);
  const AlignedTensor grad_key = AlignedTensor::in_place_of(launcher, params.gradients.key, call.key, parts);
  const AlignedTensor grad_value =
      AlignedTensor::in_place_of(launcher, params.gradients.value, call.value, parts);

  const int count = blocks_covering(problem, problem.queries, config.block_queries);
  const int64_t all_blocks = int64_t{count} * problem.batch * problem.heads;
  const BlockMemory memory = allocate_blocks(launcher, config, all_blocks);
  const QueryBlocks blocks{count, memory.statistics, memory.sums, memory.counters,
                           call.mask_mod ? nullptr : listed.cleared};
  const detail::Buffer delta = params.gradients.sinks
                                   ? launcher.allocate(DType::Float32, params.outputs.lse.elements(), 1)
                                   : detail::Buffer{};
  const auto* statistics = static_cast<const RowStatistics*>(params.outputs.statistics.data);

  mods.with_table_gradients(launcher, params.gradients.tables, [&] {
    launcher.launch(prepare_source(plan), "a block for each block of queries", {all_blocks},
                    PrepareParams{problem, out.view(), grad_out.view(), grad_query.view(), params.grad_lse,
                                  statistics, static_cast<float*>(delta.data), blocks, mods.cells()});
    if (const Kernel* kernel = launcher.load(plan.source, plan.description)) {
      const bool is_packed = call.cu_seqlens.has_value();
      launch_persistent(
          launcher, *kernel, 1,
          BackwardParams{
              .query = sequence_map(query.tensor(), config.block_queries, is_packed),
              .key = sequence_map(key.tensor(), config.block_keys, is_packed),
              .value = sequence_map(value.tensor(), config.block_keys, is_packed),
              .grad_out = sequence_map(grad_out.tensor(), config.block_queries, is_packed),
              .problem = problem,
              .order = order_of(launcher, listed, config.tiling(), backward_sections(problem, config)),
              .grad_query = grad_query.view(),
              .grad_key = grad_key.view(),
              .grad_value = grad_value.view(),
              .statistics = statistics,
              .blocks = blocks,
              .kv_parts = parts},
          mods);
    }
  });
  for (const AlignedTensor* gradient : {&grad_query, &grad_key, &grad_value}) gradient->write_back(launcher);
  sum_grad_sinks(launcher, problem, params, static_cast<const float*>(delta.data));
}

template <class Params>
void launch_either(Launcher& launcher, const Params& params) {
  PassMods mods(params);
  if (const std::optional<std::string> reason = fallback_reason(launcher, params.call, mods))
    return launch_general(launcher, params, mods, *reason);
  launch_tuned(launcher, params, mods);
}

}  // namespace
}  // namespace attention

void launch(Launcher& launcher, const detail::AttentionForwardParams& params) {
  attention::launch_either(launcher, params);
}

void launch(Launcher& launcher, const detail::AttentionBackwardParams& params) {
  attention::launch_either(launcher, params);
}

}  // namespace stretto::cuda
