#include "cuda/launcher.hpp"

#include "support/memo.hpp"

namespace stretto::cuda {

Launcher::Launcher(detail::Backend& backend)
    : backend_(backend), context_(backend.context()), reports_(detail::reports_of(context_)) {
  if (is_dry_run()) {
    architecture_ = context_.diagnostics->architecture;
    if (const std::optional<int> index = context_.diagnostics->device_index) device_ = &device_info(*index);
    return;
  }
  device_ = &device_info(context_.device_index);
  architecture_ = device_->architecture;
  sm_count_ = device_->sm_count;
  scope_.emplace(context_.device_index);
}

const Kernel* Launcher::load(const KernelSource& source, const std::string& description) {
  if (is_dry_run()) {
    report({source.kind, source.name, description, source.text});
    return nullptr;
  }
  static Memo<Kernel> kernels;
  std::string key;
  add_to_key(key, &source, context_id());
  return &kernels.get(key, [&] { return Kernel(source, architecture_); });
}

void Launcher::clear(void* memory, size_t bytes) const {
  if (is_dry_run()) return;
  expect(driver().cuMemsetD32Async(address_of(memory), 0, bytes / sizeof(uint32_t), stream()),
         "clear memory");
}

}  // namespace stretto::cuda
