// The device headers, which the build embeds in the library. See cmake/bundle_headers.py.
#pragma once

#include <vector>

namespace stretto::cuda {

struct EmbeddedHeaders {
  const char* digest;
  std::vector<const char*> names;
  std::vector<const char*> texts;
};

const EmbeddedHeaders& embedded_headers();

}  // namespace stretto::cuda
