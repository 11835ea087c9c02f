// The part of a recurrence that goes from chunk to chunk. A block takes one segment, and one or two panels
// of the values.
//
// One thread loads the chunks into a ring of stages. Each panel has a warp group, which holds its columns of
// the state (state.cuh) and writes its results over the values. The same thread stores those, and then loads
// the stage again.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/lower_blocks.cuh"
#include "kernels/recurrent/state.cuh"
#include "kernels/sm90/ring_position.cuh"

namespace stretto::device::recurrent {

template <MainloopConfig kConfig, int kStages>
class Mainloop {
 public:
  static STRETTO_DEVICE void run(const MainloopParams& params) {
    constexpr int kProducerRegisters = 40;
    constexpr int kStateRegisters = 232;
    check_shared_start();
    Storage& shared = storage();
    const int warp = uniform_warp_index();
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        shared.loaded[stage].init(1);
        shared.finished[stage].init(kConfig.groups * kGroupWarps);
      }
      publish_barriers();
    }
    shared.clear_matrices();
    __syncthreads();
    wait_for_earlier_kernels();

    if (warp < kGroupWarps) {
      if constexpr (kConfig.groups > 1) release_registers<kProducerRegisters>();
      if (warp == 0 && cute::elect_one_sync()) Mainloop(params).produce();
    } else {
      if constexpr (kConfig.groups > 1) acquire_registers<kStateRegisters>();
      Mainloop(params).consume(warp / kGroupWarps - 1);
    }
  }

 private:
  static constexpr bool kIsReverse = kConfig.pass == Pass::Reverse;
  static constexpr int kPanelsOfHead = kConfig.groups / kConfig.heads;

  struct Storage {
    Panel panels[kStages * kConfig.stage_panels() + kConfig.staging_panels()];
    alignas(16) char vectors[kStages][kConfig.vector_bytes()];
    Barrier loaded[kStages];
    Barrier finished[kStages];

    STRETTO_DEVICE Panel* stage(int index) { return panels + index * kConfig.stage_panels(); }
    STRETTO_DEVICE Factors* factors(int index) { return reinterpret_cast<Factors*>(vectors[index]); }
    STRETTO_DEVICE ChannelDecays* channel_decays(int index) {
      return reinterpret_cast<ChannelDecays*>(factors(index) + kConfig.heads);
    }
    STRETTO_DEVICE Panel* staging(int group) { return stage(kStages) + group * kKeyPanels; }

    /// No load reaches the upper blocks of M and T.
    STRETTO_DEVICE void clear_matrices() {
      constexpr int kRuns = (kConfig.stage_panels() - kConfig.mixing_at()) * sizeof(Panel) / sizeof(uint4);
      for (int index = 0; index < kStages; ++index) {
        for (int run = static_cast<int>(threadIdx.x); run < kRuns; run += kConfig.threads())
          reinterpret_cast<uint4*>(stage(index) + kConfig.mixing_at())[run] = {};
      }
      fence_shared_memory();
    }
  };
  static_assert(sizeof(Storage) <= kConfig.shared_bytes(kStages));

  static STRETTO_DEVICE Storage& storage() { return shared_storage<Storage>(); }

  STRETTO_DEVICE explicit Mainloop(const MainloopParams& params) : params_(params), problem_(params.problem) {
    const unsigned across_values = kConfig.state_panels(problem_) / kPanelsOfHead;
    const unsigned across_heads = problem_.heads / kConfig.heads;
    first_panel_ = static_cast<int>(blockIdx.x % across_values) * kPanelsOfHead;
    first_head_ = static_cast<int>(blockIdx.x / across_values % across_heads) * kConfig.heads;
    segment_ = static_cast<int>(blockIdx.x / across_values / across_heads);
    span_ = problem_.sequences.span(segment_ / problem_.segments);
    first_slot_ = static_cast<int>(problem_.sequences.first_slot(segment_ / problem_.segments));
    const int all_chunks = abi::ceil_div(span_.end - span_.first, kChunkTokens);
    const int step = abi::ceil_div(all_chunks, problem_.segments);
    first_chunk_ = min(segment_ % problem_.segments * step, all_chunks);
    chunks_ = min(step, all_chunks - first_chunk_);
  }

  STRETTO_DEVICE int head_of(int group) const { return first_head_ + group / kPanelsOfHead; }
  STRETTO_DEVICE int panel_of(int group) const { return first_panel_ + group % kPanelsOfHead; }
  STRETTO_DEVICE int chunk_at(int step) const {
    return first_chunk_ + (kIsReverse ? chunks_ - 1 - step : step);
  }
  STRETTO_DEVICE ChunkRows rows_at(int step) const {
    return {problem_.sequences, {span_, span_.first + chunk_at(step) * kChunkTokens}};
  }
  STRETTO_DEVICE abi::Index record_at(int step, int group) const {
    return problem_.record(first_slot_ + chunk_at(step), head_of(group));
  }

  STRETTO_DEVICE void produce() const {
    Storage& shared = storage();
    RingPosition<kStages> position;
#pragma unroll 1
    for (int step = 0; step < chunks_ + kStages; ++step, position.step()) {
      Panel* stage = shared.stage(position.stage);
      Panel* values = stage + kConfig.values_at();
      if (step >= kStages) {
        shared.finished[position.stage].wait(position.parity ^ 1);
        for (int group = 0; group < kConfig.groups && kConfig.stores_rows(); ++group)
          rows_at(step - kStages).store(params_.out, head_of(group), panel_of(group), values + group);
      }
      if (step >= chunks_) continue;

      Barrier& loaded = shared.loaded[position.stage];
      loaded.arrive_expecting(kConfig.loaded_bytes());
      const ChunkRows rows = rows_at(step);
      const Records& records = params_.records;
      const abi::Index record = record_at(step, 0);
      if constexpr (kConfig.is_by_channel()) {
        load_records(&records.decayed_keys[record].keys, kConfig.values_at() / kKeyPanels, stage, loaded);
        load_records(records.channel_decays + record, 1, shared.channel_decays(position.stage), loaded);
      } else {
        const int key_head = first_head_ / problem_.group;
        rows.load_keys(params_.key, key_head, stage, loaded);
        if constexpr (kConfig.reads_queries())
          rows.load_keys(params_.query, key_head, stage + kConfig.query_at(), loaded);
      }
      load_records(records.factors + record, kConfig.heads, shared.factors(position.stage), loaded);
      if constexpr (kConfig.reads_queries())
        load_lower_blocks(records.mixing + record, kConfig.heads, stage + kConfig.mixing_at(), loaded);
      if constexpr (kConfig.rule != Rule::Plain)
        load_lower_blocks(records.inverse + record, kConfig.heads, stage + kConfig.inverse_at(), loaded);
      wait_for_tma_stores();
      for (int group = 0; group < kConfig.groups; ++group)
        rows.load(params_.value, head_of(group), panel_of(group), values + group, loaded);
    }
    wait_for_tma_stores();
  }

  STRETTO_DEVICE void consume(int group) const {
    Storage& shared = storage();
    State<kConfig.rule, kConfig.summarizes> state;
    const auto for_each_in = [&](const abi::View& view, auto visit) {
      const int columns =
          kConfig.summarizes ? kConfig.state_panels(problem_) * kPanelSize : problem_.value_size;
      state.for_each_in(view, problem_.key_size, columns, segment_, head_of(group), panel_of(group), visit);
    };
    state.set_to_identity(kConfig.summarizes ? panel_of(group) - problem_.value_panels() : -1);
    if constexpr (!kConfig.summarizes)
      for_each_in(params_.first_state, [](float& own, const float& in_memory) { own = in_memory; });
    const int head = group / kPanelsOfHead;
    const int chunks = __shfl_sync(kAllLanes, chunks_, 0);
    RingPosition<kStages> position;
#pragma unroll 1
    for (int step = 0; step < chunks; ++step, position.step()) {
      Panel* stage = shared.stage(position.stage);
      const ChunkOperands chunk{.queries = stage + kConfig.query_at(),
                                .keys = stage,
                                .written_keys = stage + kConfig.written_keys_at(),
                                .values = stage + kConfig.values_at() + group,
                                .mixing = stage + kConfig.mixing_at() + head,
                                .inverse = stage + kConfig.inverse_at() + head,
                                .factors = shared.factors(position.stage)[head],
                                .channel_decays = *shared.channel_decays(position.stage)};
      const abi::Index tile = record_at(step, group) * problem_.value_panels() + panel_of(group);
      shared.loaded[position.stage].wait(position.parity);
      if constexpr (kConfig.pass == Pass::Outputs) {
        state.advance_with_outputs(chunk);
      } else if constexpr (kConfig.pass == Pass::States) {
        state.advance(chunk, {shared.staging(group), params_.records.states + tile});
      } else {
        state.retreat(chunk, {shared.staging(group), params_.records.grad_states + tile});
      }
      fence_shared_memory();
      arrive_as_warp(shared.finished[position.stage]);
    }
    for_each_in(params_.last_state, [](float own, float& in_memory) { in_memory = own; });
    if constexpr (kConfig.stores_states()) wait_for_staging();
  }

  const MainloopParams& params_;
  const ChunkedProblem& problem_;
  int segment_;  // Among those of all sequences.
  int first_head_;
  int first_panel_;
  Span span_;
  int first_slot_;  // Of the sequence.
  int first_chunk_;
  int chunks_;
};

}  // namespace stretto::device::recurrent
