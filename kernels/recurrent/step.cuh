// Decoding steps. Each reads and writes the state once, in fp32 and without the tensor cores.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/common/view.cuh"
#include "kernels/recurrent/decay_gate.cuh"
#include "kernels/recurrent/step_abi.hpp"

namespace stretto::device::recurrent {

using namespace abi::recurrent;

/// Four adjacent columns of an fp32 state. `kIsWhole` says that they can move as one.
template <bool kIsWhole>
STRETTO_DEVICE float4 load_columns(const float* first, abi::Index stride) {
  if constexpr (kIsWhole) return *reinterpret_cast<const float4*>(first);
  return {first[0], first[stride], first[2 * stride], first[3 * stride]};
}

STRETTO_DEVICE void add_multiple(float4& sum, float factor, float4 x) {
  sum = {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z),
         fmaf(factor, x.w, sum.w)};
}

STRETTO_DEVICE float dot(float4 x, float4 y) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w; }

/// A decay of zero clears even a NaN.
STRETTO_DEVICE float4 decayed(float4 state, float decay) {
  float4 found = {};
  if (decay != 0) add_multiple(found, decay, state);
  return found;
}

/// One token of a Recurrence. A block takes 64 columns of one state, and a thread four columns of eight rows.
template <bool kIsWhole, Decays kDecays>
STRETTO_DEVICE void step(const StepParams& params) {
  constexpr int kLanesInRow = kStepColumns / 4;
  constexpr int kRowsApart = kStepThreads / kLanesInRow;
  constexpr int kRows = kMaxStepKeySize / kRowsApart;
  constexpr int kWarps = kStepThreads / abi::kWarpLanes;
  constexpr int kKeyWarps = kMaxStepKeySize / abi::kWarpLanes;
  __shared__ float4 channels[kMaxStepKeySize];  // The query, the key and the decay.
  __shared__ float4 dots[kKeyWarps];            // q q, k k and q k.
  alignas(16) __shared__ float values[kStepColumns];
  __shared__ float numbers[3];  // Beta, the own beta and the skip.
  __shared__ float4 readings[2][kWarps][kLanesInRow];

  const RecurrenceViews& in = params.in;
  const int thread = static_cast<int>(threadIdx.x);
  const unsigned parts = abi::ceil_div(params.value_size, kStepColumns);
  const int batch = static_cast<int>(blockIdx.x / parts / params.heads);
  const int head = static_cast<int>(blockIdx.x / parts % params.heads);
  const int first_column = static_cast<int>(blockIdx.x % parts) * kStepColumns;
  const int column = first_column + thread % kLanesInRow * 4;
  const int first_row = thread / kLanesInRow;
  const int rows = column < params.value_size ? params.key_size : 0;
  wait_for_earlier_kernels();

  float4 state[kRows] = {};
  const float* from = static_cast<const float*>(in.initial_state.data) +
                      in.initial_state.offset(batch, head, first_row, column);
#pragma unroll
  for (int i = 0; i < kRows; ++i, from += kRowsApart * in.initial_state.row_stride) {
    if (first_row + i * kRowsApart < rows && in.initial_state.data != nullptr)
      state[i] = load_columns<kIsWhole>(from, in.initial_state.column_stride);
  }
  // Each of the first threads loads one channel, and each of the next ones a value or a number of the token.
  static_assert(kMaxStepKeySize + kStepColumns + 3 <= kStepThreads);
  if (thread < kMaxStepKeySize) {
    const auto load = [&](const abi::View& view, int of_head) {
      return PendingElement(view, view.offset(batch, 0, of_head, thread), thread < params.key_size);
    };
    const PendingElement loads[3] = {load(in.query, head / params.group), load(in.key, head / params.group),
                                     load(in.log_decay, head)};
    const ChannelGate<kDecays> gate(params.gate,
                                    params.decays_by_channel ? head * params.key_size + thread : head,
                                    thread < params.key_size);
    const auto sum = [](float own) { return combine_lanes<Combine::Sum, 1, abi::kWarpLanes>(own); };
    const float query = loads[0].value();
    const float key = loads[1].value();
    channels[thread] = {query, key, expf(gate.log_decay(loads[2].value())), 0};
    const float4 sums = {sum(query * query), sum(key * key), sum(query * key), 0};
    if (thread % abi::kWarpLanes == 0) dots[thread / abi::kWarpLanes] = sums;
  } else if (const int i = thread - kMaxStepKeySize; i < kStepColumns) {
    values[i] = PendingElement(in.value, in.value.offset(batch, 0, head, first_column + i),
                               first_column + i < params.value_size)
                    .value();
  } else if (i < kStepColumns + 3) {
    const abi::View& own_beta = in.own_beta.data != nullptr ? in.own_beta : in.beta;
    const abi::View& view = i == kStepColumns ? in.beta : (i == kStepColumns + 1 ? own_beta : in.skip);
    numbers[i - kStepColumns] = PendingElement(view, view.offset(batch, 0, head)).value();
  }
  __syncthreads();

  float4 read[2] = {};  // By the query and by the key.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float4 channel = channels[first_row + i * kRowsApart];
    state[i] = decayed(state[i], channel.z);
    add_multiple(read[0], channel.x, state[i]);
    add_multiple(read[1], channel.y, state[i]);
  }
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const auto sum = [](float own) { return combine_lanes<Combine::Sum, kLanesInRow, abi::kWarpLanes>(own); };
    const float4 sums = {sum(read[side].x), sum(read[side].y), sum(read[side].z), sum(read[side].w)};
    if (thread % abi::kWarpLanes < kLanesInRow)
      readings[side][thread / abi::kWarpLanes][thread % kLanesInRow] = sums;
  }
  __syncthreads();

  const auto reading = [&](int side) {
    float4 total = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      add_multiple(total, 1, readings[side][warp][thread % kLanesInRow]);
    return total;
  };
  float4 sums = {};
#pragma unroll
  for (int warp = 0; warp < kKeyWarps; ++warp) add_multiple(sums, 1, dots[warp]);
  const float query_norm = params.normalizes ? rsqrtf(sums.x + kNormEps) : 1.0F;
  const float key_norm = params.normalizes ? rsqrtf(sums.y + kNormEps) : 1.0F;
  const auto [beta, own_beta, skip] = numbers;
  float4 residual = reinterpret_cast<const float4*>(values)[thread % kLanesInRow];
  if (params.is_delta_rule) add_multiple(residual, -key_norm, reading(1));

  float* to = static_cast<float*>(params.final_state.data) +
              params.final_state.offset(batch, head, first_row, column);
#pragma unroll
  for (int i = 0; i < kRows; ++i, to += kRowsApart * params.final_state.row_stride) {
    add_multiple(state[i], beta * key_norm * channels[first_row + i * kRowsApart].y, residual);
    // The compiler would split a plain assignment into four stores.
    if (first_row + i * kRowsApart < rows && params.final_state.data != nullptr)
      __stcs(reinterpret_cast<float4*>(to), state[i]);
  }
  if (first_row > 0 || rows == 0) return;
  float4 out = {};
  add_multiple(out, params.scale * query_norm, reading(0));
  add_multiple(out, params.scale * query_norm * own_beta * key_norm * sums.z + skip, residual);
  const float outputs[4] = {out.x, out.y, out.z, out.w};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_element(params.out, params.out.offset(batch, 0, head, column + i), outputs[i]);
}

/// A StateUpdate with one rate for each value channel, as in Mamba-2. A warp takes 32 rows of one state, and
/// a lane four of their columns and all else of one of them.
STRETTO_DEVICE void update_state(const ForEach<UpdateState>& params) {
  constexpr int kRowsAtOnce = 8;
  const UpdateState& call = params.work;
  const int lane = static_cast<int>(threadIdx.x % abi::kWarpLanes);
  const abi::Index index = abi::Index{blockIdx.x} * kThreads + threadIdx.x;
  const int row = static_cast<int>(index % call.value_size);
  const int head = static_cast<int>(index / call.value_size % call.heads);
  const int batch = static_cast<int>(index / call.value_size / call.heads);
  wait_for_earlier_kernels();
  if (index >= params.count) return;

  const bool has_columns = 4 * lane < call.key_size;
  const auto load = [](const abi::View& view, int first, int second, int third = 0) {
    return PendingElement(view, view.offset(first, second, third));
  };
  const auto columns_of = [&](const abi::View& view) {
    const auto at = [&](int i) {
      return PendingElement(view, view.offset(batch, head / call.group, 4 * lane + i), has_columns);
    };
    const PendingElement loads[4] = {at(0), at(1), at(2), at(3)};
    return float4{loads[0].value(), loads[1].value(), loads[2].value(), loads[3].value()};
  };
  const PendingElement x = load(call.x, batch, head, row);
  const PendingElement z = load(call.z, batch, head, row);
  const PendingElement dt = load(call.dt, batch, head, row);
  const PendingElement dt_bias = load(call.dt_bias, head, row);
  const PendingElement a = load(call.a, head, row);
  const PendingElement d = load(call.d, head, row);
  const float4 b = columns_of(call.b);
  const float4 c = columns_of(call.c);
  const float input = x.value();
  const float step = call.step_size(dt.value() + dt_bias.value());
  const float decay = expf(step * a.value());
  float total = d.value() * input;

  float* first = static_cast<float*>(call.state.data) + call.state.offset(batch, head, row - lane, 4 * lane);
  const auto at_row = [&](int i) { return reinterpret_cast<float4*>(first + i * call.state.row_stride); };
#pragma unroll 1
  for (int done = 0; done < abi::kWarpLanes; done += kRowsAtOnce) {
    float4 before[kRowsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      if (has_columns) before[i] = *at_row(done + i);
    }
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      float4 after = {};
      add_multiple(after, __shfl_sync(kAllLanes, decay, done + i), before[i]);
      add_multiple(after, __shfl_sync(kAllLanes, step * input, done + i), b);
      if (has_columns) __stcs(at_row(done + i), after);
      const float own = dot(after, c);
      const float read = combine_lanes<Combine::Sum, 1, abi::kWarpLanes>(has_columns ? own : 0.0F);
      if (lane == done + i) total += read;
    }
  }
  store_element(call.out, call.out.offset(batch, head, row), call.gated(total, z.value()));
}

}  // namespace stretto::device::recurrent
