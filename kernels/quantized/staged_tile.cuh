// Encodes a square of 16-bit values in shared memory as E4M3, along its rows or down its columns.
//
// Eight warps take 16 lines each. Four lanes share a line, and each holds a stretch of 16 values from either
// half of it. The transposing load picks its rows so that columns arrive in just that form.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "kernels/math.cuh"
#include "kernels/quantized/coding.hpp"

namespace stretto::device {

template <DType kDType>
class StagedTile {
 public:
  static constexpr int kSize = abi::kEncodedTile;
  static constexpr int kChunkBytes = 16;
  static constexpr int kChunkValues = kChunkBytes / size_of(kDType);
  static constexpr int kBytes = kSize * kSize * size_of(kDType);

  /// `warp` is this one's number among the eight.
  STRETTO_DEVICE StagedTile(char* memory, int warp) : memory_(memory), warp_(warp) {}

  /// The swizzle spreads over all banks both eight adjacent rows, and pairs of rows that lie 16 apart.
  [[nodiscard]] STRETTO_DEVICE uint4& chunk(unsigned row, unsigned index) const {
    const unsigned swizzle = (row ^ row / 16 * 2) % 8;
    return reinterpret_cast<uint4*>(memory_)[row * (kSize / kChunkValues) + (index ^ swizzle)];
  }

  /// Of both halves of both pairs. The signs mean nothing, and a NaN stays.
  static STRETTO_DEVICE unsigned larger_pair(unsigned left, unsigned right) {
    unsigned larger;
    if constexpr (kDType == DType::BFloat16) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(left), "r"(right));
    } else {
      asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(left), "r"(right));
    }
    return larger;
  }
  static STRETTO_DEVICE unsigned larger_magnitude(unsigned pair) {
    const float2 both = unpack<kDType>(pair);
    return max(abi::magnitude_of(both.x), abi::magnitude_of(both.y));
  }

  /// Each line has scales of its own.
  template <DType kFormat, bool kDown>
  STRETTO_DEVICE void encode_lines(const abi::Lines& to, abi::Place corner) const {
    encode<kFormat, kDown, 1>(to, corner, [](const Stretch(&line)[2], int half) {
      unsigned pair = largest_pair(line[half]);
      if constexpr (kFormat == DType::Fp8) pair = larger_pair(pair, largest_pair(line[1 - half]));
      unsigned largest = larger_magnitude(pair);
#pragma unroll
      for (int bit = 1; bit < (kFormat == DType::Fp8 ? 4 : 2); bit *= 2)
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
      return largest;
    });
  }

  /// Blocks are square. `largest_at(row, column)` gives the largest magnitude of the one around that place.
  template <DType kFormat, bool kDown, class Largest>
  STRETTO_DEVICE void encode_squares(const abi::Lines& to, abi::Place corner,
                                     const Largest& largest_at) const {
    encode<kFormat, kDown, abi::block_of(kFormat)>(to, corner, [&](const Stretch(&)[2], int half) {
      const int line = warp_ * abi::kWarpRows;
      return kDown ? largest_at(start_of(half), line) : largest_at(line, start_of(half));
    });
  }

 private:
  static constexpr int kStretchValues = 16;
  using Stretch = unsigned[kStretchValues / 2];

  static STRETTO_DEVICE unsigned lane() { return threadIdx.x % abi::kWarpLanes; }
  static STRETTO_DEVICE int start_of(int half) { return half * (kSize / 2) + lane() % 4 * kStretchValues; }

  static STRETTO_DEVICE unsigned largest_pair(const Stretch& pairs) {
    unsigned largest = pairs[0];
#pragma unroll
    for (int i = 1; i < kStretchValues / 2; ++i) largest = larger_pair(largest, pairs[i]);
    return largest;
  }

  /// Eight lines from `first_line` on, one for every four lanes.
  template <bool kDown>
  STRETTO_DEVICE void read(unsigned first_line, int half, Stretch& pairs) const {
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      unsigned* four = pairs + 4 * part;
      if constexpr (kDown) {
        const unsigned row = half * (kSize / 2) + lane() % 8 / 2 * kStretchValues + part * kChunkValues +
                             lane() / 8 * 2 + lane() % 2;
        cute::SM75_U16x8_LDSM_T::copy(
            reinterpret_cast<const cute::uint128_t&>(chunk(row, first_line / kChunkValues)), four[0], four[1],
            four[2], four[3]);
      } else {
        const uint4 loaded = chunk(first_line + lane() / 4, start_of(half) / kChunkValues + part);
        four[0] = loaded.x;
        four[1] = loaded.y;
        four[2] = loaded.z;
        four[3] = loaded.w;
      }
    }
  }

  static STRETTO_DEVICE float2 scaled(unsigned pair, float power_of_two) {
    if constexpr (kDType == DType::BFloat16) {
      // It has the range of fp32, so one instruction scales both, exactly.
      const unsigned twice = __byte_perm(abi::bits_of(power_of_two), 0, 0x3232);
      asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(twice));
      return unpack<kDType>(pair);
    } else {
      const float2 both = unpack<kDType>(pair);
      return {both.x * power_of_two, both.y * power_of_two};
    }
  }

  static STRETTO_DEVICE unsigned four_codes(unsigned first_pair, unsigned second_pair, float factor) {
    const float2 first = scaled(first_pair, factor);
    const float2 second = scaled(second_pair, factor);
    unsigned codes;
    asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
        : "=r"(codes)
        : "f"(first.x), "f"(first.y), "f"(second.x), "f"(second.y));
    return codes;
  }

  template <DType kFormat, bool kDown, int kLinesInBlock, class Largest>
  STRETTO_DEVICE void encode(const abi::Lines& to, abi::Place corner, const Largest& largest_of) const {
    constexpr int kBlock = abi::block_of(kFormat);
#pragma unroll 1
    for (int eight = 0; eight < abi::kWarpRows; eight += 8) {
      const unsigned first = warp_ * abi::kWarpRows + eight;
      Stretch values[2];
      read<kDown>(first, 0, values[0]);
      read<kDown>(first, 1, values[1]);
      const unsigned line = (kDown ? corner.column : corner.row) + first + lane() / 4;
      unsigned char* codes = to.codes + corner.matrix * to.matrix_stride + line * to.pitch;
      unsigned scale = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool starts_block = half == 0 || kBlock < kSize;
        if (starts_block) scale = abi::e8m0_for(largest_of(values, half));
        const float factor = abi::inverse_of_e8m0(scale);
        const Stretch& pairs = values[half];
        const uint4 encoded = {four_codes(pairs[0], pairs[1], factor), four_codes(pairs[2], pairs[3], factor),
                               four_codes(pairs[4], pairs[5], factor),
                               four_codes(pairs[6], pairs[7], factor)};
        const unsigned start = (kDown ? corner.row : corner.column) + start_of(half);
        if (line >= to.count || start >= to.length) continue;
        *reinterpret_cast<uint4*>(codes + start) = encoded;
        if (!starts_block || start_of(half) % kBlock != 0 || line % kLinesInBlock != 0) continue;
        const long long place = corner.matrix * to.scale_matrix_stride +
                                start / kBlock * to.scale_block_stride +
                                static_cast<long long>(line / kLinesInBlock) * to.scale_line_stride;
        if constexpr (kFormat == DType::Fp8) {
          static_cast<float*>(to.scales)[place] = abi::from_e8m0(scale);
        } else {
          static_cast<unsigned char*>(to.scales)[place] = scale;
        }
      }
    }
  }

  char* memory_;
  unsigned warp_;
};

}  // namespace stretto::device
