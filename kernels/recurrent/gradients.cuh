// The gradients of the queries, the keys and the gates, for all chunks in parallel.
//
// The kernel is persistent. An item is a chunk and a group of heads, which it takes in order, so the results
// repeat bit for bit. Two warp groups compute dQ and dK (key_gradients.cuh). In a third, one warp moves Q, K
// and their gradients, one loads all else, and one finishes the gates (gate_gradients.cuh). With a
// decay for each channel, an item is one head, and each group takes half its channels
// (channel_gradients.cuh).
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/channel_gradients.cuh"
#include "kernels/recurrent/key_gradients.cuh"
#include "kernels/recurrent/transfers.cuh"
#include "kernels/sm90/ring_position.cuh"

namespace stretto::device::recurrent {

template <Rule kRule, Decays kDecays, int kRank>
class Gradients {
 public:
  static STRETTO_DEVICE void run(const GradientParams& params) {
    constexpr int kProducerRegisters = kIsByChannel ? 24 : (kIsDeltaRule ? 40 : 56);
    constexpr int kConsumerRegisters = kIsByChannel ? 240 : (kIsDeltaRule ? 232 : 224);
    check_shared_start();
    Storage& shared = storage();
    const int warp = uniform_warp_index();
    if (threadIdx.x == 0) shared.init();
    __syncthreads();
    wait_for_earlier_kernels();

    if (warp < kGroupWarps) {
      release_registers<kProducerRegisters>();
      if (warp == 0 && cute::elect_one_sync()) move_keys(params);
      if (warp == 1 && cute::elect_one_sync()) load_heads(params);
      if constexpr (!kIsByChannel) {
        if (warp == 2) finish_gates(params);
      }
    } else {
      acquire_registers<kConsumerRegisters>();
      if constexpr (kIsByChannel) {
        compute_channels(params, warp / kGroupWarps - 1);
      } else if (warp < 2 * kGroupWarps) {
        compute<true>(params);
      } else {
        compute<false>(params);
      }
    }
  }

 private:
  static constexpr bool kIsDeltaRule = kRule != Rule::Plain;
  static constexpr bool kIsByChannel = kRule == Rule::DeltaByChannel;
  static constexpr bool kHasGate = kDecays != Decays::Given;
  static constexpr int kKeyStages = kIsByChannel ? 1 : 2;
  static constexpr int kValueStages = 2;
  static constexpr int kHeadStages = 4;

  struct ChannelWorkspace : ChannelSums {
    ChannelExponents exponents[kKeyPanels];
  };

  struct Storage {
    KeyStage keys[kKeyStages];
    ValueStage values[kValueStages];
    Panel panels[2 + (kHasGate ? kKeyPanels : 0)];
    Gates gates[kHeadStages];
    cute::conditional_t<kIsByChannel, ChannelWorkspace, HeadSums<kIsDeltaRule ? 2 : 1>[kHeadStages]> sums;
    Barrier keys_loaded[kKeyStages];
    Barrier keys_finished[kKeyStages];
    Barrier values_loaded[kValueStages];
    Barrier values_read[kValueStages];
    Barrier gates_loaded[kHeadStages];
    Barrier head_summed[kHeadStages];
    Barrier head_finished[kHeadStages];

    STRETTO_DEVICE Panel* weights() { return panels; }
    STRETTO_DEVICE Panel* raw_decays() { return panels + 2; }

    STRETTO_DEVICE void init() {
      const auto init_all = [](auto& barriers, int arrivals) {
        for (Barrier& barrier : barriers) barrier.init(arrivals);
      };
      init_all(keys_loaded, 1);
      init_all(keys_finished, 2 * kGroupWarps);
      init_all(values_loaded, 1);
      init_all(values_read, 2 * kGroupWarps);
      init_all(gates_loaded, 1);
      init_all(head_summed, 2 * kGroupWarps);
      init_all(head_finished, kIsByChannel ? 2 * kGroupWarps : 1);
      publish_barriers();
    }
  };
  static_assert(sizeof(Storage) <= kGradientSharedBytes);

  static STRETTO_DEVICE Storage& storage() { return shared_storage<Storage>(); }

  /// Goes through the block's items, and skips the unused slots.
  class Items {
   public:
    STRETTO_DEVICE explicit Items(const GradientParams& params) : params_(params) {}

    STRETTO_DEVICE bool next() {
      do {
        index_ += static_cast<int>(gridDim.x);
        if (slot() >= params_.slots) return false;
        chunk_ = params_.problem.sequences.chunk_in(slot());
      } while (chunk_.tokens() == 0);
      return true;
    }
    STRETTO_DEVICE int slot() const { return index_ / params_.items_of_slot; }
    /// The head of dQ and dK.
    STRETTO_DEVICE int in_slot() const { return index_ % params_.items_of_slot; }
    STRETTO_DEVICE int heads() const { return kIsByChannel ? 1 : params_.problem.group; }
    STRETTO_DEVICE int first_head() const { return in_slot() * heads(); }
    STRETTO_DEVICE int key_head() const {
      return kIsByChannel ? in_slot() / params_.problem.group : in_slot();
    }
    STRETTO_DEVICE const Chunk& chunk() const { return chunk_; }
    STRETTO_DEVICE ChunkRows rows() const { return {params_.problem.sequences, chunk_}; }

   private:
    const GradientParams& params_;
    int index_ = static_cast<int>(blockIdx.x - gridDim.x);
    Chunk chunk_;
  };

  static STRETTO_DEVICE void move_keys(const GradientParams& params) {
    Storage& shared = storage();
    Items loaded(params);
    const auto load_next = [&](int stage) {
      if (!loaded.next()) return;
      Barrier& full = shared.keys_loaded[stage];
      full.arrive_expecting(sizeof(KeyStage) + (kHasGate ? sizeof(KeyTile) : 0));
      if constexpr (kHasGate)
        loaded.rows().load_keys(params.raw_decay, loaded.in_slot(), shared.raw_decays(), full);
      loaded.rows().load_keys(params.query, loaded.key_head(), shared.keys[stage].queries, full);
      loaded.rows().load_keys(params.key, loaded.key_head(), shared.keys[stage].keys, full);
    };
#pragma unroll 1
    for (int stage = 0; stage < kKeyStages; ++stage) load_next(stage);
    RingPosition<kKeyStages> position;
    for (Items stored(params); stored.next(); position.step()) {
      const KeyStage& stage = shared.keys[position.stage];
      shared.keys_finished[position.stage].wait(position.parity);
      for (int panel = 0; panel < kKeyPanels; ++panel) {
        stored.rows().store(params.grad_query, stored.in_slot(), panel, stage.queries + panel);
        stored.rows().store(params.grad_key, stored.in_slot(), panel, stage.keys + panel);
        if constexpr (kHasGate)
          stored.rows().store(params.grad_raw_decay, stored.in_slot(), panel, shared.raw_decays() + panel);
      }
      wait_for_tma_stores();
      load_next(position.stage);
    }
  }

  static STRETTO_DEVICE void load_heads(const GradientParams& params) {
    Storage& shared = storage();
    const ChunkedProblem& problem = params.problem;
    RingPosition<kHeadStages> of_head;
    RingPosition<kValueStages> of_panel;
    for (Items items(params); items.next();) {
      const ChunkRows rows = items.rows();
#pragma unroll 1
      for (int head = items.first_head(); head < items.first_head() + items.heads(); ++head, of_head.step()) {
        const abi::Index record = problem.record(items.slot(), head);
        shared.head_finished[of_head.stage].wait(of_head.parity ^ 1);
        shared.gates_loaded[of_head.stage].arrive_expecting(sizeof(Gates));
        load_records(params.records.gates + record, 1, &shared.gates[of_head.stage],
                     shared.gates_loaded[of_head.stage]);
#pragma unroll 1
        for (int panel = 0; panel < problem.value_panels(); ++panel, of_panel.step()) {
          ValueStage& stage = shared.values[of_panel.stage];
          Barrier& full = shared.values_loaded[of_panel.stage];
          const abi::Index tile = record * problem.value_panels() + panel;
          shared.values_read[of_panel.stage].wait(of_panel.parity ^ 1);
          full.arrive_expecting(sizeof(ValueStage) - (kIsDeltaRule ? 0 : sizeof(Panel)));
          rows.load(params.grad_out, head, panel, &stage.grad_out, full);
          if constexpr (kIsDeltaRule) rows.load(params.grad_value, head, panel, &stage.grad_value, full);
          rows.load(params.residual, head, panel, &stage.residual, full);
          load_records(params.records.states + tile, 1, stage.state, full);
          load_records(params.records.grad_states + tile, 1, stage.grad_state, full);
        }
      }
      if constexpr (kIsByChannel) {
        // These have no second stage, so they wait in L2.
        rows.prefetch_keys(params.query, items.key_head(), problem.key_size);
        rows.prefetch_keys(params.key, items.key_head(), problem.key_size);
        if constexpr (kHasGate) {
          rows.prefetch_keys(params.raw_decay, items.first_head(), problem.key_size);
        } else {
          const abi::View& view = params.log_decay;
          const Chunk& chunk = items.chunk();
#pragma unroll 1
          for (int token = chunk.first; token < min(chunk.first + kChunkTokens, chunk.span.end); ++token)
            prefetch_bytes(static_cast<const float*>(view.data) +
                               view.offset(chunk.span.batch, token, items.first_head()),
                           problem.key_size * int{sizeof(float)});
        }
      }
    }
  }

  static STRETTO_DEVICE void finish_gates(const GradientParams& params) {
    Storage& shared = storage();
    RingPosition<kHeadStages> position;
    for (Items items(params); items.next();) {
#pragma unroll 1
      for (int head = 0; head < params.problem.group; ++head, position.step()) {
        shared.gates_loaded[position.stage].wait(position.parity);
        shared.head_summed[position.stage].wait(position.parity);
        store_gate_gradients<kRank>(params.gradients, params.has_own_beta, shared.gates[position.stage],
                                    shared.sums[position.stage], items.chunk(), items.first_head() + head);
        arrive_as_warp(shared.head_finished[position.stage]);
      }
    }
  }

  static STRETTO_DEVICE void compute_channels(const GradientParams& params, int key_panel) {
    Storage& shared = storage();
    RingPosition<kKeyStages> of_item;
    RingPosition<kHeadStages> of_head;
    RingPosition<kValueStages> of_panel;
    for (Items items(params); __shfl_sync(kAllLanes, int{items.next()}, 0) != 0;
         of_item.step(), of_head.step()) {
      ChannelGradient<kDecays> gradient(params, items.chunk(), items.first_head(),
                                        params.problem.record(items.slot(), items.first_head()), key_panel,
                                        shared.sums.exponents[key_panel]);
#pragma unroll 1
      for (int panel = 0; panel < params.problem.value_panels(); ++panel, of_panel.step()) {
        shared.values_loaded[of_panel.stage].wait(of_panel.parity);
        gradient.add_panel(shared.values[of_panel.stage]);
        arrive_as_warp(shared.values_read[of_panel.stage]);
      }
      shared.gates_loaded[of_head.stage].wait(of_head.parity);
      shared.keys_loaded[of_item.stage].wait(of_item.parity);
      gradient.finish_and_store(shared.keys[of_item.stage], shared.raw_decays(), shared.gates[of_head.stage],
                                shared.weights(), shared.sums);
      arrive_as_warp(shared.head_finished[of_head.stage]);
      arrive_as_warp(shared.keys_finished[of_item.stage]);
    }
  }

  template <bool kIsQuery>
  static STRETTO_DEVICE void compute(const GradientParams& params) {
    Storage& shared = storage();
    const ChunkedProblem& problem = params.problem;
    RingPosition<kKeyStages> of_item;
    RingPosition<kHeadStages> of_head;
    RingPosition<kValueStages> of_panel;
    for (Items items(params); __shfl_sync(kAllLanes, int{items.next()}, 0) != 0; of_item.step()) {
      shared.keys_loaded[of_item.stage].wait(of_item.parity);
      KeyGradient<kIsDeltaRule, kIsQuery, kRank> gradient(shared.keys[of_item.stage], problem.scale);
#pragma unroll 1
      for (int head = 0; head < problem.group; ++head, of_head.step()) {
        const Gates& gates = shared.gates[of_head.stage];
        shared.gates_loaded[of_head.stage].wait(of_head.parity);
        gradient.begin_head();
#pragma unroll 1
        for (int panel = 0; panel < problem.value_panels(); ++panel, of_panel.step()) {
          shared.values_loaded[of_panel.stage].wait(of_panel.parity);
          gradient.add_panel(shared.values[of_panel.stage], gates);
          arrive_as_warp(shared.values_read[of_panel.stage]);
        }
        gradient.end_head(gates, shared.sums[of_head.stage]);
        arrive_as_warp(shared.head_summed[of_head.stage]);
      }
      gradient.finish_and_store(shared.weights(), problem.normalizes);
      arrive_as_warp(shared.keys_finished[of_item.stage]);
    }
  }
};

}  // namespace stretto::device::recurrent
