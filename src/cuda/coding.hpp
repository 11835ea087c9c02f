// Chooses and launches the kernels of kernels/quantized/.
#pragma once

#include "backend/coding.hpp"
#include "cuda/launcher.hpp"

namespace stretto::cuda {

void quantize(Launcher& launcher, const detail::Quantizing& job);
void dequantize(Launcher& launcher, const detail::Dequantizing& job);

}  // namespace stretto::cuda
