// The forward pass of Mamba-3. A block is one warp group, and takes one head of one sequence from chunk to
// chunk. Its products are transposed, as in kernels/recurrent/state.cuh.
//
// Without `kHasOutputs` it instead stores each chunk's first state and angles, for the backward pass.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/rotating/turning.cuh"

namespace stretto::device::recurrent {

template <RotatingConfig kConfig, bool kHasOutputs>
class RotatingScan : OwnHead {
 public:
  static STRETTO_DEVICE void run(const RotatingParams& params) {
    check_shared_start();
    if (threadIdx.x == 0) {
      for (Barrier& barrier : storage().loaded) barrier.init(kHasOutputs ? 3 : 2);
      storage().gate_loaded.init(1);
      publish_barriers();
    }
    __syncthreads();
    wait_for_earlier_kernels();
    RotatingScan(params).take_chunks();
  }

 private:
  struct Stage {
    Panel queries[kKeyPanels];  // Without outputs, the state leaves through these.
    Panel keys[kKeyPanels];
    Panel values;
  };

  struct Storage {
    Stage stages[2];
    Panel gate;
    Panel mixing;
    Panel out;
    RotatingGates gates[2];
    Biases biases;
    WarpAngles turns;
    Barrier loaded[2];
    Barrier gate_loaded;
  };
  static_assert(sizeof(Storage) <= kRotatingSharedBytes);

  static STRETTO_DEVICE Storage& storage() { return shared_storage<Storage>(); }

  STRETTO_DEVICE explicit RotatingScan(const RotatingParams& params)
      : OwnHead(params), shared_(storage()), warp_(uniform_warp_index()) {}

  STRETTO_DEVICE void take_chunks() {
    start_loads(0);
    load_rates(0);
    shared_.biases.load(params_, head_);
    float first_angle = begin();
    find_turns();
    load_rates(1);
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < chunks_; ++index) {
      const float before_warp = first_angle + shared_.turns.sum(0, warp_);
      first_angle = within_one_turn(first_angle + shared_.turns.sum());
      angles_.add_from_lanes(before_warp);
      shared_.loaded[index % 2].wait(index / 2 % 2);
      if constexpr (kHasOutputs) {
        advance_with_outputs(index, shared_.stages[index % 2], shared_.gates[index % 2]);
      } else {
        advance(index, shared_.stages[index % 2], shared_.gates[index % 2]);
      }
    }
    if constexpr (kHasOutputs) {
      publish();
      if (chunks_ > 0 && warp_ == 3 && cute::elect_one_sync()) store_outputs(chunks_ - 1);
    }
    end(first_angle);
    wait_for_staging();
  }

  static STRETTO_DEVICE float within_one_turn(float angle) {
    constexpr float kTurnTail = -1.7484555e-07F;  // What 2 * kPi lacks.
    const float turns = floorf(angle * (1 / (2 * kPi)));
    return fmaf(-turns, kTurnTail, fmaf(-turns, 2 * kPi, angle));
  }
  static STRETTO_DEVICE void publish() {
    fence_shared_memory();
    __syncthreads();
  }

  /// Three warps each load a part of a stage.
  STRETTO_DEVICE void start_loads(int index) const {
    if (index >= chunks_ || warp_ == 3 || (warp_ == 0 && !kHasOutputs) || !cute::elect_one_sync()) return;
    Stage& stage = shared_.stages[index % 2];
    Barrier& full = shared_.loaded[index % 2];
    if (warp_ < kSides) {
      full.arrive_expecting(sizeof(KeyTile));
      load_keys(warp_, index, warp_ == 0 ? stage.queries : stage.keys, full);
      return;
    }
    full.arrive_expecting(sizeof(Panel) + sizeof(RotatingGates));
    rows_at(index).load(params_.value, head_, 0, &stage.values, full);
    load_records(params_.records.gates + record_at(index), 1, &shared_.gates[index % 2], full);
    if (index + 1 < chunks_) rows_at(index + 1).prefetch_keys(params_.value, head_, kPanelSize);
    if (index + 2 < chunks_) prefetch_record(params_.records.gates + record_at(index + 2));
  }
  STRETTO_DEVICE void store_outputs(int index) const {
    rows_at(index).store(params_.out, head_, 0, &shared_.out);
    cute::tma_store_arrive();
  }
  /// The fourth warp moves the two panels that have only one stage.
  STRETTO_DEVICE void move_single_panels(int index) const {
    if (warp_ != 3 || !cute::elect_one_sync()) return;
    if (index > 0) store_outputs(index - 1);
    if constexpr (kConfig.is_gated) {
      shared_.gate_loaded.arrive_expecting(sizeof(Panel));
      rows_at(index).load(params_.gate, head_, 0, &shared_.gate, shared_.gate_loaded);
      if (index + 1 < chunks_) rows_at(index + 1).prefetch_keys(params_.gate, head_, kPanelSize);
    }
  }

  STRETTO_DEVICE void load_rates(int index) {
    rates_.load(params_, chunk_at(index), head_, record_at(index));
    prefetch_rows<kMaxAngles * size_of(kConfig.rates)>(params_.rates, params_.angles, chunk_at(index + 1),
                                                       head_);
  }
  /// A barrier must follow before the totals are read.
  STRETTO_DEVICE void find_turns() {
    angles_ = sum_turns(rates_);
    angles_.share_totals<true>(shared_.turns);
  }

  STRETTO_DEVICE void advance(int index, Stage& stage, const RotatingGates& gates) {
    turn_rows<1>(stage.keys, shared_.biases, angles_);
    wait_for_staging();
    store_record(round_and_decay(gates), stage.queries, params_.records.states + record_at(index));
    Operand<> written = with_columns_scaled(Operand<>::load_transposed(&stage.values), gates.write);
    publish();
    start_loads(index + 1);
    start_adding(state_, written, DownColumns(stage.keys));
    ShortAngles::store(angles_, params_.records.angles[record_at(index)]);
    find_turns();
    load_rates(index + 2);
    finish(state_, written);
    __syncthreads();
  }

  STRETTO_DEVICE void advance_with_outputs(int index, Stage& stage, const RotatingGates& gates) {
    turn_rows<0>(stage.queries, shared_.biases, angles_);
    Operand<kKeySize> rounded = round_and_decay(gates);
    publish();
    start_loads(index + 1);
    move_single_panels(index);
    Accumulator<> scores;
    Accumulator<> out;
    start_product<kKeySize>(scores, AlongRows(stage.queries), AlongRows(stage.keys));
    start_product<kKeySize>(out, rounded, AlongRows(stage.queries));
    find_turns();
    finish(scores, out, rounded);

    Operand<> values = Operand<>::load_transposed(&stage.values);
    Operand<> written = with_columns_scaled(values, gates.write);
    start_adding(state_, written, DownColumns(stage.keys));
    store_mixing(scores, gates);
    scale_columns(out, gates.read);
    wait_for_staging();
    publish();
    start_adding(out, values, AlongRows(&shared_.mixing));
    load_rates(index + 2);  // The next fence waits for these, and is far from here.
    if constexpr (kConfig.is_gated) {
      shared_.gate_loaded.wait(index % 2);
      const Operand<> gate = Operand<>::load_transposed(&shared_.gate);
      Accumulator<> open;
      open.assign([&](int pair) { return times(gate[pair], sigmoid(gate[pair])); });
      open.fence();
      finish(out, values, state_, written);
      Operand<>::of([&](int pair) { return times(out[pair], open[pair]); }).store_transposed(&shared_.out);
    } else {
      finish(out, values, state_, written);
      Operand<>::rounded(out).store_transposed(&shared_.out);
    }
  }

  /// P, whose diagonal also gets the skip.
  STRETTO_DEVICE void store_mixing(const Accumulator<>& scores, const RotatingGates& gates) const {
    const Triangle all = Triangle::of(scores);
    const auto decayed = [&](float2 values, int pair, bool is_own) {
      return times(times(values, at_columns(gates.beta + (is_own ? kBlock * warp_ : 0), pair)),
                   decays_in_triangle(gates, pair, is_own));
    };
    store_triangle(
        &shared_.mixing, [&](int pair) { return decayed(all.earlier[pair], pair, false); },
        [&](int pair) {
          const float own =
              fmaf(all.diagonal(pair % 2), gates.own_beta[row_of(pair)], gates.skip[row_of(pair)]);
          return with_diagonal(decayed(all.own[pair], pair, true), pair, own);
        });
  }

  Storage& shared_;
  int warp_;
  RatesToSum<kConfig.rates> rates_;  // Of the chunk after that of `angles_`.
  Angles angles_;
};

}  // namespace stretto::device::recurrent
