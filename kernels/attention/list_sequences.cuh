// Turns `cu_seqlens` into the table of sequences, and lists their tiles with the longest first. All other
// kernels read only the table, so bad boundaries cannot send them outside a tensor.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

/// Each block takes one entry of the table.
STRETTO_DEVICE void list_sequences(const abi::attention::ListParams& params) {
  wait_for_earlier_kernels();
  const abi::attention::Packing& packing = params.packing;
  const int own = static_cast<int>(blockIdx.x);
  bool are_valid = true;
  for (int index = static_cast<int>(threadIdx.x); index < packing.queries.count; index += blockDim.x)
    are_valid = are_valid && packing.check(index, nullptr);
  are_valid = __syncthreads_and(are_valid) != 0;
  if (!are_valid && own == 0 && threadIdx.x == 0) {
    for (int index = 0; packing.check(index, params.fault); ++index) {
    }
  }

  const auto sequence_at = [&](int index) { return packing.sequence(params.band, index, are_valid); };
  if (threadIdx.x == 0) params.table[own] = sequence_at(own);
  if (params.list == nullptr) return;
  if (threadIdx.x == 0) params.cleared[own] = 0;

  // A tile comes after all tiles of higher levels, and after those of its own level in earlier sequences. So
  // the level before the first, which the first block takes too, comes after the whole list.
  const int levels = params.tiling.tiles(sequence_at(own));
  for (int level = static_cast<int>(threadIdx.x) - (own == 0 ? 1 : 0); level < levels; level += blockDim.x) {
    int place = 0;
#pragma unroll 4
    for (int other = 0; other < static_cast<int>(gridDim.x); ++other)
      place +=
          abi::attention::max(params.tiling.tiles(sequence_at(other)) - level - (other < own ? 0 : 1), 0);
    if (level < 0) {
      *params.listed = place;
    } else {
      params.list[place] = {own, level};
    }
  }
}

}  // namespace stretto::device::attention
