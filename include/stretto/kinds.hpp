// The enumerations that host and device code share. NVRTC compiles this file, so it includes nothing.
#pragma once

namespace stretto {

/// The last three are formats: codes that mean something only with their blocks' scales. See
/// docs/low-precision.md.
enum class DType : unsigned char { Float32, BFloat16, Float16, Int32, Int64, Bool, Fp8, MxFp8, NvFp4 };

/// In bytes. Two codes of NvFp4 share theirs.
constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::Int64: return 8;
    case DType::Float32:
    case DType::Int32: return 4;
    case DType::BFloat16:
    case DType::Float16: return 2;
    case DType::Bool:
    case DType::Fp8:
    case DType::MxFp8:
    case DType::NvFp4: return 1;
  }
  return 0;
}

constexpr long long bytes_of(DType dtype, long long elements) {
  return dtype == DType::NvFp4 ? (elements + 1) / 2 : elements * size_of(dtype);
}

constexpr bool is_quantized(DType dtype) { return dtype >= DType::Fp8; }
constexpr bool is_half(DType dtype) { return dtype == DType::BFloat16 || dtype == DType::Float16; }
constexpr bool is_floating(DType dtype) { return dtype == DType::Float32 || is_half(dtype); }

/// How many values something holds in a problem of M rows and N columns: 1, M, N or M x N.
enum class Extent : unsigned char { Number = 0, PerRow = 1, PerColumn = 2, Tile = 3 };

/// The extent that both sides broadcast to.
constexpr Extent operator|(Extent left, Extent right) {
  return static_cast<Extent>(static_cast<int>(left) | static_cast<int>(right));
}
constexpr bool has_rows(Extent extent) { return extent == Extent::PerRow || extent == Extent::Tile; }
constexpr bool has_columns(Extent extent) { return extent == Extent::PerColumn || extent == Extent::Tile; }

/// What a reduction gathers: a row's columns, a column's rows, or the columns of one head of a row.
enum class Over : unsigned char { Row, Column, Head };

enum class Combine : unsigned char { Sum, Max, Min };

/// How a result reaches memory. `IfNonZero` leaves the old value in place otherwise, as a flag needs.
enum class Store : unsigned char { Overwrite, Add, IfNonZero };

}  // namespace stretto
