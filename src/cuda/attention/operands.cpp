#include "cuda/attention/operands.hpp"

#include <bit>

#include "kernels/attention/abi.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda::attention {
namespace {

constexpr int kAlignment = 16;
constexpr int kElementBytes = 2;

/// Where `from` has more heads than `to`, adjacent ones are summed.
void copy(Launcher& launcher, const Tensor& from, const Tensor& to) {
  static const KernelSource source = small_kernel("copy", "side_passes", "CopyParams", "copy_tensor");
  const auto size = [&](int axis) { return static_cast<int>(to.sizes.at(axis)); };
  const int parts = static_cast<int>(from.sizes[1] / to.sizes[1]);
  const int64_t runs = to.elements() / kCopiedColumns;
  launcher.launch(
      source, parts > 1 ? "sums the parts of dK or dV" : "for rows that are not contiguous and aligned",
      {ceil_div(runs, kGeneralThreads)},
      CopyParams{detail::view_of(from), detail::view_of(to), size(1), size(2), size(3), runs, parts});
}

}  // namespace

bool has_aligned_rows(const Tensor& tensor) {
  const int bytes = size_of(tensor.dtype);
  const int64_t max_stride = (int64_t{1} << 40) / bytes;  // TMA's limit.
  const View view = detail::view_of(tensor);
  const auto fits = [&](int64_t stride) {
    return stride >= 0 && stride < max_stride && stride * bytes % kAlignment == 0;
  };
  return reinterpret_cast<uintptr_t>(view.data) % kAlignment == 0 && view.column_stride == 1 &&
         fits(view.batch_stride) && fits(view.head_stride) && fits(view.row_stride);
}

AlignedTensor AlignedTensor::copy_of(Launcher& launcher, const Tensor& tensor) {
  AlignedTensor aligned = in_place_of(launcher, tensor, tensor);
  if (aligned.target_) copy(launcher, tensor, aligned.tensor_);
  return aligned;
}

AlignedTensor AlignedTensor::in_place_of(Launcher& launcher, const std::optional<Tensor>& target,
                                         const Tensor& like, int parts) {
  AlignedTensor aligned;
  if (parts == 1 && target && has_aligned_rows(*target)) {
    aligned.tensor_ = *target;
    return aligned;
  }
  const auto& [batch, heads, rows, columns] = like.sizes;
  const detail::Buffer buffer = launcher.allocate(like.dtype, batch * heads * parts * rows, columns);
  aligned.tensor_ = Tensor::contiguous(buffer.data, like.dtype, {batch, heads * parts, rows, columns});
  aligned.scratch_ = buffer.owner;
  aligned.target_ = target;
  return aligned;
}

void AlignedTensor::write_back(Launcher& launcher) const {
  if (target_) copy(launcher, tensor_, *target_);
}

abi::TensorMap AlignedTensor::map(int box_rows, bool is_packed) const {
  const auto wide = [](int64_t size) { return static_cast<cuuint64_t>(size); };
  const auto& [batch, heads, rows, columns] = tensor_.sizes;
  const View strides = view();
  const std::array sizes = {wide(columns), wide(rows), wide(heads), wide(is_packed ? rows + 1 : batch)};
  const std::array pitches = {wide(strides.row_stride * kElementBytes),
                              wide(strides.head_stride * kElementBytes),
                              wide((is_packed ? strides.row_stride : strides.batch_stride) * kElementBytes)};
  // A packed sequence's two coordinates add up to its row plus the whole length, which this takes off again.
  void* base = static_cast<char*>(tensor_.data) - (is_packed ? rows * strides.row_stride * kElementBytes : 0);
  const std::array<cuuint32_t, 4> box = {kPanelColumns, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUtensorMapDataType type =
      tensor_.dtype == DType::BFloat16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  CUtensorMap map;
  expect(driver().cuTensorMapEncodeTiled(&map, type, sizes.size(), base, sizes.data(), pitches.data(),
                                         box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                         CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
         "describe an operand of attention to TMA");
  return std::bit_cast<abi::TensorMap>(map);
}

}  // namespace stretto::cuda::attention
