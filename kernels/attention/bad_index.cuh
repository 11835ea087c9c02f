// Reports an index outside a table of `score_mod`. The forward kernels only turn such a score into NaN, which
// costs their loops almost nothing. This kernel follows them, and looks at the rows that became NaN.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/attention/mod.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

/// Each thread takes one row. The scores are gone, so an index that depends on one is found only by chance.
template <class ScoreMod>
STRETTO_DEVICE void find_bad_index(const WithMods<GeneralParams>& params) {
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  const abi::Index index = abi::Index{blockIdx.x} * kGeneralThreads + threadIdx.x;
  if (index >= problem.row_index(problem.batch, 0, 0) || !isnan(params.lse[index])) return;
  int query = static_cast<int>(index % problem.queries);
  const int head = static_cast<int>(index / problem.queries % problem.heads);
  Sequence sequence = problem.member(static_cast<int>(index / problem.queries / problem.heads));
  int table_index = 0;
  if (problem.table != nullptr) {
    table_index = problem.find(query, [&](int entry) { return problem.table[entry].query_start; });
    sequence = problem.table[table_index];
    query -= sequence.query_start;
  }

  const MaskCells& cells = params.mods.mask;
  const View& mask = params.mask;
  const auto sees = [&](int key) {
    if (mask.data != nullptr && mask.dtype == DType::Bool &&
        load_element(mask, mask.offset(sequence.batch, head, query, key)) == 0.0F)
      return false;
    return cells.slots == nullptr ||
           cells.holds(cells.of(sequence, table_index, head).slot(query / kCellRows, key / cells.width),
                       query % kCellRows, key % cells.width);
  };
  const abi::Index position = problem.band.first_position(sequence.queries, sequence.keys) + query;
  const Interval keys = sequence.keys_of(query, 1);
  for (int key = keys.first; key <= keys.last; ++key) {
    const BadIndex bad =
        ScoreMod::evaluate(params.mods.arguments, {sequence.batch, head, position, key}, 0.0F, 0.0F).bad;
    if (bad.source != BadIndex::None && sees(key)) return report(params.mods.fault, bad);
  }
}

}  // namespace stretto::device::attention
