// Moves 64 columns of a state past one chunk, in one warp group. abi.hpp has the equations.
//
// Everything is transposed, so the rows here are value channels. The state is then an accumulator in fp32,
// and all that depends on it is a left operand in registers. The reverse pass computes
//
//     dV = Mᵀ dO + Tᵀ diag(beta E(last, j)) K dS'     dS = exp(G(last)) dS' + Qᵀ exp(G) dO - Kᵀ exp(G) dV
#pragma once

#include "kernels/recurrent/products.cuh"
#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

/// A chunk in shared memory. The result overwrites `values`.
struct ChunkOperands {
  const Panel* queries;
  const Panel* keys;
  const Panel* written_keys;
  Panel* values;
  const Panel* mixing;
  const Panel* inverse;
  const Factors& factors;
  const ChannelDecays& channel_decays;
};

/// Where the state goes before a chunk changes it. A summary stores neither that nor the result.
struct StateTarget {
  Panel* staging;
  KeyTile* record;
};

template <Rule kRule, bool kSummarizes>
class State {
 public:
  /// Calls `visit(own, in_memory)` for each element that the thread and the tensor `view` both have.
  template <class Visit>
  STRETTO_DEVICE void for_each_in(const abi::View& view, int key_size, int columns, int sequence, int head,
                                  int panel, Visit visit) {
    if (view.data == nullptr) return;
    float* first = static_cast<float*>(view.data) +
                   view.offset(sequence, head, column_of(0), panel * kPanelSize + row_of(0));
    const int values = columns - panel * kPanelSize;
    // The key size is a multiple of eight.
#pragma unroll
    for (int key = 0; key < kKeySize; key += 8, first += 8 * view.row_stride) {
      asm volatile("" : "+l"(first));  // Otherwise each address is multiplied out.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (key < key_size && row_of(i / 2) < values)
          visit(state_.at[key / 2 + i], first[view.offset(0, 0, i % 2, i / 2 * 8)]);
      }
    }
  }
  /// Sets the state to one panel of the identity. A negative panel is all zeros.
  STRETTO_DEVICE void set_to_identity(int panel) {
    state_.assign([&](int pair) {
      return select(pair % 4 % 3 == 0 && pair / 4 == panel * kPanelBlocks + warp_in_group(), on_diagonal(1),
                    {});
    });
  }

  STRETTO_DEVICE void advance_with_outputs(const ChunkOperands& chunk) {
    const Factors& factors = chunk.factors;
    Rounded rounded = round_and_decay(chunk);
    Accumulator<> known;
    Accumulator<> out;
    if constexpr (kIsDeltaRule) start_product<kKeySize>(known, rounded, AlongRows(chunk.keys));
    start_product<kKeySize>(out, rounded, AlongRows(chunk.queries));
    Operand<> values = Operand<>::load_transposed(chunk.values);
    if constexpr (kIsDeltaRule) {
      finish<1>(known);
      values = unknown_part(values, known, factors);
      Accumulator<> residuals;
      start_product(residuals, values, AlongLowerRows(chunk.inverse));
      finish<1>(out, rounded);
      scale_columns(out, factors.query);
      start_adding(out, values, AlongLowerRows(chunk.mixing));
      finish<1>(residuals);
      Operand<> written = with_columns_scaled(residuals, factors.write);
      start_adding(state_, written, DownColumns(chunk.written_keys));
      finish<1>(out, values);
      store_result(out, chunk);
      finish(state_, written);
    } else {
      Operand<> written = with_columns_scaled(values, factors.write);
      start_adding(state_, written, DownColumns(chunk.written_keys));
      finish<1>(out, rounded);
      scale_columns(out, factors.query);
      start_adding(out, values, AlongLowerRows(chunk.mixing));
      finish(out, values, state_, written);
      store_result(out, chunk);
    }
  }

  /// With the delta rule, the result is Z.
  STRETTO_DEVICE void advance(const ChunkOperands& chunk, StateTarget target) {
    const Factors& factors = chunk.factors;
    Rounded rounded = round_and_decay(chunk);
    Accumulator<> known;
    if constexpr (kIsDeltaRule) start_product<kKeySize>(known, rounded, AlongRows(chunk.keys));
    save(rounded, target);
    Operand<> values = Operand<>::load_transposed(chunk.values);
    if constexpr (kIsDeltaRule) {
      finish(known, rounded);
      values = unknown_part(values, known, factors);
      Accumulator<> residuals;
      start_product(residuals, values, AlongLowerRows(chunk.inverse));
      finish(residuals, values);
      Operand<> written = with_columns_scaled(residuals, factors.write);
      start_adding(state_, written, DownColumns(chunk.written_keys));
      store_result(residuals, chunk);
      finish(state_, written);
    } else {
      Operand<> written = with_columns_scaled(values, factors.write);
      start_adding(state_, written, DownColumns(chunk.written_keys));
      finish(state_, written);
    }
  }

  /// The state is a gradient here, the values are dO, and the result is dV.
  STRETTO_DEVICE void retreat(const ChunkOperands& chunk, StateTarget target) {
    const Factors& factors = chunk.factors;
    Rounded rounded = round_and_decay(chunk);
    Accumulator<> from_later;
    start_product<kKeySize>(from_later, rounded, AlongRows(chunk.written_keys));
    save(rounded, target);
    Operand<> grad_out = Operand<>::load_transposed(chunk.values);
    Operand<> read = with_columns_scaled(grad_out, factors.query);
    if constexpr (kIsDeltaRule) {
      Accumulator<> grad_values;
      start_product(grad_values, grad_out, DownLowerColumns(chunk.mixing));
      finish<1>(from_later, rounded);
      Operand<> scaled = with_columns_scaled(from_later, factors.write);
      finish(grad_values, grad_out);
      start_adding(grad_values, scaled, DownLowerColumns(chunk.inverse));
      start_adding(state_, read, DownColumns(chunk.queries));
      finish<1>(grad_values, scaled);
      Operand<> erased = with_columns_scaled(grad_values, factors.key);
      finish(state_, read);
      start_adding(state_, erased, DownColumns(chunk.keys));
      store_result(grad_values, chunk);
      finish(state_, erased);
    } else {
      start_adding(state_, read, DownColumns(chunk.queries));
      finish<1>(from_later, rounded);
      scale_columns(from_later, factors.write);
      start_adding(from_later, grad_out, DownLowerColumns(chunk.mixing));
      finish(from_later, grad_out, state_, read);
      store_result(from_later, chunk);
    }
  }

 private:
  static constexpr bool kIsDeltaRule = kRule != Rule::Plain;
  using Rounded = Operand<kKeySize>;

  /// R, from V and K S.
  static STRETTO_DEVICE Operand<> unknown_part(const Operand<>& values, const Accumulator<>& known,
                                               const Factors& factors) {
    return Operand<>::of(
        [&](int pair) { return plus(values[pair], times(known[pair], at_columns(factors.key, pair))); });
  }
  static STRETTO_DEVICE void save(const Rounded& rounded, StateTarget target) {
    if constexpr (!kSummarizes) {
      wait_for_staging();
      store_record(rounded, target.staging, target.record);
    }
  }
  static STRETTO_DEVICE void store_result(const Accumulator<>& result, const ChunkOperands& chunk) {
    if constexpr (!kSummarizes) Operand<>::rounded(result).store_transposed(chunk.values);
  }
  /// Returns the state as it was. If the decay came under a running wgmma, the compiler would wait for that.
  STRETTO_DEVICE Rounded round_and_decay(const ChunkOperands& chunk) {
    const Rounded rounded = Rounded::rounded(state_);
    state_.assign([&](int pair) {
      if constexpr (kRule == Rule::DeltaByChannel)
        return times(state_[pair], at_columns(chunk.channel_decays.at, pair));
      return times(state_[pair], chunk.factors.decay);
    });
    state_.fence();
    return rounded;
  }

  Accumulator<kKeySize> state_;
};

}  // namespace stretto::device::recurrent
