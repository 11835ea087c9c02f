// Launches the kernels of a paged cache.
#include "backend/paged_attention.hpp"
#include "cuda/attention/common.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda {

void launch(Launcher& launcher, const detail::PagedAttentionParams& params) {
  using namespace attention;  // NOLINT(google-build-using-namespace)
  static const KernelSource source =
      small_kernel("paged_general", "paged_general", "PagedProblem", "paged_general");
  const PagedProblem call = detail::problem_of(params);
  const int64_t blocks = int64_t{call.tiles(kGeneralRows)} * call.problem.kv_heads;
  if (blocks == 0) return;
  launcher.launch(source, "64 x 64 tiles in fp32",
                  {blocks, ceil_div(call.problem.value_size, kGeneralColumns)}, call);
}

void launch(Launcher& launcher, const abi::attention::WritePagesParams& params) {
  static const KernelSource source =
      attention::small_kernel("write_pages", "write_pages", "WritePagesParams", "write_pages");
  const int64_t warps = int64_t{params.tokens} * params.heads;
  if (warps == 0) return;
  launcher.launch(source, "a warp for each head of each token",
                  {ceil_div(warps, attention::kGeneralThreads / abi::kWarpLanes), params.part_count}, params);
}

}  // namespace stretto::cuda
