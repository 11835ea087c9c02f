// An entry is a line "<checksum> <size of the log>", then the whole key, the log and the cubin. Holding the
// key makes a collision of file names harmless, and the checksum catches a truncated or damaged file.
#include "cuda/jit/disk_cache.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "support/text.hpp"

namespace stretto::cuda {

namespace fs = std::filesystem;

namespace {

std::string encode(const std::string& key, const Binary& binary) {
  const std::string body = text(binary.log.size(), '\n', key, binary.log, binary.cubin);
  return text(std::hash<std::string>()(body), ' ', body);
}

fs::path from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace

fs::path DiskCache::default_folder() {
  if (fs::path chosen = from_environment("STRETTO_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = from_environment("XDG_CACHE_HOME"); !caches.empty()) return caches / "stretto";
  const fs::path home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "stretto";
}

fs::path DiskCache::entry_path(const std::string& key) const {
  return folder_ / text(std::hex, std::hash<std::string>()(key), ".kernel");
}

std::optional<Binary> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string entry = text(std::ifstream(entry_path(key), std::ios::binary).rdbuf());
  const size_t line_end = entry.find('\n');
  size_t checksum = 0;
  size_t log_size = 0;
  if (line_end == std::string::npos ||
      !(std::istringstream(entry.substr(0, line_end)) >> checksum >> log_size)) {
    return std::nullopt;
  }
  const size_t log_start = line_end + 1 + key.size();
  if (log_start > entry.size() || log_size > entry.size() - log_start) return std::nullopt;
  Binary binary{entry.substr(log_start + log_size), entry.substr(log_start, log_size)};
  return encode(key, binary) == entry ? std::optional(std::move(binary)) : std::nullopt;
}

bool DiskCache::prepare_to_store() const {
  if (folder_.empty()) return false;
  std::error_code ignored;
  // Entries are code that this user will run, so nobody else may write them.
  if (fs::create_directories(folder_, ignored)) fs::permissions(folder_, fs::perms::owner_all, ignored);
  return fs::is_directory(folder_, ignored) && access(folder_.c_str(), W_OK) == 0;
}

void DiskCache::store(const std::string& key, const Binary& binary) const {
  if (!prepare_to_store()) return;
  const fs::path path = entry_path(key);
  std::string draft = path.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  const std::string entry = encode(key, binary);
  const bool written = write(descriptor, entry.data(), entry.size()) == static_cast<ssize_t>(entry.size());
  // Renaming is atomic, so a reader sees a whole entry or none.
  if (close(descriptor) != 0 || !written || rename(draft.c_str(), path.c_str()) != 0) unlink(draft.c_str());
}

}  // namespace stretto::cuda
