// Launches kernels on the device and stream of one call. In a dry run it reports them instead.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "backend/diagnostics.hpp"
#include "cuda/kernel.hpp"

namespace stretto::cuda {

class Launcher {
 public:
  /// Keeps the context's device current for the launcher's lifetime.
  explicit Launcher(detail::Backend& backend);

  [[nodiscard]] const Context& context() const { return context_; }

  [[nodiscard]] int architecture() const { return architecture_; }
  [[nodiscard]] int sm_count() const { return sm_count_; }
  [[nodiscard]] CUstream stream() const { return static_cast<CUstream>(context_.stream); }
  [[nodiscard]] bool is_dry_run() const { return reports_ != nullptr; }

  /// The GPU. In a dry run it is the one that Diagnostics names, or null if there is none.
  [[nodiscard]] const DeviceInfo* device() const { return device_; }
  /// See DeviceScope::context_id. It must not be called in a dry run.
  [[nodiscard]] uint64_t context_id() const { return scope_.value().context_id(); }

  /// The id of the graph capture that the stream is part of, if any. It must not be called in a dry run.
  [[nodiscard]] std::optional<uint64_t> capture_id() const { return cuda::capture_id(stream()); }
  /// Whether the host may wait for the stream, which it may not in a dry run or a graph capture.
  [[nodiscard]] bool can_wait() const { return !is_dry_run() && !capture_id(); }

  /// Returns the loaded kernel. In a dry run it reports the kernel with its `description`, and returns null.
  /// The cache is keyed by the address of `source`, which must therefore last as long as the process.
  const Kernel* load(const KernelSource& source, const std::string& description);

  /// Loads and launches a kernel with copies of `arguments`, or in a dry run only reports it. Where the
  /// arguments need the driver, as tensor maps do, call `load` and then `Kernel::launch` instead.
  template <class... Arguments>
  void launch(const KernelSource& source, const std::string& description, Grid grid, Arguments... arguments) {
    const Kernel* kernel = load(source, description);
    if (kernel == nullptr) return;
    std::array<void*, sizeof...(Arguments)> addresses = {&arguments...};
    kernel->launch(stream(), grid, addresses);
  }

  /// Scratch memory, which is freed in stream order and so may be dropped right after a launch. It is null in
  /// a dry run.
  detail::Buffer allocate(DType dtype, int64_t rows, int64_t columns) {
    return backend_.allocate(dtype, rows, columns);
  }

  /// Fills scratch memory with zeros. `bytes` is a multiple of four.
  void clear(void* memory, size_t bytes) const;
  /// See Backend::read_count.
  std::optional<int32_t> read_count(const Matrix& count) { return backend_.read_count(count); }

  /// Adds an entry to a dry run's list of kernels. It must not be called otherwise.
  void report(detail::KernelReport kernel) { reports_->push_back(std::move(kernel)); }

 private:
  detail::Backend& backend_;
  const Context& context_;
  std::vector<detail::KernelReport>* reports_;
  const DeviceInfo* device_ = nullptr;
  int architecture_ = 0;
  int sm_count_ = kDefaultSmCount;
  std::optional<DeviceScope> scope_;
};

}  // namespace stretto::cuda
