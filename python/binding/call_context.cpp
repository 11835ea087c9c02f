#include "binding/call_context.hpp"

namespace stretto::binding {
namespace {

/// Scratch memory is a tensor from PyTorch's allocator, which recycles it in stream order.
std::shared_ptr<void> allocate_with(nb::handle allocate, int device, size_t bytes) {
  const nb::gil_scoped_acquire interpreter;
  nb::object tensor = allocate(bytes, device);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as integers.
  void* memory = reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
  return {memory, [owner = tensor.release()](void* /*memory*/) {
            const nb::gil_scoped_acquire lock;
            owner.dec_ref();
          }};
}

}  // namespace

std::shared_ptr<const detail::Decoding>& decoding_of_thread() {
  thread_local std::shared_ptr<const detail::Decoding> decoding;
  return decoding;
}

CallContext::CallContext(int device, uintptr_t stream, nb::handle allocate, const Settings& settings,
                         bool allow_tf32, bool is_exact, DryRunTarget dry_run)
    : observer_(settings.observer),
      decoding_(decoding_of_thread()),
      diagnostics_{.tuning = settings.tuning,
                   .tunes = settings.tunes,
                   .is_exact = is_exact,
                   .decoding = decoding_.get(),
                   .attention_schedule = settings.attention_schedule,
                   .architecture = std::get<0>(dry_run),
                   .device_index = std::get<1>(dry_run)},
      context_{.device = device == kCpu ? Device::Cpu : Device::Cuda,
               .device_index = device,
               .stream = reinterpret_cast<void*>(stream),  // NOLINT(performance-no-int-to-ptr)
               .force_general_path = settings.force_general_path,
               .diagnostics = &diagnostics_,
               .allow_tf32 = allow_tf32} {
  if (device == kMeta) diagnostics_.dry_run.emplace();
  if (observer_) {
    diagnostics_.observer = [this](const detail::GemmRun& run) {
      const nb::gil_scoped_acquire interpreter;
      (*observer_)(&run);
    };
  }
  if (device >= 0)
    context_.allocate = [allocate, device](size_t bytes) { return allocate_with(allocate, device, bytes); };
}

}  // namespace stretto::binding
