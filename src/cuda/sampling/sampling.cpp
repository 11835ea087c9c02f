#include "backend/sampling.hpp"

#include <algorithm>
#include <bit>

#include "cuda/launcher.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

void launch(Launcher& launcher, const detail::SampleParams& params) {
  // Rows are divided only as far as that gives idle multiprocessors work. It changes no result.
  constexpr int64_t kLargestCluster = 8;
  const auto blocks = static_cast<int>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(launcher.sm_count() / params.rows, 1, kLargestCluster)));
  const int cluster = launcher.architecture() >= kHopper ? blocks : 0;
  static Memo<KernelSource> sources;
  const KernelSource& source = sources.get(text(cluster), [=] {
    KernelSource found = source_calling("sample", "sampling/kernel", "sampling::Params", "sampling::sample",
                                        abi::sampling::kThreads);
    found.cluster = cluster;
    return found;
  });
  launcher.launch(source, "a cluster of blocks for each row", {params.rows * std::max(cluster, 1)},
                  params.arguments);
}

void launch(Launcher& launcher, const detail::TopKParams& params) {
  using abi::sampling::kTopKRows;
  static const KernelSource source = source_calling("top_k", "sampling/top_k", "sampling::TopK",
                                                    "sampling::top_k", kTopKRows * abi::kWarpLanes);
  launcher.launch(source, "a warp for each row", {ceil_div(params.rows, kTopKRows)}, params.arguments);
}

}  // namespace stretto::cuda
