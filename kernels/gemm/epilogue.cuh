// The GEMM's epilogue. It evaluates the program on one warp's accumulators, one 16 x 16 fragment at a time.
#pragma once

#include "kernels/gemm/epilogue_buffer.cuh"
#include "kernels/gemm/mirror.cuh"
#include "kernels/gemm/quantizing_store.cuh"
#include "kernels/gemm/vector_operands.cuh"

namespace stretto::device {

template <class P>
class Epilogue {
  using L = Layout<P>;
  using Buffer = EpilogueBuffer<P>;

 public:
  using Accumulators = typename L::Accumulators;

  STRETTO_DEVICE Epilogue(const Bindings<P>& bindings, const typename L::Fp8Operands& fp8_operands, int warp,
                          int rows, int columns)
      : bindings_(bindings),
        fp8_operands_(fp8_operands),
        subtiles_(warp),
        vectors_(bindings, warp / 4),
        warp_(warp),
        rows_(rows),
        columns_(columns) {}

  /// Starts loading a tile's vector operands. `corner` is the warp's first row and the tile's first column.
  STRETTO_DEVICE void begin_tile(Tile corner) {
    corner_ = corner;
    vectors_.fetch(corner, rows_, columns_);
  }

  /// Evaluates and stores the tile. Quantized results use the shared memory of `last_stage`, overwriting it.
  ///
  /// The loop over row blocks is not unrolled, which halves the code's size and compile time. Registers
  /// cannot be indexed, so the second block's accumulators are moved into those of the first.
  STRETTO_DEVICE void finish_tile(Accumulators& accumulators, int last_stage) {
    vectors_.share_columns();
#pragma unroll 1
    for (int block = 0; block < L::kRowBlocks; ++block) {
      finish_block(accumulators[0], last_stage);
#pragma unroll
      for (int i = 0; i < P::kGemm.tile_width / 2; ++i)
        accumulators[0][i] = accumulators[L::kRowBlocks - 1][i];
      vectors_.next_block();
      corner_.row += abi::kWgmmaRows;
    }
  }

 private:
  static constexpr bool kMirrors = P::kGemm.tiling == abi::Tiling::Triangular;
  static constexpr int kFragments = Buffer::kWidth / Fragment::kWidth;
  static constexpr int kStepsPerHead = abi::at_least_one(P::kHeadSize / (Buffer::kWidth * P::kSides));
  using Block = float[P::kGemm.tile_width / 2];
  using Points = Point<P>[Fragment::kValues];
  /// The running value of each row or head reduction, for the thread's two rows.
  using Totals = float[abi::at_least_one(P::kReductions)][2];

  static constexpr int column_of(int step, int fragment_index, int side) {
    return Buffer::column_of(step, side) + fragment_index * Fragment::kWidth;
  }
  [[nodiscard]] STRETTO_DEVICE int row(int half) const {
    return corner_.row + Fragment::lane_row() + 8 * half;
  }

  STRETTO_DEVICE void finish_block(const Block& accumulators, int last_stage) {
    Totals totals = {};
    QuantizingStore<P> copies(fp8_operands_, L::a_tile(last_stage), warp_);
    if constexpr (kMirrors) mirror_ = Mirror(corner_, columns_);
    start_rows(totals);
#pragma unroll
    for (int step = 0; step < Buffer::kSteps; ++step) {
      if (step % kStepsPerHead == 0) reduce_head(accumulators, step, totals);
      subtiles_.begin_step(step);
#pragma unroll
      for (int fragment_index = 0; fragment_index < kFragments; ++fragment_index) {
        Points points;
        evaluate<true>(accumulators, step, fragment_index, totals, points);
        write_results(step, fragment_index, points, copies);
        if (fragment_index == kFragments - 1) subtiles_.end_step(step);
        add_to_rows(step, fragment_index, points, totals);
        write_column_partials(step, fragment_index, points);
      }
      copies.end_step(step, corner_, rows_, columns_);
    }
    write_row_partials(totals);
  }

  template <bool kReadTiles>
  STRETTO_DEVICE void evaluate(const Block& accumulators, int step, int fragment_index, const Totals& totals,
                               Points& points) const {
#pragma unroll
    for (int side = 0; side < P::kSides; ++side) {
      const int column = column_of(step, fragment_index, side);
      for_each<P::kOperands>([&]<int kIndex>() {
        Fragment fragment = {};
        if constexpr (P::kOperand[kIndex].extent != Extent::Tile) {
          fragment = vectors_.template read<kIndex>(column);
        } else if constexpr (kReadTiles) {
          fragment = subtiles_.template read<kIndex>(step, side, fragment_index);
        }
#pragma unroll
        for (int i = 0; i < Fragment::kValues; ++i) points[i].operand[kIndex][side] = fragment.at[i];
      });
#pragma unroll
      for (int i = 0; i < Fragment::kValues; ++i) {
        points[i].column[side] = static_cast<float>(corner_.column + Fragment::lane_column()) +
                                 static_cast<float>(column + Fragment::column_step(i));
#pragma unroll
        for (int part = 0; part < P::kAccumulators; ++part) {
          points[i].accumulator[part][side] = accumulators[(part * L::kColumns + column) / 2 + i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Fragment::kValues; ++i) {
      points[i].row = static_cast<float>(row(Fragment::half(i)));
      for_each<P::kReductions>(
          [&]<int kIndex>() { points[i].reduced[kIndex] = totals[kIndex][Fragment::half(i)]; });
    }
    evaluate_each(points);
  }

  STRETTO_DEVICE void write_results(int step, int fragment_index, const Points& points,
                                    QuantizingStore<P>& copies) const {
    for_each<P::kResults>([&]<int kIndex>() {
#pragma unroll
      for (int side = 0; side < P::kSides; ++side) {
        Fragment fragment;
#pragma unroll
        for (int i = 0; i < Fragment::kValues; ++i) fragment.at[i] = points[i].result[kIndex][side];
        if constexpr (!P::kResult[kIndex].is_only_quantized)
          subtiles_.template write<kIndex>(step, side, fragment_index, fragment);
        copies.template take<kIndex>(column_of(step, fragment_index, side), fragment);
        if constexpr (kMirrors) {
          mirror_.template store<P::kResult[kIndex].dtype>(bindings_.result(kIndex),
                                                           column_of(step, fragment_index, side), fragment);
        }
      }
    });
  }

  static STRETTO_DEVICE void start_rows(Totals& totals) {
    for_each_reduction<P, Over::Row>([&]<int kIndex, Combine kCombine>() {
      totals[kIndex][0] = totals[kIndex][1] = identity<kCombine>();
    });
  }

  /// Reduces over one head. Each row of a head lies in the registers of four lanes, so shuffles suffice. Tile
  /// operands have not arrived yet, so the planner rejects summands that read them.
  STRETTO_DEVICE void reduce_head(const Block& accumulators, int first_step, Totals& totals) const {
    for_each_reduction<P, Over::Head>([&]<int kIndex, Combine kCombine>() {
      float head[2] = {identity<kCombine>(), identity<kCombine>()};
#pragma unroll
      for (int fragment_index = 0; fragment_index < kStepsPerHead * kFragments; ++fragment_index) {
        Points points;
        evaluate<false>(accumulators, first_step + fragment_index / kFragments, fragment_index % kFragments,
                        totals, points);
#pragma unroll
        for (int i = 0; i < Fragment::kValues * P::kSides; ++i) {
          float& total = head[Fragment::half(i)];
          total =
              combine<kCombine>(total, points[i % Fragment::kValues].summand[kIndex][i / Fragment::kValues]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) totals[kIndex][half] = combine_lanes<kCombine, 1, 4>(head[half]);
    });
  }

  STRETTO_DEVICE void add_to_rows(int step, int fragment_index, const Points& points, Totals& totals) const {
    const int columns_left = columns_ - corner_.column - Fragment::lane_column();
    for_each_reduction<P, Over::Row>([&]<int kIndex, Combine kCombine>() {
#pragma unroll
      for (int side = 0; side < P::kSides; ++side) {
#pragma unroll
        for (int i = 0; i < Fragment::kValues; ++i) {
          float& total = totals[kIndex][Fragment::half(i)];
          if (column_of(step, fragment_index, side) + Fragment::column_step(i) < columns_left) {
            total = combine<kCombine>(total, points[i].summand[kIndex][side]);
          }
        }
      }
    });
  }

  STRETTO_DEVICE void write_row_partials(const Totals& totals) const {
    for_each_reduction<P, Over::Row>([&]<int kIndex, Combine kCombine>() {
      const float upper = combine_lanes<kCombine, 1, 4>(totals[kIndex][0]);
      const float lower = combine_lanes<kCombine, 1, 4>(totals[kIndex][1]);
      const int half = Fragment::lane() % 4;
      if (half < 2 && row(half) < rows_) {
        bindings_.partial(kIndex, row(half), corner_.column / L::kColumns) = half == 0 ? upper : lower;
      }
    });
  }

  STRETTO_DEVICE void write_column_partials(int step, int fragment_index, const Points& points) const {
    for_each_reduction<P, Over::Column>([&]<int kIndex, Combine kCombine>() {
#pragma unroll
      for (int side = 0; side < P::kSides; ++side) {
        const auto both_rows = [&](int i) {
          return combine<kCombine>(
              row(0) < rows_ ? points[i].summand[kIndex][side] : identity<kCombine>(),
              row(1) < rows_ ? points[i + 2].summand[kIndex][side] : identity<kCombine>());
        };
        // Eight lanes hold the same four columns. Exchanging half of the values at each level leaves each
        // lane with one column's total after four shuffles, rather than twelve.
        const float even = exchange_and_combine<kCombine, 16>(both_rows(0), both_rows(4));
        const float odd = exchange_and_combine<kCombine, 16>(both_rows(1), both_rows(5));
        const float total = combine_lanes<kCombine, 4, 8>(exchange_and_combine<kCombine, 8>(even, odd));

        const int lane = Fragment::lane();
        const int column = corner_.column + column_of(step, fragment_index, side) + Fragment::lane_column() +
                           lane / 16 * 8 + lane / 8 % 2;
        if ((lane & 4) == 0 && column < columns_ && corner_.row < rows_) {
          bindings_.partial(kIndex, column, corner_.row / abi::kWarpRows) = total;
        }
      }
    });
  }

  /// Pairs the lanes that differ in `kBit`. The lower lane gets the combination of both `low` values, and the
  /// upper lane that of both `high` values.
  template <Combine kCombine, int kBit>
  static STRETTO_DEVICE float exchange_and_combine(float low, float high) {
    const bool upper = (Fragment::lane() & kBit) != 0;
    return combine<kCombine>(upper ? high : low, __shfl_xor_sync(kAllLanes, upper ? low : high, kBit));
  }

  const Bindings<P>& bindings_;
  const typename L::Fp8Operands& fp8_operands_;
  WarpSubtiles<P> subtiles_;
  VectorOperands<P> vectors_;
  int warp_;
  int rows_;
  int columns_;
  Tile corner_ = {};
  Mirror mirror_;
};

}  // namespace stretto::device
