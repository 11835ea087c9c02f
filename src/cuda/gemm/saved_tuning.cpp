#include "cuda/gemm/saved_tuning.hpp"

#include <sstream>

#include "cuda/jit/disk_cache.hpp"
#include "cuda/jit/headers.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::Tuning;

namespace {

constexpr int64_t kSizeStep = 256;

}  // namespace

SavedTuning& SavedTuning::of(const DeviceInfo& device, const detail::KernelCall& call,
                             const GemmPlan& untuned) {
  // Plans that generate the same kernel share an entry, which the loss's two passes over the logits rely on.
  static Memo<SavedTuning> by_source;
  static Memo<SavedTuning*> by_plan;
  const int64_t rows = round_up(call.rows, kSizeStep);
  const int64_t k = round_up(detail::k_of(*call.product), kSizeStep);
  std::string key;
  add_to_key(key, &device, &untuned, rows, k);  // Devices and plans last as long as the process.
  return *by_plan.get(key, [&] {
    // There is an entry for every step of sizes, so its key holds only a hash of the source. A collision is
    // harmless, because any tuning gives correct results.
    const std::string lasting_key =
        text("tuning of ", rows, " x ", call.columns, " x ", k, "\ncard ", device.name, " with ",
             device.sm_count, " SMs\nheaders ", digest_of_headers(untuned.source.text), "\nsource ",
             std::hash<std::string>()(untuned.source.text));
    return &by_source.get(lasting_key, [&] { return SavedTuning(lasting_key); });
  });
}

SavedTuning::SavedTuning(std::string key) : key_(std::move(key)) {
  const std::optional<Binary> entry = DiskCache::from_environment().find(key_);
  Tuning read;
  if (entry && std::istringstream(entry->log) >> read.tile_width >> read.ping_pong >> read.raster_group)
    tuning_ = read;
}

std::optional<Tuning> SavedTuning::get() const {
  const std::lock_guard lock(mutex_);
  return tuning_;
}

void SavedTuning::set(const Tuning& tuning) {
  const std::lock_guard lock(mutex_);
  tuning_ = tuning;
  DiskCache::from_environment().store(
      key_, {.code = {}, .log = text(tuning.tile_width, ' ', tuning.ping_pong, ' ', tuning.raster_group)});
}

}  // namespace stretto::cuda
