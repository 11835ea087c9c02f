// The kernel that draws a token from each row of logits.
#pragma once

#include <cstdint>

#include "backend/launch.hpp"
#include "kernels/sampling/abi.hpp"

namespace stretto::detail {

struct SampleParams {
  abi::sampling::Params arguments;
  int64_t rows;  // There is at least one.
};

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::SampleParams& params);
}

namespace stretto::cpu {
void launch(Host host, const detail::SampleParams& params);
}
