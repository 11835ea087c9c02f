// What both passes do to a warp group's registers: masking, rounding, and moving them to and from memory.
#pragma once

#include "kernels/attention/mod.cuh"
#include "kernels/attention/products.cuh"

namespace stretto::device::attention {

/// The hardware's tanh has 11 bits, three more than the operands.
STRETTO_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

/// Replaces scores by tanh(score * `factor`).
template <int kColumns>
STRETTO_DEVICE void cap_scores(Accumulator<kColumns>& scores, float factor) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) scores.at[i] = fast_tanh(scores.at[i] * factor);
}

/// What turns a dot product, or with a soft cap its tanh, into a score.
template <bool kHasSoftcap>
STRETTO_DEVICE float score_scale(const Problem& problem) {
  return kHasSoftcap ? problem.softcap : problem.scale;
}

/// What turns that into an exponent of two instead.
template <bool kHasSoftcap>
STRETTO_DEVICE float exponent_scale(const Problem& problem) {
  return __fmul_rn(score_scale<kHasSoftcap>(problem), kLog2E);
}

/// One bit for each of the thread's columns that lie in `visible`.
template <int kColumns>
STRETTO_DEVICE unsigned own_columns_in(Interval visible) {
  static_assert(Accumulator<kColumns>::kOwnColumns <= 32, "a row's mask must fit one register");
  // They come in pairs, eight apart.
  const auto bits_before = [](int end) {
    const unsigned distance = max(end - Accumulator<kColumns>::column_of(0), 0);
    return __funnelshift_lc(~0U, 0U, distance / 8 * 2 + ::min(distance % 8, 2U));
  };
  return bits_before(visible.last + 1) & ~bits_before(visible.first);
}

/// Such bits for both of the thread's rows, from the cell of a `mask_mod`.
STRETTO_DEVICE uint2 own_columns_in(const MaskCells& cells, int slot) {
  const unsigned whole = slot == SequenceCells::kFull ? ~0U : 0U;
  uint2 bits{whole, whole};
  const uint2* own =
      reinterpret_cast<const uint2*>(cells.bits) + abi::Index{slot} * kCellThreads + thread_in_group();
  // A branch would cost the loop around it its uniform registers.
  asm volatile("{\n.reg .pred p;\nsetp.ge.s32 p, %2, 0;\n@p ld.global.nc.v2.u32 {%0, %1}, [%3];\n}"
               : "+r"(bits.x), "+r"(bits.y)
               : "r"(slot), "l"(own));
  return bits;
}

/// Sets the scores of one of the thread's rows to minus infinity, except in the columns of `bits`.
template <int kColumns>
STRETTO_DEVICE void mask_row(Accumulator<kColumns>& scores, int row, unsigned bits) {
#pragma unroll
  for (int column = 0; column < Accumulator<kColumns>::kOwnColumns; ++column) {
    if ((bits >> column & 1) == 0) scores(row, column) = -infinity();
  }
}

/// An accumulator's layout is that of a left operand, so rounding it moves nothing between threads.
template <DType kDType, int kColumns>
STRETTO_DEVICE void round_to_operand(const Accumulator<kColumns>& values, Operand<kColumns>& operand) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) operand.at[i] = pack<kDType>(values.at[2 * i], values.at[2 * i + 1]);
  operand.fence();
}

STRETTO_DEVICE void store_matrices(unsigned address, const unsigned* pairs) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

template <int kRows, int kColumns>
STRETTO_DEVICE void store_operand(const Operand<kColumns>& operand, Tile<kRows, kColumns>& tile,
                                  int first_row) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kWgmmaK)
    store_matrices(tile.matrix_address(first_row, column), operand.at + column / 4);
}

template <int kColumns, class T>
STRETTO_DEVICE void load_operand(Operand<kColumns>& operand, const T& tile, int first_row) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kWgmmaK) {
    unsigned* pairs = operand.at + column / 4;
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(tile.matrix_address(first_row, column))
                 : "memory");
  }
}

/// A warp's part of a buffer that holds an accumulator in the order of its registers.
template <int kColumns>
STRETTO_DEVICE float4* part_of_warp(float4* buffer) {
  return buffer + thread_in_group() / abi::kWarpLanes * (kColumns / 8 * abi::kWarpLanes);
}

template <int kColumns>
STRETTO_DEVICE void store_registers(const Accumulator<kColumns>& values, float4* buffer) {
  float4* own = part_of_warp<kColumns>(buffer) + lane_index();
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4)
    own[i / 4 * abi::kWarpLanes] = {values.at[i], values.at[i + 1], values.at[i + 2], values.at[i + 3]};
}

template <int kColumns>
STRETTO_DEVICE Accumulator<kColumns> load_registers(float4* buffer) {
  const float4* own = part_of_warp<kColumns>(buffer) + lane_index();
  Accumulator<kColumns> values;
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += 4) {
    const float4 loaded = own[i / 4 * abi::kWarpLanes];
    values.at[i] = loaded.x;
    values.at[i + 1] = loaded.y;
    values.at[i + 2] = loaded.z;
    values.at[i + 3] = loaded.w;
  }
  return values;
}

// Predicated stores to global memory. A branch would cost the loop around it its uniform registers.
STRETTO_DEVICE void store_if(bool condition, void* address, float x) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.f32 [%1], %2;\n}" ::"r"(int{condition}),
               "l"(address), "f"(x));
}
STRETTO_DEVICE void store_if(bool condition, void* address, float x, float y) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.v2.f32 [%1], {%2, %3};\n}" ::"r"(int{condition}),
      "l"(address), "f"(x), "f"(y));
}
STRETTO_DEVICE void store_if(bool condition, void* address, uint4 x) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(
          int{condition}),
      "l"(address), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

/// Where 64 rows of 16-bit results go, and how many of those rows and of their columns exist.
struct Destination {
  char* data;
  int rows;
  int columns;

  static STRETTO_DEVICE Destination in(const View& view, int batch, int head, int row, int column, int rows,
                                       int columns) {
    return {static_cast<char*>(view.data) + 2 * view.offset(batch, head, row, column), rows, columns};
  }
};

/// Rounds `value(row, column)` for each of the thread's elements, and stores it in global memory. `staging`
/// is `kStagingBytes` of the warp's own, through which each thread comes to hold 16 adjacent bytes.
template <DType kDType, int kColumns, class Value>
STRETTO_DEVICE void store_rows(Destination to, abi::Index row_stride, char* staging, Value value) {
  const unsigned lane = lane_index();
  const unsigned write_address = shared_address(staging) + 2 * StagingLayout{}(lane % 8, lane / 8);
  const auto* read_address =
      reinterpret_cast<const uint4*>(staging + 2 * StagingLayout{}(lane / 4, lane % 4));
  const int first_column = static_cast<int>(lane % 4 * 8);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int tile_row = Accumulator<kColumns>::row_of(row);
    char* address = to.data + 2 * (tile_row * row_stride + first_column);
    const int columns = tile_row < to.rows ? to.columns - first_column : 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      unsigned pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack<kDType>(value(row, column / 4 + 2 * i), value(row, column / 4 + 2 * i + 1));
      store_matrices(write_address, pairs);
      __syncwarp();
      const uint4 run = *read_address;
      __syncwarp();
      store_if(column < columns, address + 2 * column, run);
    }
  }
}

}  // namespace stretto::device::attention
