// The reference for kernels/copy/kernel.cuh.
#include "backend/copy.hpp"

#include <algorithm>

namespace stretto::cpu {

void launch(Host /*host*/, const detail::CopyIfParams& params) {
  if (*params.flag == 0) return;
  for (const auto& [target, source, bytes] : params.ranges) {
    if (source == nullptr) {
      std::fill_n(target, bytes, 0);
    } else {
      std::copy_n(source, bytes, target);
    }
  }
}

}  // namespace stretto::cpu
