// The run-time compiler, loaded on first use. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace stretto::cuda {

struct Binary {
  std::string cubin;
  /// The assembler's report of registers and spills, and any warnings.
  std::string log;
};

std::string nvrtc_version();
std::string nvrtc_path();

/// Compiles against the embedded headers.
Binary nvrtc_compile(const std::string& source, const std::vector<std::string>& options);

}  // namespace stretto::cuda
