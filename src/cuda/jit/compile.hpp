// Turns source into a binary, from the in-memory cache, the disk cache or NVRTC. It knows nothing of what the
// kernel does.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "cuda/jit/nvrtc.hpp"

namespace stretto::cuda {

constexpr int kHopper = 90;

/// A source that starts with this line is compiled without fusing multiplications and additions.
constexpr std::string_view kBitExactMarker = "// stretto: bit-exact\n";

/// With STRETTO_DEBUG=1 in the environment, kernels are compiled so that a barrier that waits for seconds
/// traps instead of hanging. `elsewhere` may have another process fill the disk cache first. Other threads
/// that ask for the same kernel wait for that too.
const Binary& compile(const std::string& source, int architecture,
                      const std::function<void()>& elsewhere = {});

/// Whether the disk cache lacks this kernel, and another process could put it there.
bool needs_compiling(const std::string& source, int architecture);

struct CompileCounts {
  int compiled;
  int read_from_disk;
};

/// How many kernels this process has compiled, and how many it has read from disk.
CompileCounts compile_counts();

}  // namespace stretto::cuda
