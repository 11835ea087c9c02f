// The kernels that draw a token from each row of logits, and that list its largest logits.
#pragma once

#include <cstdint>

#include "backend/launch.hpp"
#include "kernels/sampling/abi.hpp"

namespace stretto::detail {

struct SampleParams {
  abi::sampling::Params arguments;
  int64_t rows;  // There is at least one.
};

struct TopKParams {
  abi::sampling::TopK arguments;
  int64_t rows;  // There is at least one, and the count on the device is no larger.
};

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::SampleParams& params);
void launch(Launcher& launcher, const detail::TopKParams& params);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::SampleParams& params);
void launch(Host host, const detail::TopKParams& params);
}  // namespace stretto::cpu
