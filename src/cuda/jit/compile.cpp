#include "cuda/jit/compile.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "cuda/jit/disk_cache.hpp"
#include "cuda/jit/headers.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

std::atomic<int> compiled = 0;
std::atomic<int> read_from_disk = 0;

/// A GPU that NVRTC does not know gets PTX, which its driver compiles.
std::string target_for(int architecture) {
  const std::vector<int>& known = nvrtc_architectures();
  // wgmma exists only in the "a" variant of Hopper's instruction set.
  if (std::ranges::binary_search(known, architecture))
    return text("sm_", architecture, architecture == kHopper ? "a" : "");
  // The general path uses nothing newer than Hopper.
  const auto too_new = std::ranges::upper_bound(known, std::min(architecture, kHopper));
  if (too_new == known.begin()) {
    throw std::runtime_error(text("Stretto cannot compile for this GPU, which is sm_", architecture,
                                  ", because NVRTC ", nvrtc_version(), " starts at sm_", known.front(),
                                  ". Install a PyTorch that was built for an older CUDA."));
  }
  return text("compute_", *std::prev(too_new));
}

std::vector<std::string> options_for(const std::string& source, int architecture) {
  std::vector<std::string> options = {
      "-arch=" + target_for(architecture), "-std=c++20", "-default-device", "-DNDEBUG", "--ptxas-options=-v",
      text("--pre-include=", kFirstHeader)};
  // With the default limit, expanding libcu++'s type-list macros takes about half of a GEMM's compile time.
  options.emplace_back("-D_CCCL_META_UNROLL_LIMIT=2");
  if (source.starts_with(kBitExactMarker)) options.emplace_back("--fmad=false");
  const char* debug = std::getenv("STRETTO_DEBUG");
  if (debug != nullptr && std::string_view(debug) == "1") {
    options.emplace_back("-DSTRETTO_BARRIER_DEADLINE_CYCLES=10000000000");
    options.emplace_back("-lineinfo");
  }
  return options;
}

std::string key_for(const std::string& source, const std::vector<std::string>& options) {
  std::string key = text("nvrtc ", nvrtc_version(), "\nheaders ", digest_of_headers(source), '\n');
  for (const std::string& option : options) key += option + '\n';
  return key + source;
}

}  // namespace

const Binary& compile(const std::string& source, int architecture, const std::function<void()>& elsewhere) {
  static Memo<Binary> binaries;
  const std::vector<std::string> options = options_for(source, architecture);
  const std::string key = key_for(source, options);
  return binaries.get(key, [&] {
    const DiskCache cache = DiskCache::from_environment();
    std::optional<Binary> stored = cache.find(key);
    if (!stored && elsewhere && cache.prepare_to_store()) {
      elsewhere();
      stored = cache.find(key);
    }
    if (stored) {
      ++read_from_disk;
      return std::move(*stored);
    }
    Binary binary = nvrtc_compile(source, options);
    ++compiled;
    cache.store(key, binary);
    return binary;
  });
}

bool needs_compiling(const std::string& source, int architecture) {
  const DiskCache cache = DiskCache::from_environment();
  return !cache.find(key_for(source, options_for(source, architecture))) && cache.prepare_to_store();
}

CompileCounts compile_counts() { return {compiled, read_from_disk}; }

}  // namespace stretto::cuda
