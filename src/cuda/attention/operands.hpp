// Makes tensors of any strides fit the tuned attention kernels.
#pragma once

#include "cuda/attention/common.hpp"

namespace stretto::cuda::attention {

/// Whether the rows are contiguous and aligned to 16 bytes, with strides that TMA takes.
bool has_aligned_rows(const Tensor& tensor);

/// A tensor whose rows are contiguous and aligned to 16 bytes. It is scratch memory if the caller's is not.
class AlignedTensor {
 public:
  /// For reading.
  static AlignedTensor copy_of(Launcher& launcher, const Tensor& tensor);
  /// For writing, after which `write_back` must follow. Without a `target` the values are dropped. Each head
  /// is written as `parts` adjacent ones, which are then summed.
  static AlignedTensor in_place_of(Launcher& launcher, const std::optional<Tensor>& target,
                                   const Tensor& like, int parts = 1);

  void write_back(Launcher& launcher) const;

  [[nodiscard]] View view() const { return detail::view_of(tensor_); }
  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  std::shared_ptr<void> scratch_;
  std::optional<Tensor> target_;
};

}  // namespace stretto::cuda::attention
