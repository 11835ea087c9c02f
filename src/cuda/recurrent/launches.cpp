#include "cuda/recurrent/launches.hpp"

namespace stretto::cuda::recurrent {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.

ChunkedLaunches::ChunkedLaunches(Launcher& launcher, const Tensor& key, const Tensor& value,
                                 const Sequences& sequences, bool is_packed)
    : launcher_(launcher),
      problem_{.sequences = sequences,
               .heads = static_cast<int>(value.sizes[2]),
               .group = static_cast<int>(value.sizes[2] / key.sizes[2]),
               .key_size = static_cast<int>(key.sizes[3]),
               .value_size = static_cast<int>(value.sizes[3]),
               .normalizes = false,
               .scale = 1,
               .segments = 1},
      is_packed_(is_packed),
      slots_(sequences.slots(is_packed)) {}

Staged ChunkedLaunches::staged_input(const std::optional<Tensor>& tensor) {
  return tensor ? Staged::input(launcher_, Form::Floats, tensor, *tensor) : Staged{};
}

Staged ChunkedLaunches::staged_output(const std::optional<Tensor>& tensor) {
  return tensor ? Staged::output(launcher_, Form::Floats, tensor, *tensor) : Staged{};
}

void ChunkedLaunches::clear_outside(const Sequences& sequences,
                                    const std::vector<std::optional<Tensor>>& tensors) {
  if (!is_packed_) return;
  static const KernelSource source =
      source_calling("recurrent_clear_outside", "recurrent/side_passes", "recurrent::ClearOutsideParams",
                     "recurrent::clear_outside", kThreads);
  ClearOutsideParams params{sequences, {}};
  size_t count = 0;
  for (const std::optional<Tensor>& tensor : tensors) {
    if (!tensor) continue;
    params.targets[count++] = {detail::view_of(tensor), static_cast<int>(tensor->sizes[2]),
                               tensor->rank > 3 ? static_cast<int>(tensor->sizes[3]) : 1};
  }
  constexpr int64_t kBlocksPerSm = 4;
  launcher_.launch(source, "for the tokens outside all sequences", {kBlocksPerSm * launcher_.sm_count()},
                   params);
}

}  // namespace stretto::cuda::recurrent
