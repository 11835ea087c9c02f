#include "cuda/cholesky.hpp"

#include "cuda/job.hpp"
#include "kernels/abi.hpp"

namespace stretto::cuda {

void invert_cholesky_factors(Launcher& launcher, const Matrix& squares, float least_pivot) {
  static const KernelSource source =
      job_source("cholesky", "cholesky", "Factoring", "InverseCholesky().run", abi::kSquareSize);
  launch_job(launcher, source, "a block for each square",
             abi::Factoring{static_cast<float*>(squares.data), least_pivot}, squares.rows / abi::kSquareSize);
}

}  // namespace stretto::cuda
