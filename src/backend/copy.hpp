// The kernel that copies or clears memory if a flag on the device is set, and otherwise costs almost nothing.
#pragma once

#include <span>

#include "backend/launch.hpp"
#include "kernels/copy/abi.hpp"

namespace stretto::detail {

struct CopyIfParams {
  const float* flag;
  std::span<const abi::CopyIf::Range> ranges;
};

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::CopyIfParams& params);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::CopyIfParams& params);
}  // namespace stretto::cpu
