#include "cuda/tensor_map.hpp"

#include <array>
#include <bit>
#include <span>

#include "cuda/bindings.hpp"
#include "cuda/driver.hpp"

namespace stretto::cuda {
namespace {

CUtensorMapDataType type_of(DType dtype) {
  if (dtype == DType::Fp8) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (dtype == DType::Float32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  return dtype == DType::BFloat16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
}

abi::TensorMap encode(const Tensor& tensor, std::span<const MapAxis> outer, int box_rows) {
  constexpr int kBoxBytes = 128;
  return tensor_map(tensor.data, tensor.dtype, tensor.sizes[3], outer, box_rows,
                    kBoxBytes / size_of(tensor.dtype));
}

/// The stride of an axis of one element may be anything.
MapAxis axis_of(const Tensor& tensor, int index) {
  const int64_t size = tensor.sizes.at(index);
  return {size, size > 1 ? tensor.strides.at(index) * size_of(tensor.dtype) : 0};
}

}  // namespace

abi::TensorMap tensor_map(void* data, DType dtype, int64_t columns, std::span<const MapAxis> outer,
                          int box_rows, int box_columns) {
  constexpr size_t kMaxAxes = 5;
  std::array<cuuint64_t, kMaxAxes> sizes = {static_cast<cuuint64_t>(columns)};
  std::array<cuuint64_t, kMaxAxes - 1> pitches = {};
  std::array<cuuint32_t, kMaxAxes> box = {static_cast<cuuint32_t>(box_columns)};
  for (size_t axis = 0; axis < outer.size(); ++axis) {
    sizes.at(axis + 1) = outer[axis].size;
    pitches.at(axis) = outer[axis].pitch;
    box.at(axis + 1) = axis == 0 ? box_rows : outer[axis].box;
  }
  const std::array<cuuint32_t, kMaxAxes> steps = {1, 1, 1, 1, 1};
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  if (box_columns * size_of(dtype) == 128) swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  if (box_columns * size_of(dtype) == 64) swizzle = CU_TENSOR_MAP_SWIZZLE_64B;
  if (box_columns * size_of(dtype) == 32) swizzle = CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  expect(driver().cuTensorMapEncodeTiled(
             &map, type_of(dtype), outer.size() + 1, data, sizes.data(), pitches.data(), box.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
         "describe an operand to TMA");
  return std::bit_cast<abi::TensorMap>(map);
}

abi::TensorMap tensor_map(const Matrix& matrix, int box_rows, int box_columns, std::optional<Stacked> stack) {
  const std::array outer = {MapAxis{matrix.rows, aligned_pitch(matrix).value()},
                            stack ? MapAxis{stack->count, stack->stride * size_of(matrix.dtype)} : MapAxis{}};
  return tensor_map(matrix.data, matrix.dtype, matrix.columns, std::span(outer).first(stack ? 2 : 1),
                    box_rows, box_columns);
}

abi::TensorMap heads_map(const Tensor& tensor, int box_rows) {
  return encode(tensor, std::array{axis_of(tensor, 2), axis_of(tensor, 1), axis_of(tensor, 0)}, box_rows);
}

abi::TensorMap sequence_map(const Tensor& tensor, int box_rows, bool is_packed) {
  const MapAxis rows = axis_of(tensor, 2);
  std::array outer = {rows, axis_of(tensor, 1), axis_of(tensor, 0), MapAxis{abi::kPackedRows + 1, 0}};
  if (is_packed) {
    outer[0].size = abi::kPackedRows;
    outer[2] = {rows.size + 1, rows.pitch};
    // kMaxSequencePitch times kPackedRows is 2 to the 64, so this axis subtracts. Moving the map's address
    // before the tensor would not do, since a box that is wholly clipped can fault if that address does not
    // exist.
    outer[3].pitch = kMaxSequencePitch - rows.pitch;
  }
  return encode(tensor, outer, box_rows);
}

}  // namespace stretto::cuda
