// Pinned memory for a GPU's results, for which the host can wait without waiting for later kernels.
#pragma once

#include <memory>

#include "cuda/launcher.hpp"

namespace stretto::cuda {

/// It must not be called in a dry run.
std::unique_ptr<detail::Download> pinned_download(const Launcher& launcher, size_t bytes);

}  // namespace stretto::cuda
