// The interface between a kernel and a program that src/cuda/codegen.hpp has generated.
//
// A program `P` has one function, `P::evaluate(Point<P>&)`, which computes everything at one element. A
// kernel fills in the inputs that it has and reads the outputs that it wants, and the compiler drops the
// rest. If the program pairs adjacent columns, the function takes the points of both.
#pragma once

#include "kernels/common/abi.hpp"
#include "kernels/common/integers.hpp"
#include "kernels/common/math.cuh"

namespace stretto::device {

/// A program's inputs and outputs at one element. With rotate-half it has two "sides": an element in the
/// first half of a head, and its partner in the second.
template <class P>
struct Point {
  float accumulator[abi::at_least_one(P::kAccumulators)][P::kSides];
  float operand[abi::at_least_one(P::kOperands)][P::kSides];
  float reduced[abi::at_least_one(P::kReductions)];
  float row;
  float column[P::kSides];

  float result[abi::at_least_one(P::kResults)][P::kSides];
  float summand[abi::at_least_one(P::kReductions)][P::kSides];

  STRETTO_DEVICE void set_operand(int index, float value) {
#pragma unroll
    for (int side = 0; side < P::kSides; ++side) operand[index][side] = value;
  }
};

/// Evaluates points of which the first two, the next two and so on lie in adjacent columns of one row.
template <class P, int kCount>
STRETTO_DEVICE void evaluate_each(Point<P> (&points)[kCount]) {
  if constexpr (P::kPairsNeighbours) {
    static_assert(kCount % 2 == 0, "a thread holds both columns of a pair");
#pragma unroll
    for (int i = 0; i < kCount; i += 2) P::evaluate(points[i], points[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) P::evaluate(points[i]);
  }
}

/// With rotate-half, how far one side of a head's pair number `pair` lies past the head's column of that
/// number. The first `P::kRotatedWidth` columns are paired among themselves, and so are the rest.
template <class P, class Integer>
constexpr Integer side_offset(Integer pair, int side) {
  constexpr Integer kFirstPairs = P::kRotatedWidth / 2;
  constexpr Integer kOtherPairs = P::kHeadSize / 2 - kFirstPairs;
  return kOtherPairs == 0 || pair < kFirstPairs ? side * kFirstPairs : kFirstPairs + side * kOtherPairs;
}

template <class P>
struct Bindings : abi::Bindings<P::kOperands + P::kResults + P::kReductions> {
  STRETTO_DEVICE const abi::Binding& operand(int index) const { return this->at[index]; }
  STRETTO_DEVICE const abi::Binding& result(int index) const { return this->at[P::kOperands + index]; }

  /// One block's partial result of a reduction. Each block writes its own, without atomics, so results are
  /// deterministic.
  STRETTO_DEVICE float& partial(int reduction, int position, int block) const {
    const abi::Binding& partials = this->at[P::kOperands + P::kResults + reduction];
    return static_cast<float*>(partials.data)[position + block * partials.column_stride];
  }
};

/// The problem's row modulo the rows of a repeating operand. `repeated_column` does the same for columns.
STRETTO_DEVICE int repeated_row(const abi::Binding& binding, unsigned row) {
  return static_cast<int>(__umul64hi(binding.inverse_rows * row, static_cast<unsigned>(binding.rows)));
}
STRETTO_DEVICE int repeated_column(const abi::Binding& binding, unsigned column) {
  return static_cast<int>(
      __umul64hi(binding.inverse_columns * column, static_cast<unsigned>(binding.columns)));
}

/// Calls `body.operator()<i>()` for i below `kCount`, where the body needs i as a constant.
template <int kCount, class Body>
STRETTO_DEVICE void for_each(const Body& body) {
  if constexpr (kCount > 0) {
    for_each<kCount - 1>(body);
    body.template operator()<kCount - 1>();
  }
}

/// Calls `body.operator()<index, combine>()` for each of the program's reductions over `kOver`.
template <class P, Over kOver, class Body>
STRETTO_DEVICE void for_each_reduction(const Body& body) {
  for_each<P::kReductions>([&]<int kIndex>() {
    constexpr abi::Reduction kReduction = P::kReduction[kIndex];
    if constexpr (kReduction.over == kOver) body.template operator()<kIndex, kReduction.combine>();
  });
}

/// The smaller of a capacity and an optional count in device memory.
STRETTO_DEVICE int live_count(int capacity, const int* count) {
  return count == nullptr ? capacity : max(0, min(capacity, *count));
}

}  // namespace stretto::device
