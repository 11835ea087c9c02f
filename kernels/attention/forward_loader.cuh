// The forward pass's shared memory, and the three threads that fill it: one plans tiles and loads their
// queries, one loads keys, and one loads values.
#pragma once

#include "kernels/attention/fragments.cuh"
#include "kernels/attention/pipeline.cuh"
#include "kernels/attention/tile_scheduler.cuh"

namespace stretto::device::attention {

/// What one consumer group needs to know of its 64 queries. Keys count from the tile's first block.
struct ForwardUnit {
  Destination out;
  abi::Index first_row;  // In the dense arrays of row statistics.
  Interval unmasked;     // The blocks whose every key each row sees.
  int lowest;            // Row r sees keys r + lowest to r + highest, up to the last.
  int highest;
  int last_key;
  float sink;
  unsigned head_hash;
  int query_row;
};

template <int kGroups>
struct ForwardTile {
  int blocks;  // Zero once no tile is left.
  int first_key;
  int kv_head;
  MapOrigin keys;
  ForwardUnit units[kGroups];
};

/// What a tile has beside its ForwardTile if the call has a mod.
template <int kGroups>
struct ModdedTile {
  const ListedKeys* list;
  ModOrigin origins[kGroups];
};

/// Under a `mask_mod`, this comes with each block of keys.
template <int kGroups>
struct MaskedKeys {
  int first;
  int slots[kGroups];
};

template <class P>
struct ForwardStorage {
  static constexpr ForwardConfig kConfig = P::kConfig;
  static constexpr int kQueueStages = 2;
  using QueryTile = Tile<kGroupRows, kConfig.variant.head_size>;
  using KeyTile = Tile<kConfig.block_keys, kConfig.variant.head_size>;
  using ValueTile = Tile<kConfig.block_keys, kConfig.variant.value_size>;

  QueryTile query[kConfig.query_stages][kConfig.groups];
  KeyTile key[kConfig.key_stages];
  ValueTile value[kConfig.value_stages];
  char staging[kConfig.groups * kGroupWarps][kStagingBytes];
  ForwardTile<kConfig.groups> tiles[kQueueStages];
  Ring<kQueueStages> queue;
  Ring<kConfig.query_stages> query_ring;
  Ring<kConfig.key_stages, kConfig.cluster> key_ring;
  Ring<kConfig.value_stages, kConfig.cluster> value_ring;
  // What the first block of a cluster sends to the others.
  Barrier ticket_sent[kQueueStages];
  unsigned tickets[kQueueStages];
  ModdedTile<kConfig.groups> modded_tiles[kQueueStages];
  MaskedKeys<kConfig.groups> masked_keys[kConfig.key_stages];

  STRETTO_DEVICE void init() {
    constexpr int kWarps = kConfig.groups * kGroupWarps;
    queue.init(1, kWarps + 2);
    query_ring.init(1, kWarps);
    key_ring.init(1, kWarps);
    value_ring.init(1, kWarps);
    for (Barrier& sent : ticket_sent) sent.init(1);
    publish_barriers();
  }
};

template <class P>
class ForwardLoader {
  static constexpr ForwardConfig kConfig = P::kConfig;
  static constexpr int kCluster = kConfig.cluster;
  static constexpr int kUnits = kConfig.groups * kCluster;  // Of a tile.
  using Storage = ForwardStorage<P>;

 public:
  static STRETTO_DEVICE void plan_and_load_queries(const ForwardParams& params) {
    Storage& shared = shared_storage<Storage>();
    RingPosition<kConfig.query_stages> position;
    for (RingPosition<Storage::kQueueStages> entry;; entry.step(), position.step()) {
      Barrier& planned = shared.queue.acquire(entry);
      ClaimedTile claimed;
      if (!find_tile(params.problem, params.order, ticket_for(params.order, entry), claimed)) {
        shared.tiles[entry.stage].blocks = 0;
        planned.arrive();
        return;
      }
      plan(params, claimed, shared.tiles[entry.stage]);
      plan_mods(params, claimed, shared.tiles[entry.stage], shared.modded_tiles[entry.stage]);
      planned.arrive();

      Barrier& loaded = shared.query_ring.acquire(position, sizeof(shared.query[0]));
      const MapOrigin origin = MapOrigin::of_queries(params.problem, claimed.sequence);
#pragma unroll 1
      for (int group = 0; group < kConfig.groups; ++group) {
        const Unit unit = unit_of(params.problem, claimed, first_own_unit() + group);
        shared.query[position.stage][group].load(params.query, origin, unit.head, unit.row, loaded);
      }
    }
  }

  /// Loads each tile's keys, or each tile's values.
  template <bool kAreKeys, class T, int kStages>
  static STRETTO_DEVICE void stream(const abi::TensorMap& map, T (&buffers)[kStages],
                                    Ring<kStages, kCluster>& ring) {
    Storage& shared = shared_storage<Storage>();
    RingPosition<kStages> position;
    for (RingPosition<Storage::kQueueStages> entry;; entry.step()) {
      shared.queue.wait(entry);
      const auto& tile = shared.tiles[entry.stage];
      if (tile.blocks == 0) break;
      const MapOrigin origin = tile.keys;
      const int head = tile.kv_head;
      if constexpr (kConfig.variant.has_mask_mod) {
        const ListedKeys* listed = shared.modded_tiles[entry.stage].list;
#pragma unroll 1
        for (int left = tile.blocks; left > 0; --left, ++listed, position.step()) {
          MaskedKeys<kConfig.groups> keys{listed->block * kConfig.block_keys};
#pragma unroll
          for (int group = 0; kAreKeys && group < kConfig.groups; ++group)
            keys.slots[group] = listed->slots[first_own_unit() + group];
          Barrier& loaded = ring.acquire(position);
          if constexpr (kAreKeys) shared.masked_keys[position.stage] = keys;
          loaded.arrive_expecting(T::kBytes);
          buffers[position.stage].template load<kCluster>(map, origin, head, keys.first, loaded);
        }
      } else {
        const int end = tile.first_key + tile.blocks * kConfig.block_keys;
#pragma unroll 1
        for (int key = tile.first_key; key < end; key += kConfig.block_keys, position.step())
          buffers[position.stage].template load<kCluster>(map, origin, head, key,
                                                          ring.acquire(position, T::kBytes));
      }
      shared.queue.release(entry.stage);
    }
    if constexpr (kCluster > 1) ring.drain(position);
  }

 private:
  /// A free entry of the queue shows that all blocks have loaded its last tile, and so have read its ticket.
  static STRETTO_DEVICE unsigned ticket_for(const TileOrder& order,
                                            RingPosition<Storage::kQueueStages> entry) {
    Barrier& sent = shared_storage<Storage>().ticket_sent[entry.stage];
    unsigned& received = shared_storage<Storage>().tickets[entry.stage];
    if (rank_in_cluster<kCluster>() > 0) {
      sent.wait(entry.parity);
      return received;
    }
    const unsigned ticket = take_ticket<kCluster>(order);
    for (int rank = 1; rank < kCluster; ++rank) sent.store_in_block(rank, received, ticket);
    return ticket;
  }

  static STRETTO_DEVICE int first_own_unit() { return rank_in_cluster<kCluster>() * kConfig.groups; }

  static STRETTO_DEVICE Unit unit_of(const Problem& problem, const ClaimedTile& tile, int in_tile) {
    return Unit::of({false, kGroupRows, problem.group, kUnits}, tile.sequence, tile.kv_head, tile.level,
                    in_tile);
  }

  static STRETTO_DEVICE void plan_mods(const ForwardParams& params, const ClaimedTile& claimed,
                                       ForwardTile<kConfig.groups>& tile,
                                       ModdedTile<kConfig.groups>& modded) {
    static_assert(kUnits <= kMaxTileUnits && kGroupRows == kCellRows);
    const Problem& problem = params.problem;
    if constexpr (kConfig.variant.has_mask_mod) {
      const CallMods& mods = mods_of(params);
      const abi::Index number =
          mods.lists.first_of(problem, mods.mask, claimed.sequence, claimed.table_index, claimed.kv_head) +
          claimed.level;
      tile.blocks = mods.lists.counts[number];
      modded.list = mods.lists.list<ListedKeys>(mods.mask, number);
    }
#pragma unroll 1
    for (int group = 0; kConfig.variant.has_score_mod && group < kConfig.groups; ++group) {
      const Unit unit = unit_of(problem, claimed, first_own_unit() + group);
      modded.origins[group] = ModOrigin::of(problem, claimed.sequence, unit.head, unit.row);
    }
  }

  static STRETTO_DEVICE void plan(const ForwardParams& params, const ClaimedTile& claimed,
                                  ForwardTile<kConfig.groups>& tile) {
    constexpr int kKeys = kConfig.block_keys;
    const Problem& problem = params.problem;
    const Sequence& sequence = claimed.sequence;
    const int first_row = unit_of(problem, claimed, 0).row;
    const int end_row = unit_of(problem, claimed, kUnits - 1).row + kGroupRows;
    const Interval blocks = sequence.keys_of(first_row, end_row - first_row).blocks(kKeys);
    // A tile that sees nothing takes one masked block, so that the loop has no special case.
    tile.blocks = max(blocks.size(), 1);
    const int first_key = blocks.first * kKeys;
    tile.first_key = first_key;
    tile.kv_head = claimed.kv_head;
    tile.keys = MapOrigin::of_keys(problem, sequence);
#pragma unroll 1
    for (int group = 0; group < kConfig.groups; ++group) {
      const Unit unit = unit_of(problem, claimed, first_own_unit() + group);
      ForwardUnit& planned = tile.units[group];
      planned.query_row = sequence.query_start + unit.row;
      planned.out = Destination::in(params.out, sequence.batch, unit.head, planned.query_row, 0,
                                    unit.exists ? sequence.queries - unit.row : 0, problem.value_size);
      planned.first_row = problem.row_index(sequence.batch, unit.head, planned.query_row);
      planned.lowest = unit.row + sequence.lowest - first_key;
      planned.highest = unit.row + sequence.highest - first_key;
      planned.last_key = sequence.keys - 1 - first_key;
      planned.unmasked = {abi::ceil_div(max(planned.lowest + kGroupRows - 1, 0), kKeys),
                          max(min(planned.highest, planned.last_key) + 1, 0) / kKeys - 1};
      planned.sink = sink_of(problem, unit.head);
      if constexpr (kConfig.variant.has_dropout)
        planned.head_hash = problem.dropout.head_hash(sequence.batch, unit.head);
    }
  }
};

}  // namespace stretto::device::attention
