// The backward pass's shared memory, and the thread that plans its work items and loads their tiles.
#pragma once

#include "kernels/attention/fragments.cuh"
#include "kernels/attention/pipeline.cuh"
#include "kernels/attention/tile_scheduler.cuh"

namespace stretto::device::attention {

/// A block of queries of one of the heads that share a KV head.
struct StepPlace {
  int block;
  int head;
};

/// One block of keys of one KV head. It takes a step for each block of queries that sees it and each query
/// head. Both run from the last to the first.
struct BackwardItem {
  int steps;  // Negative once no item is left.
  int key_block;
  int kv_head;
  Interval query_blocks;
  int first_index;  // In QueryBlocks, of the sequence's first block in the first of the heads.
  bool goes_by_head;
  Sequence sequence;
  Destination grad_query;  // Of the whole sequence, in the first of the query heads.
  Destination grad_key;
  Destination grad_value;

  STRETTO_DEVICE StepPlace first_place(int group) const { return {query_blocks.last, group - 1}; }
  STRETTO_DEVICE StepPlace after(StepPlace place, int group) const {
    if (goes_by_head) {
      return place.block > query_blocks.first ? StepPlace{place.block - 1, place.head}
                                              : StepPlace{query_blocks.last, place.head - 1};
    }
    return place.head > 0 ? StepPlace{place.block, place.head - 1} : StepPlace{place.block - 1, group - 1};
  }
  STRETTO_DEVICE int index_of(StepPlace place, int group) const {
    return first_index + place.block * group + place.head;
  }
};

/// Under a `mask_mod`, an item's `query_blocks` and its places count the entries of a list instead of blocks.
struct MaskedItem {
  const ListedQueries* list;
  const int* slots;  // Of its first row of cells, in the first of the heads.
  abi::Index head_stride;
  bool has_two_rows;
};

/// What the consumers need to know of a step beside its tiles. Keys and queries count from their blocks'
/// starts.
struct BackwardStep {
  static constexpr int kFinishes = 1;  // No other key block follows, so the consumers round and store dQ.
  static constexpr int kIsMasked = 2;

  int flags;
  int lowest;  // Query i sees keys i + lowest to i + highest.
  int highest;
  int keys;
  int queries;
  int query_row;
  unsigned head_hash;
  const RowStatistics* statistics;
};

/// What a step has beside its BackwardStep if the call has a mod.
struct ModdedStep {
  ModOrigin origin;
  int slots[kBackwardGroups];  // Of the cell for each 64 keys.
};

/// How a consumer group is to finish its next piece of dQ.
struct PieceOrder {
  int adds;  // The buffer holds the sum of the earlier key blocks.
  Destination grad_query;
};

template <class P>
struct BackwardStorage {
  static constexpr BackwardConfig kConfig = P::kConfig;
  static constexpr int kQueueStages = 2;
  static constexpr int kScoreStages = 2;
  using QueryTile = Tile<kConfig.block_queries, kConfig.variant.head_size>;
  using GradientTile = Tile<kConfig.block_queries, kConfig.variant.value_size>;

  Tile<kConfig.block_keys, kConfig.variant.head_size> key;
  Tile<kConfig.block_keys, kConfig.variant.value_size> value;
  QueryTile query[kConfig.query_stages];
  GradientTile grad_out[kConfig.gradient_stages];
  Tile<kConfig.block_keys, kConfig.block_queries> grad_scores[kScoreStages];
  float4 pieces[kBackwardGroups][kPieceValues / 4];
  float4 weights[kConfig.is_wide() ? kPieceValues / 4 : 1];
  float statistics[kConfig.query_stages][kConfig.statistics()];
  BackwardStep steps[kConfig.query_stages];
  PieceOrder orders[kBackwardGroups];
  BackwardItem items[kQueueStages];
  Ring<kQueueStages> queue;
  Ring<1> key_ring;
  Ring<1> value_ring;
  Ring<kConfig.query_stages> query_ring;
  Ring<kConfig.gradient_stages> grad_out_ring;
  Ring<kScoreStages> grad_scores_ring;
  Ring<1> weights_ring;
  Barrier piece_ordered[kBackwardGroups];
  Barrier piece_done[kBackwardGroups];
  MaskedItem masked_items[kQueueStages];
  ModdedStep modded_steps[kConfig.query_stages];

  STRETTO_DEVICE const MaskedItem& masked(const BackwardItem& item) const {
    return masked_items[&item - items];
  }

  STRETTO_DEVICE void init() {
    constexpr int kWarps = kBackwardGroups * kGroupWarps;
    queue.init(1, kWarps + kBackwardGroups);
    key_ring.init(1, kWarps);
    value_ring.init(1, kWarps);
    query_ring.init(1, kWarps);
    grad_out_ring.init(1, kWarps);
    grad_scores_ring.init(kConfig.is_wide() ? kGroupWarps : kWarps, kWarps);
    weights_ring.init(kGroupWarps, kGroupWarps);
    for (int group = 0; group < kBackwardGroups; ++group) {
      piece_ordered[group].init(1);
      piece_done[group].init(kGroupWarps);
    }
    publish_barriers();
  }
};

STRETTO_DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

template <class P>
class BackwardLoader {
 public:
  STRETTO_DEVICE explicit BackwardLoader(const BackwardParams& params) : params_(params) {}

  STRETTO_DEVICE void run() {
    for (RingPosition<Storage::kQueueStages> entry;; entry.step()) {
      Barrier& planned = shared().queue.acquire(entry);
      BackwardItem& item = shared().items[entry.stage];
      plan(item);
      planned.arrive();
      if (item.steps < 0) return;
      if (item.steps > 0) load(item);
    }
  }

 private:
  using Storage = BackwardStorage<P>;
  static constexpr BackwardConfig kConfig = P::kConfig;
  static constexpr int kQueries = kConfig.block_queries;
  static constexpr int kKeys = kConfig.block_keys;

  struct MaskedStep {
    int slots[kBackwardGroups];
    bool is_last;
  };

  static STRETTO_DEVICE Storage& shared() { return shared_storage<Storage>(); }

  /// Lower key blocks have higher levels, so they start first. That is the order in which dQ is summed.
  STRETTO_DEVICE void plan(BackwardItem& item) const {
    const Problem& problem = params_.problem;
    ClaimedTile tile;
    item.steps = -1;
    if (!find_tile(problem, params_.order, take_ticket(params_.order), tile)) return;
    const Sequence& sequence = tile.sequence;
    item.sequence = sequence;
    item.kv_head = tile.kv_head;
    item.key_block = abi::ceil_div(sequence.keys, kKeys) - 1 - tile.level;
    const int key = item.key_block * kKeys;
    item.query_blocks = sequence.queries_of(key, kKeys).blocks(kQueries);
    if (params_.blocks.needed != nullptr)
      item.query_blocks.last = min(item.query_blocks.last, params_.blocks.needed[tile.table_index] - 1);
    if constexpr (kConfig.variant.has_mask_mod) item.query_blocks = plan_mask(tile, item);
    item.steps = item.query_blocks.size() * problem.group;
    const int block = QueryBlocks::first_of(sequence, tile.table_index, kQueries);
    item.first_index = params_.blocks.index(tile.lane, block, problem.group, 0);
    if constexpr (!kConfig.variant.has_mask_mod) item.goes_by_head = kConfig.goes_by_head(sequence);
    item.grad_query = Destination::in(params_.grad_query, sequence.batch, tile.kv_head * problem.group,
                                      sequence.query_start, 0, sequence.queries, problem.head_size);
    item.grad_key = Destination::in(params_.grad_key, sequence.batch, tile.kv_head, sequence.key_start + key,
                                    0, sequence.keys - key, problem.head_size);
    item.grad_value = Destination::in(params_.grad_value, sequence.batch, tile.kv_head,
                                      sequence.key_start + key, 0, sequence.keys - key, problem.value_size);
  }

  /// Returns the entries of the item's list.
  STRETTO_DEVICE Interval plan_mask(const ClaimedTile& tile, BackwardItem& item) const {
    const Problem& problem = params_.problem;
    const MaskCells& cells = mods_of(params_).mask;
    const BlockLists& lists = mods_of(params_).lists;
    const Sequence& sequence = tile.sequence;
    const abi::Index first = lists.first_of(problem, cells, sequence, tile.table_index, tile.kv_head);
    const SequenceCells own = cells.of(sequence, tile.table_index, tile.kv_head * problem.group);
    const int row = item.key_block * (kKeys / kCellRows);
    shared().masked_items[&item - shared().items] = {
        lists.list<ListedQueries>(cells, first + item.key_block), own.slots + abi::Index{row} * own.stride,
        cells.heads > 1 ? abi::Index{cells.rows} * cells.columns : 0,
        kKeys > kCellRows && row + 1 < own.rows};
    // All items of a sequence choose alike, by how many queries see its first and its middle keys.
    const int seen_by =
        kQueries * max(lists.counts[first], lists.counts[first + (sequence.keys - 1) / kKeys / 2]);
    item.goes_by_head = kConfig.goes_by_head(sequence, seen_by);
    return {0, lists.counts[first + item.key_block] - 1};
  }

  STRETTO_DEVICE void load(const BackwardItem& item) {
    const int group = params_.problem.group;
    StepPlace place = item.first_place(group);
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step, place = item.after(place, group)) {
      StepPlace own = place;
      if constexpr (kConfig.variant.has_mask_mod) own.block = shared().masked(item).list[place.block].block;
      load_step(item, place, item.index_of(own, group), item.kv_head * group + own.head,
                own.block * kQueries);
      // The last item's keys and values are in use for longer than its queries, so these come second.
      if (step == 0) load_keys_and_values(item);
    }
  }

  STRETTO_DEVICE void load_keys_and_values(const BackwardItem& item) {
    const MapOrigin origin = MapOrigin::of_keys(params_.problem, item.sequence);
    const int key = item.key_block * kKeys;
    const int head = item.kv_head / params_.kv_parts;
    shared().value.load(params_.value, origin, head, key,
                        shared().value_ring.acquire(key_position_, sizeof(shared().value)));
    shared().key.load(params_.key, origin, head, key,
                      shared().key_ring.acquire(key_position_, sizeof(shared().key)));
    key_position_.step();
  }

  STRETTO_DEVICE void load_step(const BackwardItem& item, StepPlace place, int index, int head, int row) {
    constexpr int kStatisticsBytes = sizeof(shared().statistics[0]);
    const MapOrigin origin = MapOrigin::of_queries(params_.problem, item.sequence);
    const int stage = query_position_.stage;
    const float* statistics = params_.blocks.statistics + abi::Index{index} * kConfig.statistics();
    // These are read before the wait, so that their latency does not hold back the load of dO.
    const MaskedStep masked = read_mask(item, place, row);
    Barrier& loaded = shared().query_ring.acquire(query_position_);
    shared().query[stage].load(params_.query, origin, head, row, loaded);
    load_bytes(shared().statistics[stage], statistics, kStatisticsBytes, loaded);
    describe(item, head, row, shared().steps[stage]);
    describe_mods(item, masked, head, row, stage);
    loaded.arrive_expecting(Storage::QueryTile::kBytes + kStatisticsBytes);
    query_position_.step();

    shared().grad_out[grad_out_position_.stage].load(
        params_.grad_out, origin, head, row,
        shared().grad_out_ring.acquire(grad_out_position_, Storage::GradientTile::kBytes));
    grad_out_position_.step();
  }

  STRETTO_DEVICE void describe(const BackwardItem& item, int head, int row, BackwardStep& step) const {
    const Sequence& sequence = item.sequence;
    const int key = item.key_block * kKeys;
    step.lowest = row + sequence.lowest - key;
    step.highest = row + sequence.highest - key;
    step.keys = sequence.keys - key;
    step.queries = sequence.queries - row;
    // Queries past the end need no mask, as their `log_sum` is infinite.
    const bool is_masked = step.lowest + kQueries - 1 > 0 || min(step.highest, step.keys - 1) < kKeys - 1;
    const bool finishes = sequence.keys_of(row, kQueries).last < key + kKeys;
    step.flags = (is_masked ? BackwardStep::kIsMasked : 0) | (finishes ? BackwardStep::kFinishes : 0);
    step.query_row = sequence.query_start + row;
    step.statistics = params_.statistics + params_.problem.row_index(sequence.batch, head, step.query_row);
    if constexpr (kConfig.variant.has_dropout)
      step.head_hash = params_.problem.dropout.head_hash(sequence.batch, head);
  }

  STRETTO_DEVICE MaskedStep read_mask(const BackwardItem& item, StepPlace place, int row) const {
    if constexpr (kConfig.variant.has_mask_mod) {
      const MaskedItem& masked = shared().masked(item);
      const int* slot = masked.slots + place.head * masked.head_stride + row / kQueries;
      return {{*slot, masked.has_two_rows ? slot[mods_of(params_).mask.columns] : SequenceCells::kEmpty},
              masked.list[place.block].is_last != 0};
    } else {
      return {};
    }
  }

  STRETTO_DEVICE void describe_mods(const BackwardItem& item, MaskedStep masked, int head, int row,
                                    int stage) const {
    ModdedStep& modded = shared().modded_steps[stage];
    BackwardStep& step = shared().steps[stage];
    if constexpr (kConfig.variant.has_score_mod) {
      modded.origin = ModOrigin::of(params_.problem, item.sequence, head, row);
      // What a mod makes of a query past the end may be NaN.
      if (step.queries < kQueries) step.flags |= BackwardStep::kIsMasked;
    }
    if constexpr (kConfig.variant.has_mask_mod) {
      const int first = modded.slots[0] = masked.slots[0];
      const int second = modded.slots[1] = masked.slots[1];
      const bool is_full =
          first == SequenceCells::kFull && (kConfig.is_wide() || second == SequenceCells::kFull);
      step.flags = (is_full ? 0 : BackwardStep::kIsMasked) | (masked.is_last ? BackwardStep::kFinishes : 0);
    }
  }

  const BackwardParams& params_;
  RingPosition<1> key_position_;
  RingPosition<kConfig.query_stages> query_position_;
  RingPosition<kConfig.gradient_stages> grad_out_position_;
};

}  // namespace stretto::device::attention
