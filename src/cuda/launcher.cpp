#include "cuda/launcher.hpp"

#include "support/memo.hpp"

namespace stretto::cuda {

Launcher::Launcher(const Context& context) : context_(context), reports_(detail::reports_of(context)) {
  if (is_dry_run()) {
    architecture_ = context.diagnostics->architecture;
    if (const std::optional<int> index = context.diagnostics->device_index) device_ = &device_info(*index);
    return;
  }
  device_ = &device_info(context.device_index);
  architecture_ = device_->architecture;
  multiprocessors_ = device_->multiprocessors;
  scope_.emplace(context.device_index);
}

std::optional<uint64_t> Launcher::capture_id() const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  expect(driver().get_capture_info(stream(), &status, &id), "query the stream");
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? std::nullopt : std::optional(id);
}

const Kernel* Launcher::load(const KernelSource& source, detail::KernelReport::Kind kind,
                             const std::string& description) {
  if (is_dry_run()) {
    report({kind, source.name, description, source.text});
    return nullptr;
  }
  static Memo<Kernel> kernels;
  std::string key;
  add_to_key(key, &source, context_id());
  return &kernels.get(key, [&] { return Kernel(source, architecture_); });
}

}  // namespace stretto::cuda
