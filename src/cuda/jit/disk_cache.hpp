// Compiled kernels on disk. Any number of threads and processes may share a folder, and nothing that is
// wrong with the folder or an entry is an error: the kernel is simply compiled again.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cuda/jit/nvrtc.hpp"

namespace stretto::cuda {

class DiskCache {
 public:
  /// $STRETTO_CACHE_DIR, or else `stretto` in the user's cache folder. Empty if there is no such thing.
  static std::filesystem::path default_folder();

  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] std::optional<Binary> find(const std::string& key) const;
  /// Creates the folder if need be, and tells whether it can be written.
  [[nodiscard]] bool prepare_to_store() const;
  void store(const std::string& key, const Binary& binary) const;

 private:
  [[nodiscard]] std::filesystem::path entry_path(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace stretto::cuda
