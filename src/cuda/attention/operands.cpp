#include "cuda/attention/operands.hpp"

#include "cuda/tensor_map.hpp"
#include "kernels/attention/abi.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda::attention {
namespace {

constexpr int kAlignment = 16;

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
         fits(view.batch_stride) && fits(view.head_stride) && fits(view.row_stride) &&
         view.row_stride < kMaxSequencePitch / bytes;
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

}  // namespace stretto::cuda::attention
