#include "backend/copy.hpp"

#include "cuda/launcher.hpp"

namespace stretto::cuda {

void launch(Launcher& launcher, const detail::CopyIfParams& params) {
  static const KernelSource source =
      source_calling("copy_if", "copy/kernel", "CopyIf", "copy_if", abi::kCopyThreads);
  abi::CopyIf batch{params.flag, 0, {}};
  for (const abi::CopyIf::Range& range : params.ranges) {
    batch.ranges[batch.count++] = range;
    if (batch.count < abi::CopyIf::kMaxRanges && &range != &params.ranges.back()) continue;
    launcher.launch(source, "a block for each SM", {launcher.sm_count()}, batch);
    batch.count = 0;
  }
}

}  // namespace stretto::cuda
