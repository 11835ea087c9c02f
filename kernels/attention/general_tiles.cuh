// The products of attention's general path, in fp32 without tensor cores.
//
// A block of 16 x 16 threads owns 64 rows and meets 64 other rows at a time. A thread has four of each.
#pragma once

#include "kernels/attention/general_abi.hpp"
#include "kernels/attention/row_math.cuh"

namespace stretto::device::attention {

constexpr int kSideThreads = 16;
constexpr int kEach = kGeneralRows / kSideThreads;
constexpr int kColumnsEach = kGeneralColumns / kSideThreads;

/// A thread's values, by its own row and by the other row or the column.
using PairValues = float[kEach][kEach];
using RowSums = float[kEach][kColumnsEach];

STRETTO_DEVICE int own_row(int i) { return static_cast<int>(threadIdx.x / kSideThreads) * kEach + i; }
STRETTO_DEVICE int other_row(int j) {
  return static_cast<int>(threadIdx.x % kSideThreads) + j * kSideThreads;
}

/// Up to 64 rows of one head. What lies outside them reads as zero.
struct RowBlock {
  const View& view;
  abi::Index start;
  int rows;
  int columns;

  STRETTO_DEVICE bool holds(int row, int column) const { return row < rows && column < columns; }
  STRETTO_DEVICE abi::Index offset(int row, int column) const {
    return start + view.offset(0, 0, row, column);
  }
  STRETTO_DEVICE float at(int row, int column) const {
    return holds(row, column) ? load_element(view, offset(row, column)) : 0.0F;
  }

  /// Stores the sums of the block's columns from `first_column` on.
  STRETTO_DEVICE void store(const RowSums& sums, int first_column) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int c = 0; c < kColumnsEach; ++c) {
        const int column = first_column + other_row(c);
        if (holds(own_row(i), column)) store_element(view, offset(own_row(i), column), sums[i][c]);
      }
    }
  }
};

/// Two squares of shared memory. The padding keeps both rows and columns free of bank conflicts.
using Square = float[kGeneralRows][kGeneralRows + 1];
STRETTO_DEVICE Square& square(int index) {
  __shared__ Square squares[2];
  return squares[index];
}

/// Here and below, a block of rows is anything with the `columns` and the `at` of a RowBlock.
template <class Block>
STRETTO_DEVICE void fill_square(Square& to, const Block& from, int first_column) {
#pragma unroll 4
  for (int index = static_cast<int>(threadIdx.x); index < kGeneralRows * kGeneralRows;
       index += kGeneralThreads)
    to[index / kGeneralRows][index % kGeneralRows] =
        from.at(index / kGeneralRows, first_column + index % kGeneralRows);
}

/// The dot product of each own row with each other row. It has the same bits if the two change places.
template <class Own, class Other>
STRETTO_DEVICE void dot_rows(const Own& own, const Other& other, PairValues& dots) {
#pragma unroll
  for (int pair = 0; pair < kEach * kEach; ++pair) dots[pair / kEach][pair % kEach] = 0.0F;
  for (int first = 0; first < own.columns; first += kGeneralRows) {
    __syncthreads();
    fill_square(square(0), own, first);
    fill_square(square(1), other, first);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kGeneralRows; ++k) {
#pragma unroll
      for (int pair = 0; pair < kEach * kEach; ++pair) {
        float& dot = dots[pair / kEach][pair % kEach];
        dot = fmaf(square(0)[own_row(pair / kEach)][k], square(1)[other_row(pair % kEach)][k], dot);
      }
    }
  }
}

/// Adds to each own row the other rows times their weights, in the columns from `first_column` on.
template <class Other>
STRETTO_DEVICE void add_weighted_rows(const PairValues& weights, const Other& other, int first_column,
                                      RowSums& sums) {
  __syncthreads();
#pragma unroll
  for (int pair = 0; pair < kEach * kEach; ++pair)
    square(0)[own_row(pair / kEach)][other_row(pair % kEach)] = weights[pair / kEach][pair % kEach];
#pragma unroll
  for (int part = 0; part < kGeneralColumns / kGeneralRows; ++part) {
    if (first_column + part * kGeneralRows >= other.columns) break;
    fill_square(square(1), other, first_column + part * kGeneralRows);
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < kGeneralRows; ++k) {
#pragma unroll
      for (int pair = 0; pair < kEach * kEach; ++pair) {
        float& sum = sums[pair / kEach][part * kEach + pair % kEach];
        sum = fmaf(square(0)[own_row(pair / kEach)][k], square(1)[k][other_row(pair % kEach)], sum);
      }
    }
    __syncthreads();
  }
}

}  // namespace stretto::device::attention
