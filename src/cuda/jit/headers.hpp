// The device headers, which the build embeds in the library. See cmake/bundle_headers.py.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stretto::cuda {

struct EmbeddedHeaders {
  std::vector<const char*> names;
  std::vector<const char*> digests;  ///< Empty for NVIDIA's headers, which each of the others covers.
  std::vector<const char*> texts;
};

const EmbeddedHeaders& embedded_headers();

/// The header that NVRTC reads before every source.
inline constexpr std::string_view kFirstHeader = "kernels/common/nvrtc12.hpp";

/// A text that changes with every header that `source` includes, directly or through another.
std::string digest_of_headers(std::string_view source);

}  // namespace stretto::cuda
