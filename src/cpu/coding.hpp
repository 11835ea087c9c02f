// The low-precision formats on the CPU.
#pragma once

#include "backend/coding.hpp"

namespace stretto::cpu {

void quantize(const detail::Quantizing& job);
void dequantize(const detail::Dequantizing& job);

}  // namespace stretto::cpu
