// A warp group's share of a matrix of 64 rows, and its moves to and from a panel in shared memory.
#pragma once

#include "kernels/recurrent/abi.hpp"
#include "kernels/recurrent/powers.cuh"
#include "kernels/sm90/fragment.cuh"
#include "kernels/sm90/warp_group.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace stretto::device::recurrent {

using namespace abi::recurrent;

constexpr DType kBFloat16 = DType::BFloat16;
/// The side of the blocks that ldmatrix moves, and the K of one wgmma.
constexpr int kBlock = Fragment::kWidth;
constexpr int kPanelBlocks = kPanelSize / kBlock;

STRETTO_DEVICE int lane_index() { return Fragment::lane(); }
STRETTO_DEVICE int warp_in_group() { return static_cast<int>(threadIdx.x / abi::kWarpLanes % kGroupWarps); }
STRETTO_DEVICE unsigned shared_address(const void* pointer) { return cute::cast_smem_ptr_to_uint(pointer); }

/// Where a block's dynamic shared memory begins on Hopper, if it has no other and is in no cluster.
constexpr unsigned kSharedStart = 1024;

/// The block's shared memory, at an address that the compiler knows. Otherwise it would keep the descriptors
/// of wgmma in registers, and spill them. A kernel that uses this must first call `check_shared_start`.
template <class Storage>
STRETTO_DEVICE Storage& shared_storage() {
  return *static_cast<Storage*>(__cvta_shared_to_generic(kSharedStart));
}
STRETTO_DEVICE void check_shared_start() {
  if (shared_address(dynamic_shared_memory()) != kSharedStart) __trap();
}

// A thread holds pairs of adjacent columns. Its even pairs lie in one row, and its odd pairs in another.
STRETTO_DEVICE int row_of(int pair) { return kBlock * warp_in_group() + Fragment::lane_row() + pair % 2 * 8; }
STRETTO_DEVICE int column_of(int pair) { return pair / 2 * 8 + Fragment::lane_column(); }
/// In a block of 8 x 8, how far a thread's row lies below the diagonal at its first column.
STRETTO_DEVICE int diagonal_distance() { return Fragment::lane_row() - Fragment::lane_column(); }
STRETTO_DEVICE bool holds_diagonal() { return diagonal_distance() == 0 || diagonal_distance() == 1; }
STRETTO_DEVICE bool is_first_in_row() { return Fragment::lane_column() == 0; }
STRETTO_DEVICE float sum_over_row(float own) { return combine_lanes<Combine::Sum, 1, 4>(own); }
STRETTO_DEVICE void store_row_sum(float* vector, int half, float own) {
  const float sum = sum_over_row(own);
  if (is_first_in_row()) vector[row_of(half)] = sum;
}

/// The two entries of a vector in shared memory that belong to the columns of a pair.
STRETTO_DEVICE float2 at_columns(const float* vector, int pair) {
  return *reinterpret_cast<const float2*>(vector + column_of(pair));
}

/// A conditional on elements of an array would choose between their addresses, and so move it to local
/// memory.
template <class Value>
STRETTO_DEVICE Value select(bool condition, Value x, Value y) {
  return condition ? x : y;
}
STRETTO_DEVICE float2 select(bool condition, float2 x, float2 y) {
  return {select(condition, x.x, y.x), select(condition, x.y, y.y)};
}

STRETTO_DEVICE float2 times(float2 x, float2 y) { return {x.x * y.x, x.y * y.y}; }
STRETTO_DEVICE float2 times(float2 x, float y) { return {x.x * y, x.y * y}; }
STRETTO_DEVICE float2 plus(float2 x, float2 y) { return {x.x + y.x, x.y + y.y}; }
STRETTO_DEVICE void add_dot(float& sum, float2 x, float2 y) { sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum)); }
STRETTO_DEVICE float2 minus(float2 x, float2 y) { return {x.x - y.x, x.y - y.y}; }
STRETTO_DEVICE unsigned times_in_bfloat16(unsigned pair, unsigned factors) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  return pair;
}

STRETTO_DEVICE float2 power_of_two(float2 exponent) {
  return {power_of_two(exponent.x), power_of_two(exponent.y)};
}
STRETTO_DEVICE float2 sigmoid(float2 x) { return {FastMath::sigmoid(x.x), FastMath::sigmoid(x.y)}; }

/// A stronger decay would cost the later ones of its chunk their precision, and this one leaves only 1e-13.
constexpr float kMinLogDecay = -30;

/// A token's share of G, as a power of two.
STRETTO_DEVICE float exponent_of(float log_decay) {
  return PreciseMath::maximum(log_decay, kMinLogDecay) * kLog2E;
}

/// Whether a block of 16 tokens with this share of G may be decayed from and to its middle, which scales its
/// operands by up to 2 to the 60. That holds for all gates with a lower bound of -5.
STRETTO_DEVICE bool is_mild_decay(float exponent) {
  constexpr float kMaxExponent = 118;
  return fabsf(exponent) <= kMaxExponent;
}

/// A pair of a diagonal block of 8 x 8, whose entry in the thread's row is `value`.
STRETTO_DEVICE float2 on_diagonal(float value) {
  return {select(diagonal_distance() == 0, value, 0.0F), select(diagonal_distance() == 1, value, 0.0F)};
}

/// How many tokens a row comes after both columns of a pair, if each token has an even `kRank` of rows.
template <int kRank>
STRETTO_DEVICE int tokens_between(int row, int pair) {
  return row / kRank - column_of(pair) / kRank;
}

/// Keeps a pair's entries whose columns belong to earlier tokens than their row.
template <int kRank = 1>
STRETTO_DEVICE float2 below_diagonal(float2 values, int pair) {
  const int distance = row_of(pair) - column_of(pair);
  if constexpr (kRank == 1)
    return {select(distance > 0, values.x, 0.0F), select(distance > 1, values.y, 0.0F)};
  return select(tokens_between<kRank>(row_of(pair), pair) > 0, values, {});
}

/// The exponents of E for one pair.
template <class AnyGates>
STRETTO_DEVICE float2 exponents_between(const AnyGates& gates, int pair) {
  const float own = gates.exponent[row_of(pair)];
  return minus({own, own}, at_columns(gates.exponent, pair));
}

template <int kColumns = kPanelSize>
struct Accumulator {
  static constexpr int kPairs = kColumns / 4;

  /// Leaves the values undefined, without the warning that their use would otherwise get.
  STRETTO_DEVICE Accumulator() {}

  STRETTO_DEVICE float2 operator[](int pair) const { return {at[2 * pair], at[2 * pair + 1]}; }

  STRETTO_DEVICE void set(int pair, float2 value) {
    at[2 * pair] = value.x;
    at[2 * pair + 1] = value.y;
  }
  /// Sets each pair to `function(pair)`.
  template <class Function>
  STRETTO_DEVICE void assign(Function function) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) set(pair, function(pair));
  }
  STRETTO_DEVICE void clear() {
    assign([](int) { return float2{}; });
  }
  /// Keeps the compiler from moving accesses across a wait.
  STRETTO_DEVICE void fence() {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) cute::warpgroup_fence_operand(at[i]);
  }

  /// The diagonal's entry in one of the thread's two rows, or zero if another thread of that row holds it.
  STRETTO_DEVICE float own_diagonal(int half) const {
    float2 pair = (*this)[3 * half];
#pragma unroll
    for (int block = 1; block < kPanelBlocks; ++block)
      pair = select(block == warp_in_group(), (*this)[4 * block + 3 * half], pair);
    return select(diagonal_distance() == 0, pair.x, select(diagonal_distance() == 1, pair.y, 0.0F));
  }

  /// Adds a value to the diagonal's entry in each of the thread's rows.
  STRETTO_DEVICE void add_to_diagonal(const float (&values)[2]) {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair % 4 % 3 == 0 && pair / 4 == warp_in_group())
        set(pair, plus((*this)[pair], on_diagonal(values[pair % 2])));
    }
  }

  float at[2 * kPairs];
};

/// 16-bit values in the layout of an accumulator, which is also that of a left operand.
template <int kColumns = kPanelSize, DType kDType = kBFloat16>
struct Operand {
  static constexpr int kPairs = kColumns / 4;
  static constexpr int kBlocks = kColumns / kBlock;

  /// Rounds `function(pair)` for each pair.
  template <class Function>
  static STRETTO_DEVICE Operand of(Function function) {
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float2 value = function(pair);
      operand.at[pair] = pack<kDType>(value.x, value.y);
    }
    return operand;
  }
  static STRETTO_DEVICE Operand rounded(const Accumulator<kColumns>& values) {
    return of([&](int pair) { return values[pair]; });
  }

  STRETTO_DEVICE float2 operator[](int pair) const { return unpack<kDType>(at[pair]); }
  STRETTO_DEVICE void fence() {
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) cute::warpgroup_fence_operand(at[pair]);
  }

  // A warp moves blocks of 16 x 16, from the one at (`row`, `column`) on. By default it takes its own 16 rows
  // of the panels, or when transposing its own 16 columns.
  static STRETTO_DEVICE Operand load(const Panel* panels, int row = warp_in_group(), int column = 0) {
    Operand operand;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      unsigned* to = operand.at + 4 * block;
      asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(address_of(panels, row, column + block))
                   : "memory");
    }
    return operand;
  }
  static STRETTO_DEVICE Operand load_transposed(const Panel* panel, int row = 0,
                                                int column = warp_in_group()) {
    Operand operand;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      unsigned* to = operand.at + 4 * block;
      asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(transposed_address_of(panel, row + block, column))
                   : "memory");
    }
    return operand;
  }
  STRETTO_DEVICE void store(Panel* panels, int row = warp_in_group(), int column = 0) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) store_block(block, address_of(panels, row, column + block));
  }
  /// Each lane brings the address of 16 bytes: of a row's first half, or from the 16th lane on of its second.
  STRETTO_DEVICE void store_block(int block, unsigned address) const {
    const unsigned* from = at + 4 * block;
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
  STRETTO_DEVICE void store_transposed(Panel* panel, int row = 0) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const unsigned* from = at + 4 * block;
      asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       transposed_address_of(panel, row + block, warp_in_group())),
                   "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                   : "memory");
    }
  }

  unsigned at[kPairs];

 private:
  static constexpr int kBlockRowBytes = kBlock * abi::kSwizzleBytes;

  /// The swizzled offset of the `run`-th 16 bytes of a row.
  static STRETTO_DEVICE unsigned offset_of(unsigned row, unsigned run) {
    return row * abi::kSwizzleBytes + (run ^ row % 8) * 16;
  }
  static STRETTO_DEVICE unsigned address_of(const Panel* panels, unsigned row, unsigned column) {
    const unsigned lane = lane_index();
    const unsigned first = shared_address(panels) + offset_of(lane % 16, lane / 16) + row * kBlockRowBytes;
    return (first ^ column % kPanelBlocks * 2 * kBlock) + column / kPanelBlocks * kPanelBytes;
  }
  static STRETTO_DEVICE unsigned transposed_address_of(const Panel* panel, unsigned row, unsigned column) {
    const unsigned lane = lane_index();
    return shared_address(panel) + offset_of(lane / 16 * 8 + lane % 8, 2 * column + lane / 8 % 2) +
           row * kBlockRowBytes;
  }
};

template <class Matrix>
STRETTO_DEVICE Operand<> with_columns_scaled(const Matrix& matrix, const float* factors) {
  return Operand<>::of([&](int pair) { return times(matrix[pair], at_columns(factors, pair)); });
}
STRETTO_DEVICE void scale_columns(Accumulator<>& matrix, const float* factors) {
  matrix.assign([&](int pair) { return times(matrix[pair], at_columns(factors, pair)); });
}

/// One warp's matrix of 16 x 16.
using Block = Operand<kBlock>;
using BlockSum = Accumulator<kBlock>;

/// A warp's rows of a matrix that is needed only up to its diagonal.
struct Triangle {
  static constexpr int kEarlierColumns = kPanelSize - kBlock;
  static constexpr int kEarlierPairs = kEarlierColumns / 4;

  static STRETTO_DEVICE Triangle of(const Accumulator<>& matrix) {
    Triangle triangle;
    triangle.earlier.assign([&](int pair) { return matrix[pair]; });
    triangle.own.assign([&](int pair) {
      float2 found = matrix[pair];
#pragma unroll
      for (int block = 1; block < kPanelBlocks; ++block)
        found = select(block == warp_in_group(), matrix[4 * block + pair], found);
      return found;
    });
    return triangle;
  }

  /// The diagonal's entry in one of the thread's rows, if the thread `holds_diagonal`.
  STRETTO_DEVICE float diagonal(int half) const {
    return select(diagonal_distance() == 0, own[3 * half].x, own[3 * half].y);
  }

  Accumulator<kEarlierColumns> earlier;  // Only the blocks before the warp's own count.
  BlockSum own;                          // The block on the diagonal.
};

/// A pair of the block on the diagonal, with `value` on that diagonal and zeros above it.
STRETTO_DEVICE float2 with_diagonal(float2 values, int pair, float value = 0) {
  if (pair % 3 != 0) return pair == 1 ? values : float2{};
  const float2 rest = on_diagonal(value);
  return {select(diagonal_distance() > 0, values.x, rest.x),
          select(diagonal_distance() > 1, values.y, rest.y)};
}

/// Adds up each column over the warp's rows. Returns the columns from twice the lane's index on.
STRETTO_DEVICE float2 sum_over_columns(float2 (&own)[kPanelSize / 8]) {
#pragma unroll
  for (int kept = kPanelSize / 16; kept > 0; kept /= 2) {
    const bool is_upper = (lane_index() & 4 * kept) != 0;
#pragma unroll
    for (int i = 0; i < kPanelSize / 16; ++i) {
      if (i >= kept) continue;
      const float2 sent = select(is_upper, own[i], own[i + kept]);
      own[i] = plus(select(is_upper, own[i + kept], own[i]), {__shfl_xor_sync(kAllLanes, sent.x, 4 * kept),
                                                              __shfl_xor_sync(kAllLanes, sent.y, 4 * kept)});
    }
  }
  return own[0];
}

}  // namespace stretto::device::recurrent
