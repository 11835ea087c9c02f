// Hand-written kernels, which pass their one parameter on to a function of kernels/.
#pragma once

#include <array>
#include <string>

#include "cuda/launcher.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

/// `type` is the parameter's, in the namespace abi.
inline KernelSource job_source(const char* name, const char* header, const char* type,
                               const std::string& function, int threads) {
  return {text("stretto_", name),
          text("#include <kernels/", header, ".cuh>\n\nusing namespace stretto;\n\n",
               "extern \"C\" __global__ void __launch_bounds__(", threads, ") stretto_", name,
               "(const __grid_constant__ abi::", type, " job) {\n  device::", function, "(job);\n}\n"),
          threads};
}

template <class Job>
void launch_job(Launcher& launcher, const KernelSource& source, const char* description, Job job,
                int64_t blocks_x, int64_t blocks_y = 1) {
  const Kernel* kernel = launcher.load(source, detail::KernelReport::Kind::Map, description);
  if (kernel == nullptr) return;
  std::array<void*, 1> arguments = {&job};
  kernel->launch(launcher.stream(), blocks_x, blocks_y, arguments);
}

}  // namespace stretto::cuda
