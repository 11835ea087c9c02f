#include "cuda/cholesky.hpp"

#include <array>

#include "kernels/abi.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

KernelSource cholesky_source() {
  return {"stretto_cholesky",
          text("#include <kernels/cholesky.cuh>\n\nusing stretto::device::InverseCholesky;\n\n",
               "extern \"C\" __global__ void __launch_bounds__(InverseCholesky::kThreads, 1)\n",
               "    stretto_cholesky(float* squares, float least_pivot) {\n",
               "  InverseCholesky().run(squares, least_pivot);\n}\n"),
          abi::kSquareSize};
}

}  // namespace

void invert_cholesky_factors(Launcher& launcher, const Matrix& squares, float least_pivot) {
  static const KernelSource source = cholesky_source();
  const Kernel* kernel = launcher.load(source, detail::KernelReport::Kind::Map, "a block for each square");
  if (kernel == nullptr) return;
  const void* data = squares.data;
  std::array<void*, 2> arguments = {static_cast<void*>(&data), &least_pivot};
  kernel->launch(launcher.stream(), squares.rows / abi::kSquareSize, 1, arguments);
}

}  // namespace stretto::cuda
