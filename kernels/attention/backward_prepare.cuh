// The pass before attention's backward kernel. For one block of queries of one head, it lays out each row's
// `log_sum` and delta = Σ dO ⊙ O - dlse as the consumers read them, and resets the block's counters.
// In a packed sequence it also finds the blocks at the end that have no gradient to pass on.
#pragma once

#include "kernels/attention/fragments.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

template <DType kDType>
STRETTO_DEVICE float dot(const uint4& x, const uint4& y, float sum) {
  const unsigned xs[] = {x.x, x.y, x.z, x.w};
  const unsigned ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 a = unpack<kDType>(xs[i]);
    const float2 b = unpack<kDType>(ys[i]);
    sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
  }
  return sum;
}

/// Whether any of eight 16-bit values is other than zero, of either sign.
STRETTO_DEVICE bool any_nonzero(const uint4& x) { return ((x.x | x.y | x.z | x.w) & 0x7fff7fffU) != 0; }

template <class P>
STRETTO_DEVICE void backward_prepare(const PrepareParams& params) {
  constexpr BackwardConfig kConfig = P::kConfig;
  constexpr int kQueries = kConfig.block_queries;
  constexpr int kRowLanes = kPanelColumns / 8;
  constexpr int kRowsAtOnce = kPrepareThreads / kRowLanes;
  constexpr int kPanels = kConfig.variant.value_size / kPanelColumns;
  wait_for_earlier_kernels();

  // Neighbouring blocks take the same rows of neighbouring heads, which usually lie side by side.
  const Problem& problem = params.problem;
  const int head = static_cast<int>(blockIdx.x % problem.heads);
  const int block = static_cast<int>(blockIdx.x / problem.heads % params.blocks.count);
  const int batch = static_cast<int>(blockIdx.x / problem.heads / params.blocks.count);
  Sequence sequence = problem.member(batch);
  int first_row = block * kQueries;
  int table_index = 0;
  if (problem.table != nullptr) {
    const auto first_block = [&](int index) {
      return QueryBlocks::first_of(problem.table[index], index, kQueries);
    };
    table_index = problem.find(block, first_block);
    sequence = problem.table[table_index];
    first_row -= first_block(table_index) * kQueries;
  }
  const int rows = sequence.queries - first_row;
  if (rows <= 0) return;

  const int first_column = static_cast<int>(threadIdx.x % kRowLanes * 8);
  const int own_row = static_cast<int>(threadIdx.x / kRowLanes);
  const auto run_of = [&](const View& view, int row, int column) {
    const abi::Index offset = view.offset(batch, head, sequence.query_start + first_row + row) + column;
    return reinterpret_cast<uint4*>(static_cast<char*>(view.data) + 2 * offset);
  };
  uint4 outs[kQueries / kRowsAtOnce][kPanels] = {};
  uint4 grads[kQueries / kRowsAtOnce][kPanels] = {};
#pragma unroll
  for (int pass = 0; pass < kQueries / kRowsAtOnce; ++pass) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int row = pass * kRowsAtOnce + own_row;
      const int column = panel * kPanelColumns + first_column;
      if (row >= rows || column >= problem.value_size) continue;
      outs[pass][panel] = __ldcs(run_of(params.out, row, column));
      grads[pass][panel] = __ldg(run_of(params.grad_out, row, column));
    }
  }

  // Lane `pass` of a row's eight writes that pass's row.
  const int own_pass = static_cast<int>(threadIdx.x % kRowLanes);
  const int row = own_pass * kRowsAtOnce + own_row;
  const abi::Index row_index = problem.row_index(batch, head, sequence.query_start + first_row + row);
  const bool has_row = row < min(rows, kQueries);
  RowStatistics statistics{0.0F, infinity()};
  if (has_row) statistics = params.statistics[row_index];
  float delta =
      has_row ? -load_if_present(params.grad_lse, batch, head, sequence.query_start + first_row + row) : 0.0F;
  bool has_gradient = false;
#pragma unroll
  for (int pass = 0; pass < kQueries / kRowsAtOnce; ++pass) {
    float sum = 0.0F;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      sum = dot<kConfig.variant.dtype>(outs[pass][panel], grads[pass][panel], sum);
      has_gradient |= any_nonzero(grads[pass][panel]);
    }
    sum = combine_lanes<Combine::Sum, 1, kRowLanes>(sum);
    if (pass == own_pass) delta += sum;
  }
  if (has_row && params.delta != nullptr) params.delta[row_index] = delta;

  const int group = problem.group;
  const abi::Index step =
      params.blocks.index(batch * problem.kv_heads + head / group, block, group, head % group);
  float* described = params.blocks.statistics + step * kConfig.statistics();
  if (row < kQueries) {
    const int place = ColumnVectorLayout<kQueries>{}(row);
    described[place] = statistics.log_sum;
    // The gradient of a row that sees nothing may be NaN, as its lse is infinite. It must not reach the keys.
    described[kQueries + place] = statistics.log_sum == infinity() ? 0.0F : delta;
  }
  const bool has_offsets = __syncthreads_or(statistics.offset != 0.0F) != 0;
  if (threadIdx.x < 4) described[2 * kQueries + threadIdx.x] = has_offsets ? 1.0F : 0.0F;
  if (threadIdx.x < kBackwardGroups) params.blocks.counters[step * kBackwardGroups + threadIdx.x] = 0;

  bool is_needed = true;
  if (params.blocks.needed != nullptr) {
    // A NaN in the output makes delta NaN, so it still reaches the gradients.
    is_needed = __syncthreads_or(has_gradient || delta != 0.0F) != 0;
    if (is_needed && threadIdx.x == 0)
      atomicMax(params.blocks.needed + table_index, first_row / kQueries + 1);
  }

  if constexpr (kConfig.variant.has_mask_mod) {
    const SequenceCells cells = params.mask.of(sequence, table_index, head);
    bool sees_any = false;
    for (int cell = static_cast<int>(threadIdx.x); cell < cells.rows; cell += kPrepareThreads)
      sees_any |= cells.slot(cell, first_row / kQueries) != SequenceCells::kEmpty;
    is_needed = __syncthreads_or(sees_any) != 0;
  }

  // Otherwise it may be that no key block writes these rows of dQ.
  if (is_needed && sequence.keys_of(first_row, kQueries).size() > 0) return;
  for (int zeroed = own_row; zeroed < min(rows, kQueries); zeroed += kRowsAtOnce) {
    for (int column = first_column; column < problem.head_size; column += kPanelColumns)
      *run_of(params.grad_query, zeroed, column) = uint4{};
  }
}

}  // namespace stretto::device::attention
