// The operands of the narrow GEMM's epilogue. A warp copies them to shared memory during the mainloop.
#pragma once

#include "kernels/common/elements.cuh"
#include "kernels/narrow/layout.cuh"
#include "kernels/sm90/fragment.cuh"

namespace stretto::device::narrow {

/// Starts copying `bytes` of an aligned run of `kRun` bytes to shared memory, and fills the rest with zeros.
template <int kRun>
STRETTO_DEVICE void start_copy(void* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
               "l"(from), "n"(kRun), "r"(bytes)
               : "memory");
}

STRETTO_DEVICE void wait_for_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// A place counts the block's columns by side and position. Rows that do not exist hold anything.
template <class P>
class Operands {
  using L = Layout<P>;

 public:
  static STRETTO_DEVICE void load_all(const Bindings<P>& bindings, const Shape& shape) {
    const L layout(shape);
    for_each<P::kOperands>([&]<int kIndex>() {
      if constexpr (P::kOperand[kIndex].extent == Extent::Tile)
        start_tile<kIndex>(bindings.operand(kIndex), layout, shape.columns);
    });
    for_each<P::kOperands>([&]<int kIndex>() {
      if constexpr (P::kOperand[kIndex].extent != Extent::Tile && !P::kOperand[kIndex].immediate)
        load_vector<kIndex>(bindings.operand(kIndex), layout, shape.columns);
    });
    wait_for_own_copies();
    operands_ready().arrive();
  }

  /// The values at an even place and the next, in a row that counts from the block's first.
  template <int kIndex>
  static STRETTO_DEVICE float2 pair(const Bindings<P>& bindings, int row, int place) {
    constexpr abi::Access kAccess = P::kOperand[kIndex];
    const auto* floats = reinterpret_cast<const float*>(memory<kIndex>());
    if constexpr (kAccess.immediate) {
      return {bindings.operand(kIndex).number, bindings.operand(kIndex).number};
    } else if constexpr (!has_columns(kAccess.extent)) {
      return {floats[row], floats[row]};
    } else if constexpr (kAccess.extent == Extent::PerColumn) {
      return *reinterpret_cast<const float2*>(floats + place);
    } else if constexpr (is_half(kAccess.dtype)) {
      return unpack<kAccess.dtype>(
          *reinterpret_cast<const unsigned*>(memory<kIndex>() + 2 * (row * kPitch + place)));
    } else {
      return *reinterpret_cast<const float2*>(floats + row * kPitch + place);
    }
  }

 private:
  static constexpr Config kConfig = P::kNarrow;
  static constexpr int kPlaces = P::kSides * kConfig.positions;
  static constexpr int kPitch = kConfig.tile_pitch();

  static constexpr int offset_of(int index) {
    int offset = Config::operands_offset();
    for (int i = 0; i < index; ++i) offset += kConfig.bytes_of(P::kOperand[i]);
    return offset;
  }
  template <int kIndex>
  static STRETTO_DEVICE char* memory() {
    constexpr int kOffset = offset_of(kIndex);
    return dynamic_shared_memory() + kOffset;
  }

  static STRETTO_DEVICE int column_at(const L& layout, int place) {
    return layout.column_of(place % kConfig.positions, place / kConfig.positions);
  }

  template <int kIndex>
  static STRETTO_DEVICE long long offset_in(const abi::Binding& binding, int row, int column) {
    constexpr abi::Access kAccess = P::kOperand[kIndex];
    if constexpr (kAccess.repeats_rows) row = repeated_row(binding, row);
    if constexpr (kAccess.repeats_columns) column = repeated_column(binding, column);
    return (has_rows(kAccess.extent) ? row * binding.row_stride : 0) +
           (has_columns(kAccess.extent) ? column * binding.column_stride : 0);
  }

  /// A tile's rows are aligned to 16 bytes, as the training GEMM's TMA needs too.
  template <int kIndex>
  static STRETTO_DEVICE void start_tile(const abi::Binding& binding, const L& layout, int columns) {
    constexpr int kSize = size_of(P::kOperand[kIndex].dtype);
    constexpr int kRun = 16 / kSize;
#pragma unroll 1
    for (int first = Fragment::lane() * kRun; first < layout.rows * kPlaces;
         first += abi::kWarpLanes * kRun) {
      const int row = first / kPlaces;
      const int column = column_at(layout, first % kPlaces);
      const int count = max(min(columns - column, kRun), 0);
      const long long offset = count > 0 ? offset_in<kIndex>(binding, layout.first_row + row, column) : 0;
      start_copy<16>(memory<kIndex>() + (row * kPitch + first % kPlaces) * kSize,
                     static_cast<const char*>(binding.data) + offset * kSize, count * kSize);
    }
  }

  /// A number is stored for each row. Places past the edge read the last valid value.
  template <int kIndex>
  static STRETTO_DEVICE void load_vector(const abi::Binding& binding, const L& layout, int columns) {
    constexpr abi::Access kAccess = P::kOperand[kIndex];
    constexpr int kCount = kAccess.extent == Extent::PerColumn ? kPlaces : kConfig.rows;
    float values[abi::ceil_div(kCount, abi::kWarpLanes)];
#pragma unroll
    for (int first = 0; first < kCount; first += abi::kWarpLanes) {
      const int index = first + Fragment::lane();
      values[first / abi::kWarpLanes] = load<kAccess.dtype>(
          binding.data, offset_in<kIndex>(binding, layout.first_row + min(index, layout.rows - 1),
                                          min(column_at(layout, min(index, kPlaces - 1)), columns - 1)));
    }
#pragma unroll
    for (int first = 0; first < kCount; first += abi::kWarpLanes) {
      if (first + Fragment::lane() < kCount)
        reinterpret_cast<float*>(memory<kIndex>())[first + Fragment::lane()] =
            values[first / abi::kWarpLanes];
    }
  }
};

}  // namespace stretto::device::narrow
