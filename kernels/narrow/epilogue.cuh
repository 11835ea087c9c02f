// The narrow GEMM's epilogue. It evaluates the program on one warp's accumulators in the order of
// kernels/gemm/epilogue.cuh, but its few results go straight from registers to global memory.
#pragma once

#include "kernels/narrow/chains.cuh"
#include "kernels/narrow/operands.cuh"

namespace stretto::device::narrow {

template <class P>
class Epilogue {
  using L = Layout<P>;
  using Accumulators = typename L::Accumulators;

 public:
  STRETTO_DEVICE Epilogue(const Bindings<P>& bindings, const Shape& shape, int warp)
      : bindings_(bindings), layout_(shape), chains_(warp), columns_(shape.columns), warp_(warp) {}

  STRETTO_DEVICE void run(const Accumulators& accumulators) {
    if (warp_ * abi::kWarpRows >= layout_.rows) return;
    operands_ready().wait(0);
    for_each_reduction<P, Over::Row>([&]<int kIndex, Combine>() { chains_.template start<kIndex>(); });
    for_each<kValues / kAtOnce>([&]<int kStep>() {
      constexpr int kFirst = kStep * kAtOnce;
      if constexpr (kFirst % kHeadValues == 0) reduce_head(accumulators, kFirst);
      Points points;
      evaluate(accumulators, kFirst, points);
      for_each_reduction<P, Over::Row>([&]<int kIndex, Combine>() { add_summands<kIndex>(kFirst, points); });
      for_each<P::kResults>([&]<int kIndex>() { store_result<kIndex>(kFirst, points); });
    });
    if (chains_.gets_totals()) store_row_partials();
  }

 private:
  static constexpr Config kConfig = P::kNarrow;
  /// A thread's values of one accumulator and side. Each octet of positions gives it two in each of two rows.
  static constexpr int kValues = kConfig.positions / 2;
  static constexpr int kOctetValues = 4;
  /// With two sides, a reduction alternates between them after every fragment.
  static constexpr int kAtOnce = P::kSides > 1 && P::kReductions > 0 ? Fragment::kValues : kOctetValues;
  static constexpr int kHeadValues =
      kConfig.shares_head ? kValues : abi::at_least_one(P::kHeadSize / P::kSides / 2);
  using Points = Point<P>[kAtOnce];

  /// A block of 8 rows never uses a thread's second one, so the compiler drops half of the epilogue.
  static constexpr bool is_used(int value) { return kConfig.rows > kOctet || Fragment::half(value) == 0; }

  /// It counts from the block's first.
  [[nodiscard]] STRETTO_DEVICE int row_of(int value) const {
    return warp_ * abi::kWarpRows + Fragment::lane_row() +
           (is_used(value) ? kOctet * Fragment::half(value) : 0);
  }
  [[nodiscard]] STRETTO_DEVICE int column_of(int value, int side) const {
    return layout_.column_of(value / kOctetValues * kOctet, side) + Fragment::lane_column() + value % 2;
  }

  STRETTO_DEVICE void evaluate(const Accumulators& accumulators, int first, Points& points) const {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      Point<P>& point = points[i];
      point.row = static_cast<float>(layout_.first_row + row_of(i));
      for_each<P::kReductions>([&]<int kIndex>() {
        point.reduced[kIndex] = Fragment::half(i) == 0 ? heads_[kIndex].x : heads_[kIndex].y;
      });
#pragma unroll
      for (int side = 0; side < P::kSides; ++side) {
        const int value = side * kValues + first + i;
        point.column[side] = static_cast<float>(column_of(first + i, side));
        for_each<P::kOperands>([&]<int kIndex>() {
          const float2 pair = Operands<P>::template pair<kIndex>(
              bindings_, row_of(i), value / kOctetValues * kOctet + Fragment::lane_column());
          point.operand[kIndex][side] = i % 2 == 0 ? pair.x : pair.y;
        });
#pragma unroll
        for (int part = 0; part < P::kAccumulators; ++part)
          point.accumulator[part][side] = accumulators[part * P::kSides * kValues + value];
      }
    }
    evaluate_each(points);
  }

  STRETTO_DEVICE void reduce_head(const Accumulators& accumulators, int first_of_head) {
    for_each_reduction<P, Over::Head>([&]<int kIndex, Combine>() {
      chains_.template start<kIndex>();
#pragma unroll
      for (int first = first_of_head; first < first_of_head + kHeadValues; first += kAtOnce) {
        Points points;
        evaluate(accumulators, first, points);
        add_summands<kIndex>(first, points);
      }
      heads_[kIndex] = chains_.template finish<kIndex>();
    });
  }

  /// In a row, columns past the edge count as the identity, which changes no bit of a total.
  template <int kIndex>
  STRETTO_DEVICE void add_summands(int first, const Points& points) {
    constexpr abi::Reduction kReduction = P::kReduction[kIndex];
#pragma unroll
    for (int i = 0; i < kAtOnce * P::kSides; i += kOctetValues) {
      const auto summand = [&](int step) {
        const int value = i % kAtOnce + step;
        const bool counts = kReduction.over == Over::Head || column_of(first + value, i / kAtOnce) < columns_;
        return is_used(step) && counts ? points[value].summand[kIndex][i / kAtOnce]
                                       : identity<kReduction.combine>();
      };
      chains_.template add<kIndex>((first * P::kSides + i) / kOctetValues,
                                   {summand(0), summand(1), summand(2), summand(3)});
    }
  }

  STRETTO_DEVICE void store_row_partials() {
    for_each_reduction<P, Over::Row>([&]<int kIndex, Combine>() {
      const float2 totals = chains_.template finish<kIndex>();
      const int half = Fragment::lane() % 4;
      const int row = row_of(0) + kOctet * half;
      if (half < 2 && row < layout_.rows)
        bindings_.partial(kIndex, layout_.first_row + row, layout_.column_tile) =
            half == 0 ? totals.x : totals.y;
    });
  }

  /// A result's rows have room up to a multiple of 16 bytes, as the training GEMM's TMA needs too.
  template <int kIndex>
  STRETTO_DEVICE void store_result(int first, const Points& points) const {
    constexpr DType kDType = P::kResult[kIndex].dtype;
    const abi::Binding& binding = bindings_.result(kIndex);
#pragma unroll
    for (int i = 0; i < kAtOnce * P::kSides; i += 2) {
      if (!is_used(i)) continue;
      const float2 pair = {points[i % kAtOnce].result[kIndex][i / kAtOnce],
                           points[i % kAtOnce + 1].result[kIndex][i / kAtOnce]};
      const int column = column_of(first + i % kAtOnce, i / kAtOnce);
      char* row = static_cast<char*>(binding.data) +
                  (layout_.first_row + row_of(i)) * binding.row_stride * size_of(kDType);
      store_if<kDType>(row_of(i) < layout_.rows && column < columns_, row + column * size_of(kDType), pair);
    }
  }

  /// With a branch the compiler would move each pair's arithmetic behind it, and so do them one by one.
  template <DType kDType>
  static STRETTO_DEVICE void store_if(bool condition, void* address, float2 pair) {
    if constexpr (is_half(kDType)) {
      asm volatile(
          "{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.b32 [%1], %2;\n}" ::"r"(int{condition}),
          "l"(address), "r"(pack<kDType>(pair.x, pair.y)));
    } else {
      asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.v2.f32 [%1], {%2, %3};\n}" ::"r"(
                       int{condition}),
                   "l"(address), "f"(pair.x), "f"(pair.y));
    }
  }

  const Bindings<P>& bindings_;
  const L layout_;
  Chains<P> chains_;
  const int columns_;
  const int warp_;
  float2 heads_[abi::at_least_one(P::kReductions)] = {};
};

}  // namespace stretto::device::narrow
