#include "cuda/jit/headers.hpp"

#include <cstring>

// The closing NUL is an empty name, which ends the list.
asm(".pushsection .rodata\n"
    ".hidden stretto_header_bundle\n"
    ".globl stretto_header_bundle\n"
    "stretto_header_bundle:\n"
    ".incbin \"" STRETTO_HEADER_BUNDLE
    "\"\n"
    ".byte 0\n"
    ".popsection");

extern "C" const char stretto_header_bundle[];

namespace stretto::cuda {

const EmbeddedHeaders& embedded_headers() {
  static const EmbeddedHeaders headers = [] {
    const char* cursor = stretto_header_bundle;
    const auto next_part = [&cursor] {
      const char* part = cursor;
      cursor += std::strlen(part) + 1;
      return part;
    };
    EmbeddedHeaders found;
    while (*cursor != '\0') {
      found.names.push_back(next_part());
      found.digests.push_back(next_part());
      found.texts.push_back(next_part());
    }
    return found;
  }();
  return headers;
}

std::string digest_of_headers(std::string_view source) {
  const EmbeddedHeaders& headers = embedded_headers();
  std::string digest;
  for (size_t index = 0; index < headers.names.size(); ++index) {
    if (*headers.digests[index] == '\0') continue;
    const std::string_view name = headers.names[index];
    if (name == kFirstHeader || source.find(name) != std::string_view::npos) digest += headers.digests[index];
  }
  return digest;
}

}  // namespace stretto::cuda
