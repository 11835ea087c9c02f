// Attention's forward pass: persistent and warp-specialised.
//
// Each consumer group owns 64 queries. For each block of keys it computes S = Q Kᵀ, the softmax and O += P V,
// in the order of the table `P::kTables[0]`. A tile's first block overlaps the last one of the tile before,
// so the pipeline never drains. The blocks of a cluster take different queries of one tile, and share the
// loads of K and V.
#pragma once

#include "kernels/attention/forward_operations.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

template <class P>
struct ForwardSchedule {
  static constexpr Schedule kSchedule{ForwardLoop::describe(), P::kTables[0]};
};

/// Paged attention runs this loop with `Operations` of its own.
template <class P, class Operations, class Params>
STRETTO_DEVICE void consume_forward(const Params& params, int warp) {
  using S = ForwardSchedule<P>;
  using Pass = typename Operations::Pass;
  constexpr bool kTakesTurns = S::kSchedule.takes_turns();

  Operations group(params, warp);
  if (!group.begin_tile()) return;
  if constexpr (kTakesTurns) group.turns().begin();
  group.clear_output();
  ScheduledPass<S, Part::Prologue>::run(group, Pass{0, false, 0});
  while (true) {
#pragma unroll 1
    for (int block = 1; block < group.blocks(); ++block)
      ScheduledPass<S, Part::Steady>::run(group, Pass{block, block > 1, 0});
    const int finished = group.leave_tile();
    const bool adds = group.blocks() > 1;
    if (!group.begin_tile()) {
      ScheduledPass<S, Part::Drain, 1>::run(group, Pass{0, adds, finished});
      if constexpr (kTakesTurns) group.turns().end();
      return;
    }
    ScheduledPass<S, Part::Seam>::run(group, Pass{0, adds, finished});
  }
}

template <class P>
STRETTO_DEVICE void forward(const ForwardParams& params) {
  using Storage = ForwardStorage<P>;
  using Loader = ForwardLoader<P>;
  constexpr ForwardConfig kConfig = P::kConfig;
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());
  constexpr int kProducerRegisters = kConfig.groups == 2 ? 40 : 32;
  constexpr int kConsumerRegisters = kConfig.groups == 2 ? 232 : 160;

  Storage& shared = shared_storage<Storage>();
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) shared.init();
  if constexpr (kConfig.cluster > 1) {
    cute::cluster_sync();
  } else {
    __syncthreads();
  }
  wait_for_earlier_kernels();

  if (warp < kGroupWarps) {
    release_registers<kProducerRegisters>();
    if (!cute::elect_one_sync()) return;
    if (warp == 0) Loader::plan_and_load_queries(params);
    if (warp == 1) Loader::template stream<true>(params.key, shared.key, shared.key_ring);
    if (warp == 2) Loader::template stream<false>(params.value, shared.value, shared.value_ring);
  } else {
    acquire_registers<kConsumerRegisters>();
    consume_forward<P, ForwardOperations<P>>(params, warp - kGroupWarps);
  }
}

}  // namespace stretto::device::attention
