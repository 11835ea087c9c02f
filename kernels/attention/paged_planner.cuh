// The warp of paged attention that claims work items, describes them to the others and loads their queries.
#pragma once

#include "kernels/attention/paged_storage.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

template <class P>
class PagedPlanner {
  static constexpr PagedConfig kConfig = P::kConfig;
  using Storage = PagedStorage<P>;

 public:
  static STRETTO_DEVICE void run(const PagedParams& params) {
    Storage& shared = shared_storage<Storage>();
    RingPosition<kConfig.query_stages> position;
    RingPosition<kPagedQueueStages> entry;
    int parity = 0;
    // A block's first ticket is its index, so that no block takes two items while another has none.
    for (unsigned ticket = blockIdx.x; ticket < items_of(params); ticket = take_ticket(params)) {
      const PagedItem item = PagedItem::of(params.call, PagedConfig{kConfig},
                                           kConfig.splits_keys ? params.parts : 1, static_cast<int>(ticket));
      if (item.tile.rows == 0) continue;
      shared.queue.acquire(entry);
      describe(params.call, item, shared.entries[entry.stage]);
      shared.queue.publish_as_warp(entry.stage);
      entry.step();

      shared.query_ring.acquire(position);
      load_queries(params.call, item, shared.query[position.stage]);
      shared.query_ring.publish_as_warp(position.stage);
      position.step();

      shared.wants_item.wait(parity);
      parity ^= 1;
    }
    shared.queue.acquire(entry);
    if (lane_index() == 0) shared.entries[entry.stage].blocks.count = 0;
    shared.queue.publish_as_warp(entry.stage);
    check_requests(params.call.requests);
  }

 private:
  static STRETTO_DEVICE unsigned items_of(const PagedParams& params) {
    return static_cast<unsigned>(PagedItem::count(params.call, PagedConfig{kConfig}, params.parts));
  }

  /// The grid has no more blocks than items, and each block takes one ticket that has no item. So the counter
  /// is raised once for each item, and the last time it wraps around to zero.
  static STRETTO_DEVICE unsigned take_ticket(const PagedParams& params) {
    wait_for_earlier_kernels();
    const unsigned taken = lane_index() == 0 ? atomicInc(params.tickets, items_of(params) - 1) : 0;
    return gridDim.x + __shfl_sync(kAllLanes, taken, 0);
  }

  static STRETTO_DEVICE void check_requests(const Requests& requests) {
    for (unsigned request = blockIdx.x * abi::kWarpLanes + lane_index(); request <= requests.count;
         request += gridDim.x * abi::kWarpLanes)
      static_cast<void>(requests.check(static_cast<int>(request)));
  }

  static STRETTO_DEVICE void describe(const PagedProblem& call, const PagedItem& item,
                                      typename Storage::Entry& entry) {
    if (lane_index() == 0) entry.blocks = item.key_blocks(kConfig.block_keys);
#pragma unroll 1
    for (int row = lane_index(); row < kConfig.tile_rows(); row += abi::kWarpLanes) {
      // The sink counts in only one part.
      const float sink =
          item.part == 0 ? sink_of(call.problem, item.tile.head_of(item.kv_head, row)) : -infinity();
      entry.rows[PagedConfig{kConfig}.place_of(row)] = {item.tile.keys_of(row), item.result_index(call, row),
                                                        sink};
    }
  }

  /// The rows of a tile are no box of `q`, so TMA cannot load them. Rows and columns that do not exist are
  /// zero.
  static STRETTO_DEVICE void load_queries(const PagedProblem& call, const PagedItem& item,
                                          typename Storage::QueryTile* tiles) {
    const PagedTile& tile = item.tile;
    const int run = lane_index() % kPanelRuns;
    const auto* data = static_cast<const unsigned short*>(call.query.data);
#pragma unroll 1
    for (int first = 0; first < kConfig.tile_rows(); first += abi::kWarpLanes) {
      // Each lane finds one row, and then eight lanes copy each.
      const int own = first + lane_index();
      const abi::Index own_offset = call.query.offset(tile.token_of(own), tile.head_of(item.kv_head, own), 0);
      wait_for_earlier_kernels();
#pragma unroll 2
      for (int lane = lane_index() / kPanelRuns; lane < abi::kWarpLanes;
           lane += abi::kWarpLanes / kPanelRuns) {
        const abi::Index offset = __shfl_sync(kAllLanes, own_offset, lane);
        const int row = first + lane;
        const int place = PagedConfig{kConfig}.place_of(row);
        char* to = run_in(tiles[place / kGroupRows], place % kGroupRows, run);
#pragma unroll
        for (int panel = 0; panel < kConfig.variant.head_size; panel += kPanelColumns) {
          const int column = panel + run * kRunColumns;
          const bool exists = row < tile.rows && column < call.problem.head_size;
          start_copy<16>(to + Storage::QueryTile::offset(0, panel), data + (exists ? offset + column : 0),
                         exists);
        }
      }
    }
    wait_for_own_copies();
    fence_shared_memory();
  }
};

}  // namespace stretto::device::attention
