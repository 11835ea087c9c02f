// What the launches of all chunked kernels need: the problem, records in scratch memory, and tensor maps.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "cuda/recurrent/operands.hpp"
#include "kernels/recurrent/abi.hpp"

namespace stretto::cuda::recurrent {

class ChunkedLaunches {
 protected:
  /// The problem begins without norms, a scale or segments.
  ChunkedLaunches(Launcher& launcher, const Tensor& key, const Tensor& value,
                  const abi::recurrent::Sequences& sequences, bool is_packed);

  // These two are in fp32, and the kernel skips them if they are absent.
  Staged staged_input(const std::optional<Tensor>& tensor);
  Staged staged_output(const std::optional<Tensor>& tensor);

  [[nodiscard]] abi::TensorMap map(const Staged& tensor) const { return tensor.map(is_packed_); }

  /// `make_params` is not called in a dry run, which has no driver.
  template <class MakeParams>
  void launch(const KernelSource& source, const std::string& description, int64_t blocks,
              const MakeParams& make_params) {
    const Kernel* kernel = launcher_.load(source, description);
    if (kernel == nullptr) return;
    auto params = make_params();
    std::array<void*, 1> arguments = {&params};
    kernel->launch(launcher_.stream(), {blocks}, arguments);
  }

  /// Points `records` at `count` of them for each head of each slot.
  template <class Record>
  detail::Buffer allocate(Record*& records, int64_t count = 1) {
    detail::Buffer buffer = launcher_.allocate(DType::Float32, slots_ * problem_.heads,
                                               count * int64_t{sizeof(Record) / sizeof(float)});
    records = static_cast<Record*>(buffer.data);
    return buffer;
  }

  /// Clears the tokens of a pack that lie outside all sequences.
  void clear_outside(const abi::recurrent::Sequences& sequences,
                     const std::vector<std::optional<Tensor>>& tensors);

  Launcher& launcher_;
  abi::recurrent::ChunkedProblem problem_;
  bool is_packed_;
  int64_t slots_;
};

}  // namespace stretto::cuda::recurrent
