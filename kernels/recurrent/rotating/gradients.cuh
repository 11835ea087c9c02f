// The backward pass of Mamba-3. A block is one warp group, and takes one head of one sequence from its last
// chunk to its first. The equations are those of state.cuh and key_gradients.cuh in kernels/recurrent/.
//
// A token's turn moves its own angle and all later ones. Turning those and the state before them together
// changes nothing but the final state. So the sum of the later angles' gradients follows from S and dS at
// each chunk's start, and rounding errors do not add up along the sequence. side_passes.cuh adds the chunk's
// own.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/rotating/turning.cuh"

namespace stretto::device::recurrent {

template <bool kIsGated>
class RotatingGradients : OwnHead {
 public:
  static STRETTO_DEVICE void run(const RotatingGradientParams& params) {
    check_shared_start();
    if (threadIdx.x == 0) {
      storage().keys_loaded.init(kSides);
      storage().values_loaded.init(2);
      publish_barriers();
    }
    __syncthreads();
    wait_for_earlier_kernels();
    RotatingGradients(params).take_chunks();
  }

 private:
  /// It has one stage. The next chunk waits in L2.
  struct Storage {
    Panel rows[kSides * kKeyPanels];
    Panel state[kKeyPanels];
    Panel grad_state[kKeyPanels];
    Panel alternating[2];  // V, which dV overwrites, and P.
    Panel weights;         // B
    Panel grad_out;        // It is multiplied by the gate in place.
    Panel gate;            // It becomes the derivative by the gate, and then its gradient.
    RotatingGates gates;
    Biases biases;
    WarpAngles grad_angles;
    WarpAngles of_states;
    float2 bias_sums[kSides * kKeyPanels][kWarpGroupThreads];
    Barrier keys_loaded;
    Barrier values_loaded;
  };
  static_assert(sizeof(Storage) <= kRotatingSharedBytes);

  static STRETTO_DEVICE Storage& storage() { return shared_storage<Storage>(); }

  STRETTO_DEVICE explicit RotatingGradients(const RotatingGradientParams& params)
      : OwnHead(params.scan), all_(params), shared_(storage()), warp_(uniform_warp_index()) {}

  STRETTO_DEVICE Panel* queries() const { return shared_.rows; }
  STRETTO_DEVICE Panel* keys() const { return shared_.rows + kKeyPanels; }
  STRETTO_DEVICE Panel* values(int index) const { return shared_.alternating + (index & 1); }
  STRETTO_DEVICE Panel* mixing(int index) const { return values(index + 1); }
  static STRETTO_DEVICE void publish() {
    fence_shared_memory();
    __syncthreads();
  }

  STRETTO_DEVICE void take_chunks() {
    start_loads(chunks_ - 1);
    load_angles(chunks_ - 1);
    shared_.biases.load(params_, head_);
    for (auto& sums : shared_.bias_sums) sums[threadIdx.x] = {};
    float of_later = begin();
    float at_end = of_later;
    __syncthreads();
#pragma unroll 1
    for (int index = chunks_ - 1, parity = 0; index >= 0; --index, parity ^= 1) {
      retreat(index, parity);
      publish();
      start_loads(index - 1);
      load_angles(index - 1);
      if (warp_ == 3 && cute::elect_one_sync()) store_panel(all_.grad_value, index, values(index));
      if (warp_ == 0) params_.records.grad_angles[record_at(index)].of_later[lane_index()] = of_later;
      const float of_state = shared_.of_states.sum();
      if (sums_angles(index)) at_end += shared_.grad_angles.sum() + of_state;
      of_later = at_end - of_state;
    }
    end(of_later);
    store_bias_sums();
    wait_for_staging();
  }

  /// The derivative by an angle that would turn the final state follows from the last chunk's sums.
  STRETTO_DEVICE bool sums_angles(int index) const {
    return index == chunks_ - 1 && params_.first_state.data != nullptr;
  }
  STRETTO_DEVICE void load_angles(int index) {
    angles_.load(index >= 0, params_.records.angles[record_at(index)]);
  }

  /// Each warp loads a part.
  STRETTO_DEVICE void start_loads(int index) const {
    if (index < 0 || !cute::elect_one_sync()) return;
    const ChunkRows rows = rows_at(index);
    Barrier& full = warp_ < kSides ? shared_.keys_loaded : shared_.values_loaded;
    if (warp_ < kSides) {
      full.arrive_expecting(sizeof(KeyTile) + (warp_ == 0 ? sizeof(RotatingGates) : 0));
      load_keys(warp_, index, shared_.rows + warp_ * kKeyPanels, full);
      if (warp_ == 0) load_records(params_.records.gates + record_at(index), 1, &shared_.gates, full);
    } else if (warp_ == 2) {
      full.arrive_expecting(sizeof(KeyTile) + sizeof(Panel));
      rows.load(params_.value, head_, 0, values(index), full);
      load_records(params_.records.states + record_at(index), 1, shared_.state, full);
    } else {
      full.arrive_expecting((kIsGated ? 2 : 1) * sizeof(Panel));
      rows.load(params_.out, head_, 0, &shared_.grad_out, full);
      wait_for_tma_stores();
      if constexpr (kIsGated) rows.load(params_.gate, head_, 0, &shared_.gate, full);
    }
  }
  STRETTO_DEVICE void prefetch_chunk(int index) const {
    if (index < 0 || !cute::elect_one_sync()) return;
    if (warp_ == 0) {
      prefetch_record(params_.records.states + record_at(index));
      prefetch_record(params_.records.gates + record_at(index));
      prefetch_record(params_.records.angles + record_at(index));
    } else if (warp_ < 3 || kIsGated) {
      const abi::TensorMap& map = warp_ == 1 ? params_.value : (warp_ == 2 ? params_.out : params_.gate);
      rows_at(index).prefetch_keys(map, head_, kPanelSize);
    }
  }
  STRETTO_DEVICE void store_panel(const abi::TensorMap& map, int index, const Panel* panel) const {
    rows_at(index).store(map, head_, 0, panel);
    cute::tma_store_arrive();
  }

  STRETTO_DEVICE void retreat(int index, int parity) {
    HeadSums<1>& sums = params_.records.sums[record_at(index)];
    shared_.keys_loaded.wait(parity);
    turn_rows<0>(shared_.rows, shared_.biases, angles_);
    round_and_decay(shared_.gates).store(shared_.grad_state);
    shared_.values_loaded.wait(parity);
    if constexpr (kIsGated) apply_gate();
    wait_for_staging();
    publish();

    prefetch_chunk(index - 1);
    store_matrices(index, sums);
    find_outputs(index, sums);
    publish();
    if (kIsGated && warp_ == 3 && cute::elect_one_sync()) store_panel(all_.grad_gate, index, &shared_.gate);

    find_key_gradients<1>(index);
    find_key_gradients<0>(index);
    find_value_gradients(index, sums);
  }

  STRETTO_DEVICE void apply_gate() const {
    const Operand<> grad_out = Operand<>::load(&shared_.grad_out);
    const Operand<> gate = Operand<>::load(&shared_.gate);
    Operand<> gated;
    Operand<>::of([&](int pair) {
      const float2 z = gate[pair];
      const float2 open = sigmoid(z);
      const float2 passed = times(grad_out[pair], open);
      gated.at[pair] = pack<kBFloat16>(passed.x * z.x, passed.y * z.y);
      return plus(passed, times(passed, minus(z, times(z, open))));
    }).store(&shared_.gate);
    gated.store(&shared_.grad_out);
  }

  /// Stores P and B, and sums the paths between the chunk's tokens.
  STRETTO_DEVICE void store_matrices(int index, HeadSums<1>& sums) const {
    const RotatingGates& gates = shared_.gates;
    Accumulator<> first;
    Accumulator<> second;
    start_product<kKeySize>(first, AlongRows(queries()), AlongRows(keys()));
    start_product(second, AlongRows(&shared_.grad_out), AlongRows(values(index)));
    finish(first, second);
    Triangle scores = Triangle::of(first);
    Triangle weights = Triangle::of(second);
    float own_scores[2];
    float own_weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_scores[half] = scores.diagonal(half) * gates.own_beta[row_of(half)] + gates.skip[row_of(half)];
      own_weights[half] = weights.diagonal(half) * gates.own_beta[row_of(half)];
      store_if(holds_diagonal(), sums.skip + row_of(half), weights.diagonal(half));
      store_if(holds_diagonal(), sums.own_beta + row_of(half),
               weights.diagonal(half) * scores.diagonal(half));
    }
    float rows[2] = {};
    float2 columns[kPanelSize / 8];  // The last two are those of the warp's own block.
    const auto decay = [&](auto& score, auto& weight, bool is_own) {
      score.assign([&](int pair) {
        const float2 all = decays_in_triangle(gates, pair, is_own);
        const float2 decays = is_own ? with_diagonal(all, pair) : all;
        const float2 betas = at_columns(gates.beta + (is_own ? kBlock * warp_ : 0), pair);
        const float2 decayed = times(score[pair], decays);
        const float2 paths = times(decayed, weight[pair]);
        float2& column = columns[(pair + (is_own ? Triangle::kEarlierPairs : 0)) / 2];
        column = pair % 2 == 0 ? paths : plus(column, paths);
        add_dot(rows[pair % 2], paths, betas);
        weight.set(pair, times(weight[pair], times(decays, betas)));
        return times(decayed, betas);
      });
    };
    decay(scores.earlier, weights.earlier, false);
    decay(scores.own, weights.own, true);
    const auto store = [](Panel* panel, const Triangle& matrix, const float(&diagonal)[2]) {
      store_triangle(
          panel, [&](int pair) { return matrix.earlier[pair]; },
          [&](int pair) { return with_diagonal(matrix.own[pair], pair, diagonal[pair % 2]); });
    };
    store(&shared_.weights, weights, own_weights);
    store(mixing(index), scores, own_scores);
    // The own block changes places with the zeros in its columns.
    const int block = lane_index() / 8;
    const int place = block == kPanelBlocks - 1 ? warp_ : (block == warp_ ? kPanelBlocks - 1 : block);
    reinterpret_cast<float2*>(sums.readers[0].to_tokens[warp_])[8 * place + lane_index() % 8] =
        sum_over_columns(columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) store_row_sum(sums.readers[0].from_tokens, half, rows[half]);
  }

  static STRETTO_DEVICE void scale_rows(Accumulator<>& matrix, const float* factors) {
    const float own[2] = {factors[row_of(0)], factors[row_of(1)]};
    matrix.assign([&](int pair) { return times(matrix[pair], own[pair % 2]); });
  }

  /// Stores each row's dot product with `rows`, times its factor.
  static STRETTO_DEVICE void store_dots(float* to, const Accumulator<>& matrix, const Operand<>& rows,
                                        const float (&factors)[2]) {
    float dots[2] = {};
#pragma unroll
    for (int pair = 0; pair < kPanelPairs; ++pair) add_dot(dots[pair % 2], matrix[pair], rows[pair]);
#pragma unroll
    for (int half = 0; half < 2; ++half) store_row_sum(to, half, dots[half] * factors[half]);
  }

  /// Sums the paths that start at S, and finds the gradient of the gate.
  STRETTO_DEVICE void find_outputs(int index, HeadSums<1>& sums) const {
    Accumulator<> out;
    Accumulator<> overlap;  // The sum of S ∘ dS' is its trace.
    start_product<kKeySize>(out, AlongRows(queries()), AlongRows(shared_.state));
    start_product<kKeySize>(overlap, AlongRows(shared_.state), AlongRows(shared_.grad_state));
    const Operand<> grad_out = Operand<>::load(&shared_.grad_out);
    const float factors[2] = {shared_.gates.read[row_of(0)], shared_.gates.read[row_of(1)]};
    Operand<> own_mixing = Operand<>::load(mixing(index));
    finish<1>(out);
    store_dots(sums.readers[0].from_state, out, grad_out, factors);
    if constexpr (kIsGated) {
      scale_rows(out, shared_.gates.read);
      start_adding(out, own_mixing, DownColumns(values(index)));
    }
    finish<kIsGated ? 1 : 0>(overlap);
    const float trace = overlap.own_diagonal(0) + overlap.own_diagonal(1);
    store_if(lane_index() == 0, sums.past_chunk + warp_,
             combine_lanes<Combine::Sum, 1, abi::kWarpLanes>(trace));
    if constexpr (kIsGated) {
      const Operand<> slopes = Operand<>::load(&shared_.gate);
      finish(out, own_mixing);
      Operand<>::of([&](int pair) { return times(out[pair], slopes[pair]); }).store(&shared_.gate);
    }
  }

  /// Overwrites V with dV, and moves the state's gradient to the chunk's start.
  STRETTO_DEVICE void find_value_gradients(int index, HeadSums<1>& sums) {
    const RotatingGates& gates = shared_.gates;
    Accumulator<> gradient;
    start_product<kKeySize>(gradient, AlongRows(keys()), AlongRows(shared_.grad_state));
    Operand<> read = with_columns_scaled(Operand<>::load_transposed(&shared_.grad_out), gates.read);
    start_adding(state_, read, DownColumns(queries()));
    const Operand<> own = Operand<>::load(values(index));
    const auto to_end = [&](int half) {
      return power_of_two(gates.exponent[kChunkTokens - 1] - gates.exponent[row_of(half)]);
    };
    finish<1>(gradient);
    store_dots(sums.to_state, gradient, own, {to_end(0), to_end(1)});
    scale_rows(gradient, gates.write);
    start_adding(gradient, DownColumns(mixing(index)), DownColumns(&shared_.grad_out));
    finish<1>(state_, read);
    share_turning_of_state();
    finish(gradient);
    Operand<>::rounded(gradient).store(values(index));
  }

  /// The derivatives by angles that would turn S.
  STRETTO_DEVICE void share_turning_of_state() const {
    const Operand<> state = Operand<>::load(shared_.state);
    share_sums(shared_.of_states, [&](int pair) { return cross(state[pair], state_[pair]); });
  }
  /// Sums `value_at(pair)` over the warp's rows.
  template <class ValueAt>
  STRETTO_DEVICE void share_sums(WarpAngles& sums, ValueAt value_at) const {
    float2 columns[kOwnAngles];
#pragma unroll
    for (int i = 0; i < kOwnAngles; ++i) columns[i] = {value_at(2 * i), value_at(2 * i + 1)};
    const float2 halves = sum_over_columns(columns);
    sums.at[warp_][summed_angle()] = halves.x + halves.y;
  }

  /// One panel of dQ and dK. The first also gives the gradients of the angles.
  template <int kPanel>
  STRETTO_DEVICE void find_key_gradients(int index) {
    Angles grad_angles = {};
    Accumulator<> sides[kSides];
    start_product(sides[0], AlongRows(&shared_.grad_out), DownColumns(shared_.state + kPanel));
    start_product(sides[1], AlongRows(values(index)), DownColumns(shared_.grad_state + kPanel));
    finish<1>(sides[0]);
    scale_rows(sides[0], shared_.gates.read);
    start_adding(sides[0], AlongRows(&shared_.weights), DownColumns(keys() + kPanel));
    finish<1>(sides[1]);
    scale_rows(sides[1], shared_.gates.write);
    start_adding(sides[1], DownColumns(&shared_.weights), DownColumns(queries() + kPanel));
    const auto store = [&](int side) {
      Accumulator<>& gradient = sides[side];
      if constexpr (kPanel == 0) {
        const Operand<> rows = Operand<>::load(shared_.rows + side * kKeyPanels);
        gradient.assign([&](int pair) {
          const float own = cross(rows[pair], gradient[pair]);
          grad_angles.at[pair] = side == 0 ? own : grad_angles.at[pair] + own;
          return turned(gradient[pair], angles_.direction(pair, -1));
        });
      }
      store_gradient(index, side * kKeyPanels + kPanel, gradient);
      __syncwarp();  // Otherwise the compiler puts off the stores, and spills their values.
    };
    finish<kPanel == 0 ? 0 : 1>(sides[0]);
    store(0);
    finish(sides[1]);
    store(1);
    if constexpr (kPanel == 0) store_angle_gradients(index, grad_angles);
  }

  /// `panel` counts those of both sides.
  STRETTO_DEVICE void store_gradient(int index, int panel, const Accumulator<>& gradient) {
    const Operand<> rounded = Operand<>::rounded(gradient);
    HeadGradients& record = params_.records.gradients[record_at(index)];
#pragma unroll
    for (int i = 0; i < kRunsOfPanel; ++i) {
      const unsigned* from = rounded.at + i / 2 * 8 + i % 2;
      __stcs(own_words(record, panel * kRunsOfPanel + i), make_uint4(from[0], from[2], from[4], from[6]));
    }
    float2 columns[kOwnAngles];
#pragma unroll
    for (int i = 0; i < kOwnAngles; ++i) columns[i] = plus(gradient[2 * i], gradient[2 * i + 1]);
    shared_.bias_sums[panel][threadIdx.x] =
        plus(shared_.bias_sums[panel][threadIdx.x], sum_over_columns(columns));
  }

  STRETTO_DEVICE void store_angle_gradients(int index, const Angles& gradients) const {
#pragma unroll
    for (int i = 0; i < kPanelPairs / 4; ++i) {
      const float* four = gradients.at + 4 * i;
      __stcs(reinterpret_cast<float4*>(own_words(params_.records.grad_angles[record_at(index)].own, i)),
             make_float4(four[0], four[1], four[2], four[3]));
    }
    if (sums_angles(index)) share_sums(shared_.grad_angles, [&](int pair) { return gradients.at[pair]; });
  }

  STRETTO_DEVICE void store_bias_sums() const {
    const ChunkedProblem& problem = params_.problem;
    const abi::Index row = (abi::Index{sequence_} * kGroupWarps + warp_) * problem.heads + head_;
#pragma unroll
    for (int panel = 0; panel < kSides * kKeyPanels; ++panel) {
      const int channel = panel % kKeyPanels * kPanelSize + 2 * summed_angle();
      if (channel < problem.key_size) {
        *reinterpret_cast<float2*>(all_.bias_sums[panel / kKeyPanels] + row * problem.key_size + channel) =
            shared_.bias_sums[panel][threadIdx.x];
      }
    }
  }

  const RotatingGradientParams& all_;
  Storage& shared_;
  int warp_;
  ShortAngles angles_;
};

}  // namespace stretto::device::recurrent
