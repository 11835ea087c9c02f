// Hands out the tiles of a persistent kernel in the order that TileOrder describes.
#pragma once

#include "kernels/attention/tiles.cuh"

namespace stretto::device::attention {

struct ClaimedTile {
  Sequence sequence;
  int table_index;  // Zero unless sequences are packed.
  int lane;
  int kv_head;
  int level;
};

STRETTO_DEVICE unsigned tiles_in_lane(const TileOrder& order) {
  return order.list != nullptr ? *order.listed : order.tiles;
}

/// One thread of each cluster must call this until it gets a ticket that has no tile. A block only ever holds
/// tickets that it took while running, so a tile may wait for any earlier one.
template <int kCluster = 1>
STRETTO_DEVICE unsigned take_ticket(const TileOrder& order) {
  // The grid's last ticket wraps the counter around to zero.
  return atomicInc(order.tickets, tiles_in_lane(order) * order.lanes + gridDim.x / kCluster - 1);
}

/// Finds a ticket's tile, or returns false if none was left.
STRETTO_DEVICE bool find_tile(const Problem& problem, const TileOrder& order, unsigned ticket,
                              ClaimedTile& tile) {
  const unsigned tiles = tiles_in_lane(order);
  if (ticket >= tiles * order.lanes) return false;

  const bool is_leading = ticket < order.leading_lanes * tiles;
  const unsigned width = is_leading ? order.section_lanes : order.lanes - order.leading_lanes;
  const unsigned first_lane = is_leading ? ticket / (width * tiles) * width : order.leading_lanes;
  const unsigned in_section = ticket - first_lane * tiles;
  const unsigned entry = in_section / width;
  tile.lane = static_cast<int>(first_lane + in_section % width);
  tile.kv_head = tile.lane % problem.kv_heads;
  if (order.list != nullptr) {
    tile.table_index = order.list[entry].sequence;
    tile.level = order.list[entry].level;
    tile.sequence = problem.table[tile.table_index];
  } else {
    tile.table_index = 0;
    tile.level = static_cast<int>(tiles - 1 - entry);
    tile.sequence = problem.member(tile.lane / problem.kv_heads);
  }
  return true;
}

}  // namespace stretto::device::attention
