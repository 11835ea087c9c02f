// Brings the tensors of a recurrence into the forms that the chunked kernels take.
#pragma once

#include <memory>
#include <optional>

#include "backend/view.hpp"
#include "cuda/launcher.hpp"
#include "kernels/sm90/abi.hpp"

namespace stretto::cuda::recurrent {

enum class Form {
  Rows,       // bf16, in rows that TMA can move.
  Floats,     // fp32, with any strides.
  FloatRows,  // fp32, in contiguous and aligned rows.
};

/// A tensor itself if it has the form, and otherwise scratch memory that stands in for it.
class Staged {
 public:
  /// An absent tensor gives zeros in the shape of `like`.
  static Staged input(Launcher& launcher, Form form, const std::optional<Tensor>& tensor, const Tensor& like);
  /// An absent tensor gives scratch memory in the shape of `like`. Call `write_back` after the kernel.
  /// The kernel may write several `parts` of each head, which are then summed.
  static Staged output(Launcher& launcher, Form form, const std::optional<Tensor>& tensor, const Tensor& like,
                       int parts = 1);

  void write_back(Launcher& launcher) const;

  [[nodiscard]] abi::View view() const { return detail::view_of(tensor_); }
  /// For `ChunkRows` of kernels/recurrent/transfers.cuh. It must not be called in a dry run.
  [[nodiscard]] abi::TensorMap map(bool is_packed) const;

 private:
  Tensor tensor_;
  std::shared_ptr<void> scratch_;
  std::optional<Tensor> target_;
  bool is_scratch_ = false;
};

}  // namespace stretto::cuda::recurrent
