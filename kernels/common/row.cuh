// Evaluates a program on one row, straight from global memory: a thread loads the operands, evaluates, and
// stores the results. The map and GEMV kernels use it.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/common/point.cuh"

namespace stretto::device {

/// A thread takes `kVector` adjacent columns at once. `kAdjacentLanes` consecutive lanes hold consecutive
/// positions of the same row, or none do if it is zero.
template <class P, int kVector, int kAdjacentLanes>
class Row {
 public:
  /// A position is the set of columns that a thread evaluates at once: one vector, or with rotate-half one on
  /// each side.
  static constexpr int kPositionColumns = kVector * P::kSides;
  using Points = Point<P>[kVector];

  static STRETTO_DEVICE int first_column(int position, int side) {
    if constexpr (P::kSides == 1) {
      return position * kVector;
    } else {
      return position / kHeadPositions * P::kHeadSize + position % kHeadPositions * kVector +
             side_offset<P>(position % kHeadPositions * kVector, side);
    }
  }

  STRETTO_DEVICE Row(const Bindings<P>& bindings, int row) : bindings_(bindings), row_(row) {
    constants_.row = static_cast<float>(row);
    for_each<P::kOperands>([&]<int kIndex>() {
      constexpr abi::Access kAccess = P::kOperand[kIndex];
      const abi::Binding& binding = bindings.operand(kIndex);
      long long source = has_rows(kAccess.extent) ? row : 0;
      if constexpr (kAccess.repeats_rows && has_rows(kAccess.extent)) source = repeated_row(binding, row);
      if constexpr (kAccess.indexed) source = binding.indices[row];
      exists_[kIndex] = !kAccess.indexed || (source >= 0 && source < binding.rows);
      offset_[kIndex] = source * binding.row_stride;
      if constexpr (kAccess.immediate) {
        constants_.set_operand(kIndex, binding.number);
      } else if constexpr (!has_columns(kAccess.extent)) {
        constants_.set_operand(kIndex,
                               exists_[kIndex] ? load<kAccess.dtype>(binding.data, offset_[kIndex]) : 0);
      }
    });
  }

  /// Lets a kernel that has computed a product supply it. Such a kernel must evaluate single elements.
  STRETTO_DEVICE float& accumulator(int index) { return constants_.accumulator[index][0]; }
  STRETTO_DEVICE float& reduced(int reduction) { return constants_.reduced[reduction]; }

  STRETTO_DEVICE void evaluate(int position, Points& points) const {
    Point<P> known = constants_;
    load_points(position, known, points);
    for_each_reduction<P, Over::Head>([&]<int kIndex, Combine>() {
      known.reduced[kIndex] = head_total<kIndex>(position, known, points);
#pragma unroll
      for (int i = 0; i < kVector; ++i) points[i].reduced[kIndex] = known.reduced[kIndex];
    });
    evaluate_each(points);
  }

  template <int kReduction>
  static STRETTO_DEVICE float add_summands(float total, const Points& points) {
#pragma unroll
    for (int i = 0; i < kPositionColumns; ++i) {
      total = combine<P::kReduction[kReduction].combine>(
          total, points[i % kVector].summand[kReduction][i / kVector]);
    }
    return total;
  }

  template <int kPass>
  STRETTO_DEVICE void store_tiles(int position, const Points& points) const {
    for_each<P::kResults>([&]<int kIndex>() {
      constexpr abi::Access kAccess = P::kResult[kIndex];
      if constexpr (kAccess.extent == Extent::Tile && kAccess.pass == kPass) {
        const abi::Binding& binding = bindings_.result(kIndex);
        const long long row = kAccess.indexed ? binding.indices[row_] : row_;
        if (kAccess.indexed && (row < 0 || row >= binding.rows)) return;
#pragma unroll
        for (int side = 0; side < P::kSides; ++side) {
          float values[kVector];
#pragma unroll
          for (int i = 0; i < kVector; ++i) values[i] = points[i].result[kIndex][side];
          const long long offset =
              row * binding.row_stride + column_offset(binding, first_column(position, side));
          if constexpr (kIsLoosePair) {
            store<kAccess.dtype, kAccess.store, 1>(binding.data, offset, {values[0]});
            store<kAccess.dtype, kAccess.store, 1>(binding.data, offset + binding.column_stride, {values[1]});
          } else {
            store<kAccess.dtype, kAccess.store>(binding.data, offset, values);
          }
        }
      }
    });
  }

  STRETTO_DEVICE void store_row_results() const {
    Point<P> point = constants_;
    if constexpr (P::kPairsNeighbours) {
      P::evaluate(point, point);
    } else {
      P::evaluate(point);
    }
    for_each<P::kResults>([&]<int kIndex>() {
      constexpr abi::Access kAccess = P::kResult[kIndex];
      if constexpr (kAccess.extent == Extent::PerRow) {
        const abi::Binding& binding = bindings_.result(kIndex);
        const long long column = kAccess.indexed ? binding.indices[row_] : 0;
        if (!kAccess.indexed || (column >= 0 && column < binding.columns)) {
          const float value[1] = {point.result[kIndex][0]};
          store<kAccess.dtype, kAccess.store>(
              binding.data, row_ * binding.row_stride + column * binding.column_stride, value);
        }
      }
    });
  }

 private:
  // A vector of two serves a program that pairs neighbours in matrices of any stride and alignment, so its
  // elements are loaded and stored one by one.
  static constexpr bool kIsLoosePair = kVector == 2;
  static constexpr int kHeadPositions = abi::at_least_one(P::kHeadSize / kPositionColumns);
  // A head is reduced by shuffles if its positions lie in an aligned power-of-two group of a warp's lanes.
  // Otherwise each thread reduces the whole head by itself.
  static constexpr bool kHeadsByShuffle =
      kAdjacentLanes > 0 && kHeadPositions <= abi::kWarpLanes&& kAdjacentLanes % kHeadPositions == 0;

  static STRETTO_DEVICE long long column_offset(const abi::Binding& binding, int column) {
    return kVector > 1 && !kIsLoosePair ? column : column * binding.column_stride;
  }

  template <int kIndex>
  STRETTO_DEVICE float head_total(int position, const Point<P>& known, Points& points) const {
    constexpr Combine kCombine = P::kReduction[kIndex].combine;
    float total = identity<kCombine>();
    if constexpr (kHeadsByShuffle) {
      evaluate_each(points);
      return combine_lanes<kCombine, 1, kHeadPositions>(add_summands<kIndex>(total, points),
                                                        own_lanes<kHeadPositions>());
    } else {
      const int first = position / kHeadPositions * kHeadPositions;
#pragma unroll 1
      for (int other = first; other < first + kHeadPositions; ++other) {
        Points others;
        load_points(other, known, others);
        evaluate_each(others);
        total = add_summands<kIndex>(total, others);
      }
      return total;
    }
  }

  STRETTO_DEVICE void load_points(int position, const Point<P>& known, Points& points) const {
#pragma unroll
    for (int i = 0; i < kVector; ++i) points[i] = known;
#pragma unroll
    for (int side = 0; side < P::kSides; ++side) {
      const int column = first_column(position, side);
#pragma unroll
      for (int i = 0; i < kVector; ++i) points[i].column[side] = static_cast<float>(column + i);
      for_each<P::kOperands>([&]<int kIndex>() {
        constexpr abi::Access kAccess = P::kOperand[kIndex];
        if constexpr (has_columns(kAccess.extent)) {
          const abi::Binding& binding = bindings_.operand(kIndex);
          const int source = kAccess.repeats_columns ? repeated_column(binding, column) : column;
          float values[kVector] = {};
          if (exists_[kIndex]) {
            if constexpr (kIsLoosePair) {
              const int next = kAccess.repeats_columns ? repeated_column(binding, column + 1) : column + 1;
              values[0] = load<kAccess.dtype>(binding.data, offset_[kIndex] + column_offset(binding, source));
              values[1] = load<kAccess.dtype>(binding.data, offset_[kIndex] + column_offset(binding, next));
            } else {
              load<kAccess.dtype>(binding.data, offset_[kIndex] + column_offset(binding, source), values);
            }
          }
#pragma unroll
          for (int i = 0; i < kVector; ++i) points[i].operand[kIndex][side] = values[i];
        }
      });
    }
  }

  const Bindings<P>& bindings_;
  int row_;
  Point<P> constants_{};  // The inputs that are constant along the row.
  long long offset_[abi::at_least_one(P::kOperands)];
  // False for a gathered row that is out of range, which reads as zeros.
  bool exists_[abi::at_least_one(P::kOperands)];
};

}  // namespace stretto::device
