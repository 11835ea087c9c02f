#include "cuda/tensor_map.hpp"

#include <array>
#include <bit>

#include "cuda/bindings.hpp"
#include "cuda/driver.hpp"

namespace stretto::cuda {
namespace {

CUtensorMapDataType type_of(DType dtype) {
  if (dtype == DType::Fp8) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (dtype == DType::Float32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  return dtype == DType::BFloat16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
}

}  // namespace

abi::TensorMap tensor_map(const Matrix& matrix, int box_rows, int box_columns, std::optional<Stacked> stack) {
  const auto wide = [](int64_t size) { return static_cast<cuuint64_t>(size); };
  const std::array sizes = {wide(matrix.columns), wide(matrix.rows), wide(stack ? stack->count : 1)};
  const std::array pitches = {wide(aligned_pitch(matrix).value()),
                              wide(stack ? stack->stride * size_of(matrix.dtype) : 0)};
  const std::array<cuuint32_t, 3> box = {static_cast<cuuint32_t>(box_columns),
                                         static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  if (box_columns * size_of(matrix.dtype) == 128) swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  if (box_columns * size_of(matrix.dtype) == 64) swizzle = CU_TENSOR_MAP_SWIZZLE_64B;
  if (box_columns * size_of(matrix.dtype) == 32) swizzle = CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  expect(driver().cuTensorMapEncodeTiled(
             &map, type_of(matrix.dtype), stack ? 3 : 2, matrix.data, sizes.data(), pitches.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
         "describe a matrix to TMA");
  return std::bit_cast<abi::TensorMap>(map);
}

}  // namespace stretto::cuda
