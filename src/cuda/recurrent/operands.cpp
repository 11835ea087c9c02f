#include "cuda/recurrent/operands.hpp"

#include <bit>

#include "kernels/recurrent/abi.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda::recurrent {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.

constexpr int kElementBytes = size_of(DType::BFloat16);

/// In bytes. Its product with kPackedRows is 2 to the 64.
constexpr int64_t kWrappingPitch = (int64_t{1} << 62) / (kPackedRows / 4);

DType dtype_of(Form form) { return form == Form::Rows ? DType::BFloat16 : DType::Float32; }

bool has_form(const Tensor& tensor, Form form) {
  constexpr int kAlignment = 16;
  constexpr int64_t kMaxStride = kWrappingPitch / kElementBytes;
  if (tensor.dtype != dtype_of(form)) return false;
  const abi::View view = detail::view_of(tensor);
  const auto fits = [&](int64_t stride) {
    return stride >= 0 && stride < kMaxStride && stride * size_of(tensor.dtype) % kAlignment == 0;
  };
  return form == Form::Floats ||
         (reinterpret_cast<uintptr_t>(view.data) % kAlignment == 0 && view.column_stride == 1 &&
          fits(view.batch_stride) && fits(view.head_stride) && fits(view.row_stride));
}

void copy(Launcher& launcher, const std::optional<Tensor>& from, const Tensor& to) {
  static const KernelSource source = source_calling(
      "recurrent_copy", "recurrent/side_passes", "recurrent::CopyParams", "recurrent::copy_tensor", kThreads);
  const auto size = [&](int axis) { return static_cast<int>(to.sizes.at(axis)); };
  const int parts = from ? static_cast<int>(from->sizes[2] / to.sizes[2]) : 1;
  const int64_t runs = to.elements() / kCopiedColumns;
  launcher.launch(
      source,
      parts > 1 ? "sums the heads of each group"
                : "for a tensor of another dtype, or whose rows are not contiguous and aligned",
      {ceil_div(runs, kThreads)},
      CopyParams{detail::view_of(from), detail::view_of(to), {size(1), size(2), size(3)}, parts, runs});
}

}  // namespace

Staged Staged::input(Launcher& launcher, Form form, const std::optional<Tensor>& tensor, const Tensor& like) {
  Staged staged = output(launcher, form, tensor, like);
  if (staged.is_scratch_) copy(launcher, tensor, staged.tensor_);
  return staged;
}

Staged Staged::output(Launcher& launcher, Form form, const std::optional<Tensor>& tensor, const Tensor& like,
                      int parts) {
  Staged staged;
  if (parts == 1 && tensor && has_form(*tensor, form)) {
    staged.tensor_ = *tensor;
    return staged;
  }
  const auto& [first, second, third, columns] = like.sizes;
  const detail::Buffer buffer = launcher.allocate(dtype_of(form), first * second * third * parts, columns);
  staged.tensor_ = Tensor::contiguous(buffer.data, dtype_of(form), {first, second, third * parts, columns});
  staged.scratch_ = buffer.owner;
  staged.target_ = tensor;
  staged.is_scratch_ = true;
  return staged;
}

void Staged::write_back(Launcher& launcher) const {
  if (target_) copy(launcher, tensor_, *target_);
}

abi::TensorMap Staged::map(bool is_packed) const {
  const auto wide = [](int64_t size) { return static_cast<cuuint64_t>(size); };
  const auto bytes = [&](int axis) {
    return tensor_.sizes.at(axis) > 1 ? tensor_.strides.at(axis) * kElementBytes : 0;
  };
  const auto& [batch, tokens, heads, columns] = tensor_.sizes;
  // In a pack, a token's position is the sum of its coordinates on the second and the fourth axis, less
  // kPackedRows. The fifth axis subtracts that, as its offset wraps around at 64 bits. So the map's own
  // address is the tensor's, and never lies in memory that does not exist.
  const std::array sizes = {wide(columns), wide(is_packed ? kPackedRows : tokens), wide(heads),
                            wide(is_packed ? tokens + 1 : batch), wide(is_packed ? kPackedRows + 1 : 1)};
  const std::array pitches = {wide(bytes(1)), wide(bytes(2)), wide(bytes(is_packed ? 1 : 0)),
                              wide(kWrappingPitch - bytes(1))};
  const std::array<cuuint32_t, 5> box = {kPanelSize, kChunkTokens, 1, 1, 1};
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  CUtensorMap map;
  expect(driver().cuTensorMapEncodeTiled(
             &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sizes.size(), tensor_.data, sizes.data(), pitches.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
         "describe an operand of a recurrence to TMA");
  return std::bit_cast<abi::TensorMap>(map);
}

}  // namespace stretto::cuda::recurrent
