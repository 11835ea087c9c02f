#include "cuda/launcher.hpp"

#include "support/memo.hpp"

namespace stretto::cuda {

Launcher::Launcher(const Context& context) : context_(context), reports_(detail::reports_of(context)) {
  if (is_dry_run()) {
    architecture_ = context.diagnostics->architecture;
    return;
  }
  const DeviceInfo& device = device_info(context.device_index);
  architecture_ = device.architecture;
  multiprocessors_ = device.multiprocessors;
  scope_.emplace(context.device_index);
}

bool Launcher::can_wait() const {
  if (is_dry_run()) return false;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  expect(driver().cuStreamIsCapturing(stream(), &capture), "query the stream");
  return capture == CU_STREAM_CAPTURE_STATUS_NONE;
}

const Kernel* Launcher::load(const KernelSource& source, detail::KernelReport::Kind kind,
                             const std::string& description) {
  if (is_dry_run()) {
    report({kind, source.name, description, source.text});
    return nullptr;
  }
  static Memo<Kernel> kernels;
  std::string key;
  add_to_key(key, &source, context_.device_index);
  return &kernels.get(key, [&] { return Kernel(source, architecture_); });
}

}  // namespace stretto::cuda
