// The tensor maps through which TMA clips a box at the end of a sequence. Host and device code share this
// file.
//
// Their axes are the column, the row, the head, the batch, and a fifth whose coordinate is always
// kPackedRows. In a pack, a sequence takes up the end of the row axis, and its coordinate on the fourth axis
// is the row at which it ends. Those two add up to a position plus kPackedRows, which the fifth axis takes
// off again.
#pragma once

namespace stretto::abi {

/// The length of the row axis in a pack.
constexpr int kPackedRows = 1 << 30;

}  // namespace stretto::abi
