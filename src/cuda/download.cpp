#include "cuda/download.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

namespace stretto::cuda {
namespace {

/// Pinned memory is slow to allocate, so it is kept for later downloads.
class PinnedPool {
 public:
  static PinnedPool& instance() {
    static auto* const pool = new PinnedPool;  // An engine may outlive static objects.
    return *pool;
  }

  std::shared_ptr<void> take(int device_index, size_t bytes) {
    constexpr size_t kSmallest = 4096;
    const size_t size = std::bit_ceil(std::max(bytes, kSmallest));
    const std::lock_guard lock(mutex_);
    std::vector<void*>& spare = spare_[size];
    if (spare.empty()) spare.push_back(allocate_pinned(device_index, size));
    void* const memory = spare.back();
    spare.pop_back();
    return {memory, [this, &spare](void* returned) {
              const std::lock_guard again(mutex_);
              spare.push_back(returned);
            }};
  }

 private:
  std::mutex mutex_;
  std::map<size_t, std::vector<void*>> spare_;
};

class PinnedDownload final : public detail::Download {
 public:
  PinnedDownload(const Launcher& launcher, size_t bytes)
      : Download(PinnedPool::instance().take(launcher.context().device_index, bytes)),
        stream_(launcher.stream()) {
    expect(driver().cuEventCreate(&written_, CU_EVENT_DISABLE_TIMING), "create an event");
  }
  PinnedDownload(const PinnedDownload&) = delete;
  PinnedDownload& operator=(const PinnedDownload&) = delete;
  /// The memory must not go to another download while kernels can still write to it.
  ~PinnedDownload() override {
    driver().cuEventSynchronize(written_);
    driver().cuEventDestroy(written_);
  }

  void mark_written() override { expect(driver().cuEventRecord(written_, stream_), "record an event"); }
  void wait() override { expect(driver().cuEventSynchronize(written_), "wait for the GPU"); }

 private:
  CUstream stream_;
  CUevent written_ = nullptr;
};

}  // namespace

std::unique_ptr<detail::Download> pinned_download(const Launcher& launcher, size_t bytes) {
  return std::make_unique<PinnedDownload>(launcher, bytes);
}

}  // namespace stretto::cuda
