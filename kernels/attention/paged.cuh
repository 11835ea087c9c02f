// Paged attention on Hopper: the mainloop of forward.cuh, with producers that follow a page table.
//
// The first warp group has the planner, the loaders of keys and of values, and the warp that clears dead
// values. With an FP8 cache, a second one widens the codes. The consumer groups follow.
#pragma once

#include "kernels/attention/forward.cuh"
#include "kernels/attention/paged_fp8_loader.cuh"
#include "kernels/attention/paged_loader.cuh"
#include "kernels/attention/paged_operations.cuh"
#include "kernels/attention/paged_planner.cuh"

namespace stretto::device::attention {

template <class P>
STRETTO_DEVICE void produce_pages(const PagedParams& params, int warp) {
  constexpr PagedConfig kConfig = P::kConfig;
  if (warp == 0) return PagedPlanner<P>::run(params);
  if constexpr (kConfig.widens()) {
    if (warp == 1) PagedFp8Loader<P>::copy_keys(params.call);
    if (warp == 2) PagedFp8Loader<P>::copy_values(params.call);
    if (warp >= kGroupWarps) PagedFp8Loader<P>::widen_all();
  } else {
    if (warp == 3) {
      PagedLoader<P>::prefetch_first_item(params);
      return PagedLoader<P>::clear_dead_values();
    }
    if (!cute::elect_one_sync()) return;
    if (warp == 1) PagedLoader<P>::load_keys(params);
    if (warp == 2 && !kConfig.is_latent) PagedLoader<P>::load_values(params);
  }
}

template <class P>
STRETTO_DEVICE void paged(const PagedParams& params) {
  using Storage = PagedStorage<P>;
  constexpr PagedConfig kConfig = P::kConfig;
  static_assert(sizeof(Storage) <= kConfig.shared_bytes());
  static_assert(kConfig.threads() <= 3 * kWarpGroupThreads && !(kConfig.is_latent && kConfig.widens()));
  constexpr int kProducerWarps = kConfig.producer_groups() * kGroupWarps;
  // Two warp groups have all the registers that they can use. Three start with 168 each.
  constexpr bool kMovesRegisters = kConfig.threads() == 3 * kWarpGroupThreads;
  constexpr int kProducerRegisters = kConfig.widens() ? 128 : 56;
  constexpr int kConsumerRegisters = kConfig.widens() ? 240 : 224;

  if (kConfig.halves_rows || params.plans_early) release_next_kernel();
  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) shared_storage<Storage>().init();
  if (warp == 1 && !kConfig.widens() && cute::elect_one_sync()) {
    prefetch_tensor_map(params.key);
    prefetch_tensor_map(params.value);
  }
  __syncthreads();
  // The planner and the TMA loaders wait by themselves, once they have read the tables.
  const bool waits_later = warp == 0 || (warp < kProducerWarps && !kConfig.widens());
  if (!params.plans_early || !waits_later) wait_for_earlier_kernels();

  if (warp < kProducerWarps) {
    if constexpr (kMovesRegisters) release_registers<kProducerRegisters>();
    produce_pages<P>(params, warp);
  } else {
    if constexpr (kMovesRegisters) acquire_registers<kConsumerRegisters>();
    consume_forward<P, PagedOperations<P>>(params, warp - kProducerWarps);
  }
}

}  // namespace stretto::device::attention
