// The small kernels before and after those of scan.cuh and gradients.cuh.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/gate_gradients.cuh"
#include "kernels/recurrent/rotating/turning.cuh"
#include "kernels/recurrent/runs.cuh"

namespace stretto::device::recurrent {

/// A warp takes one record, and a lane two adjacent tokens.
STRETTO_DEVICE void write_rotating_gates(const RotatingGateParams& params) {
  wait_for_earlier_kernels();
  const unsigned record = blockIdx.x * kGroupWarps + warp_in_group();
  if (record >= params.count) return;
  const Chunk chunk = params.problem.sequences.chunk_in(static_cast<int>(record / params.problem.heads));
  const int head = static_cast<int>(record % params.problem.heads);
  if (chunk.tokens() == 0) return;
  const auto load = [&](const abi::View& view, int i) {
    const int token = 2 * lane_index();
    return PendingElement(view,
                          view.offset(chunk.span.batch, chunk.first + token, head) + i * view.head_stride,
                          token + i < chunk.tokens());
  };
  const PendingElement log_decays[2] = {load(params.log_decay, 0), load(params.log_decay, 1)};
  const PendingElement skips[2] = {load(params.skip, 0), load(params.skip, 1)};
  const PendingElement steps[3] = {load(params.steps, 0), load(params.steps, 1), load(params.steps, 2)};
  const PendingElement divisions[3] = {load(params.divisions, 0), load(params.divisions, 1),
                                       load(params.divisions, 2)};
  const float own[2] = {exponent_of(log_decays[0].value()), exponent_of(log_decays[1].value())};
  const float first = sum_over_other_lanes<true>(own[0] + own[1]) + own[0];
  const float exponents[2] = {first, first + own[1]};
  const float total = __shfl_sync(kAllLanes, exponents[1], abi::kWarpLanes - 1);

  RotatingGates& gates = params.records[record];
  const auto store = [](float* to, auto value_at) {
    reinterpret_cast<float2*>(to)[lane_index()] = {value_at(0), value_at(1)};
  };
  const auto own_beta = [&](int i) { return FastMath::sigmoid(divisions[i].value()) * steps[i].value(); };
  const auto beta = [&](int i) {
    return own_beta(i) + FastMath::sigmoid(-divisions[i + 1].value()) * steps[i + 1].value();
  };
  store(gates.exponent, [&](int i) { return exponents[i]; });
  store(gates.beta, beta);
  store(gates.own_beta, own_beta);
  store(gates.skip, [&](int i) { return skips[i].value(); });
  store(gates.read, [&](int i) { return exp2f(exponents[i]); });
  store(gates.write, [&](int i) { return power_of_two(total - exponents[i]) * beta(i); });
  store(gates.step, [&](int i) { return steps[i].value(); });
#pragma unroll
  for (int i = 0; i < 2; ++i) gates.is_clamped[2 * lane_index() + i] = log_decays[i].value() < kMinLogDecay;
}

/// A block takes one record, and finds the gradients of its rates and its gates.
template <DType kRates>
STRETTO_DEVICE void finish_rotating_gates(const FinishGatesParams& params) {
  __shared__ WarpAngles totals;
  wait_for_earlier_kernels();
  const unsigned record = blockIdx.x;
  const Chunk chunk = params.problem.sequences.chunk_in(static_cast<int>(record / params.problem.heads));
  const int head = static_cast<int>(record % params.problem.heads);
  if (chunk.tokens() == 0) return;

  AngleGradients& given = params.records.grad_angles[record];
  Angles of_turns;
#pragma unroll
  for (int i = 0; i < kPanelPairs / 4; ++i) {
    const float4 four = __ldcs(reinterpret_cast<const float4*>(own_words(given.own, i)));
#pragma unroll
    for (int j = 0; j < 4; ++j) of_turns.at[4 * i + j] = (&four.x)[j];
  }
  const float of_later = given.of_later[lane_index()];
  RatesOfPairs<kRates> rates;
  rates.load(params, chunk, head, record);
  of_turns.add_later_tokens();
  of_turns.share_totals<false>(totals);
  __syncthreads();
  of_turns.add_from_lanes(of_later + totals.sum(warp_in_group() + 1));

  Angles of_rates;
  float of_steps[2] = {};
#pragma unroll
  for (int pair = 0; pair < kPanelPairs; ++pair) {
    const float bounded = rates.bounded(pair % 2, pair / 2);
    of_rates.at[pair] = of_turns.at[pair] * rates.full_turn(pair % 2) * (1 - bounded * bounded);
    of_steps[pair % 2] += of_turns.at[pair] * bounded;
  }
  RatesOfPairs<kRates>::store(of_rates, params.grad_rates, params, chunk, head);
  const abi::View& view = params.grad_turning;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    store_if(is_first_in_row() && row_of(half) < chunk.tokens(),
             static_cast<float*>(view.data) + view.offset(chunk.span.batch, chunk.first + row_of(half), head),
             kPi * sum_over_row(of_steps[half]));
  }
  // The warps take turns, as each has a scheduler of its own.
  if (warp_in_group() == record % kGroupWarps)
    store_gate_gradients(params.gradients, true, params.records.gates[record], params.records.sums[record],
                         chunk, head);
}

/// A thread adds up one run of HeadGradients over the heads of a group, in their order.
STRETTO_DEVICE void sum_head_gradients(const SumHeadsParams& params) {
  const ChunkedProblem& problem = params.problem;
  wait_for_earlier_kernels();
  const int part = static_cast<int>(blockIdx.x % kGradientRuns);
  const int key_head = static_cast<int>(blockIdx.x / kGradientRuns % problem.key_heads());
  const int slot = static_cast<int>(blockIdx.x / kGradientRuns / problem.key_heads());
  const int panel = part / kRunsOfPanel;
  const int token = row_of(part % 2);
  const int channel = panel % kKeyPanels * kPanelSize + lane_index() % 4 * 16 + part / 2 % 2 * 8;
  const abi::View& view = params.gradients[panel / kKeyPanels];
  const Chunk chunk = problem.sequences.chunk_in(slot);
  if (view.data == nullptr || token >= chunk.tokens() || channel >= problem.key_size) return;

  HeadGradients* first = params.of_heads + problem.record(slot, key_head * problem.group);
  float sums[8] = {};
#pragma unroll 8
  for (int head = 0; head < problem.group; ++head) {
    const uint4 entry = __ldcs(own_words(first[head], part));
    const unsigned pairs[4] = {entry.x, entry.y, entry.z, entry.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[2 * i] += unpack<kBFloat16>(pairs[i]).x;
      sums[2 * i + 1] += unpack<kBFloat16>(pairs[i]).y;
    }
  }
  store_run(view, view.offset(chunk.span.batch, chunk.first + token, key_head, channel), 8, sums);
}

}  // namespace stretto::device::recurrent
