// Evaluates a call's `mask_mod` into the cells that kernels/attention/mask_abi.hpp describes.
#pragma once

#include "cuda/attention/common.hpp"
#include "kernels/attention/block_lists.hpp"

namespace stretto::cuda::attention {

/// The cells and their memory. They last for one pass, so a changed tensor can never leave them out of date.
struct BuiltMask {
  MaskCells cells;
  detail::Buffer slots;
  detail::Buffer bits;
};

/// `width` is that of a cell, and `fault` may be null. Without a `mask_mod` the cells have no slots.
BuiltMask build_mask(Launcher& launcher, const Attention& call, const Problem& problem, int width,
                     bool by_keys, BadIndex* fault);

struct BuiltLists {
  BlockLists lists;
  detail::Buffer entries;
  detail::Buffer counts;
};

BuiltLists list_blocks(Launcher& launcher, const Problem& problem, const MaskCells& cells,
                       const Tiling& tiling);

}  // namespace stretto::cuda::attention
