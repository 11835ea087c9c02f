#include "backend/sampling.hpp"

#include "cuda/launcher.hpp"

namespace stretto::cuda {

void launch(Launcher& launcher, const detail::SampleParams& params) {
  static const KernelSource source = source_calling("sample", "sampling/kernel", "sampling::Params",
                                                    "sampling::sample", abi::sampling::kThreads);
  launcher.launch(source, "a block for each row", {params.rows}, params.arguments);
}

}  // namespace stretto::cuda
