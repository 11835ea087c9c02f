// Inverts I - A, where A is a strictly lower triangular matrix of 64 x 64, in one warp group.
//
// If T inverts the diagonal blocks of one size, then T + T B T inverts those of twice the size, where B has
// the parts of A that join each two blocks. Unlike a series of powers, this forms nothing that is much larger
// than the result. The operands are fp16, whose range suffices unless the recurrence itself diverges.
#pragma once

#include "kernels/recurrent/products.cuh"
#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

using HalfMatrix = Operand<kPanelSize, DType::Float16>;

/// Two matrices of 8 x 8, with a pair of each in every lane of a warp.
struct TwoBlocks {
  float2 upper;
  float2 lower;
};

STRETTO_DEVICE unsigned pack_half(float2 pair) { return pack<DType::Float16>(pair.x, pair.y); }

STRETTO_DEVICE unsigned add_halves(unsigned x, unsigned y) {
  asm("add.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

/// `sum` + `left` `right`, for each of the two.
STRETTO_DEVICE TwoBlocks multiply_blocks(const TwoBlocks& left, const TwoBlocks& right, TwoBlocks sum = {}) {
  add_warp_product<DType::Float16>(sum.upper, sum.lower, {pack_half(left.upper), 0, 0, pack_half(left.lower)},
                                   transpose_8x8(pack_half(right.upper)),
                                   transpose_8x8(pack_half(right.lower)));
  return sum;
}

/// Keeps the entries that join two diagonal blocks of `size`.
STRETTO_DEVICE TwoBlocks joining(const TwoBlocks& blocks, int size) {
  const auto keep = [&](float value, int step) {
    return (Fragment::lane_row() ^ (Fragment::lane_column() + step)) / size == 1 ? value : 0.0F;
  };
  return {{keep(blocks.upper.x, 0), keep(blocks.upper.y, 1)},
          {keep(blocks.lower.x, 0), keep(blocks.lower.y, 1)}};
}

/// Each warp inverts its own diagonal block of 16 x 16.
STRETTO_DEVICE HalfMatrix invert_own_block(const BlockSum& own) {
  const TwoBlocks diagonal{own[0], own[3]};
  const float2 identity = on_diagonal(1);
  TwoBlocks t = joining(diagonal, 1);
  t = {plus(t.upper, identity), plus(t.lower, identity)};
#pragma unroll
  for (int size = 2; size < 8; size *= 2)
    t = multiply_blocks(joining(multiply_blocks(t, diagonal), size), t, t);
  const float2 corner = multiply_blocks(multiply_blocks({t.lower, {}}, {own[1], {}}), {t.upper, {}}).upper;

  const unsigned quarters[4] = {pack_half(t.upper), pack_half(corner), 0, pack_half(t.lower)};
  HalfMatrix whole;
#pragma unroll
  for (int pair = 0; pair < HalfMatrix::kPairs; ++pair)
    whole.at[pair] = pair / 4 == warp_in_group() ? quarters[pair % 4] : 0;
  return whole;
}

/// Makes a matrix readable by the wgmmas of the whole block, which is one warp group.
STRETTO_DEVICE void publish(const HalfMatrix& matrix, Panel* panel) {
  matrix.store(panel);
  fence_shared_memory();
  __syncthreads();
}

/// Doubles the diagonal blocks that `t` inverts, from `kSize` times 16.
template <int kSize>
STRETTO_DEVICE void double_blocks(HalfMatrix& t, const Panel* a, Panel* workspace) {
  constexpr unsigned kEarlier = kSize == 1 ? 0b0101 : 0b0011;  // The blocks that come first in their two.
  publish(t, workspace);
  Accumulator<> product;
  start_product<kPanelSize, ~kEarlier>(product, t, DownColumns(a));
  finish(product, t);
  HalfMatrix joins = HalfMatrix::rounded(product);
  // The last block of rows is the only one with a product that joins nothing.
#pragma unroll
  for (int pair = 0; pair < 4 && kSize == 1; ++pair)
    joins.at[pair] = select(warp_in_group() == 3, 0U, joins.at[pair]);
  start_product<kPanelSize, kEarlier>(product, joins, DownColumns(workspace));
  finish(product, joins);
  // Only the earlier columns get new entries.
#pragma unroll
  for (int pair = 0; pair < HalfMatrix::kPairs; ++pair) {
    if (pair / 4 < kPanelBlocks - kSize) t.at[pair] = add_halves(t.at[pair], pack_half(product[pair]));
  }
}

STRETTO_DEVICE HalfMatrix without_identity(HalfMatrix t) {
  const unsigned minus_one = pack_half(on_diagonal(-1));
#pragma unroll
  for (int pair = 0; pair < HalfMatrix::kPairs; ++pair) {
    if (pair % 4 % 3 == 0 && pair / 4 == warp_in_group()) t.at[pair] = add_halves(t.at[pair], minus_one);
  }
  return t;
}

/// The blocks of `a.earlier` from the diagonal on must be zero. `workspace` has three panels, of which the
/// last two may still be staging the warp's rows. A barrier of the block must come before the next call.
STRETTO_DEVICE HalfMatrix invert(const Triangle& a, Panel* workspace) {
  // The last block of columns joins nothing, so its products are dropped.
  Operand<Triangle::kEarlierColumns, DType::Float16>::rounded(a.earlier).store(workspace);
  HalfMatrix t = invert_own_block(a.own);
  wait_for_staging();
  double_blocks<1>(t, workspace, workspace + 1);
  double_blocks<2>(t, workspace, workspace + 2);
  return t;
}

}  // namespace stretto::device::recurrent
