// The device and stream of one call. In a dry run it reports kernels instead of loading them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/diagnostics.hpp"
#include "cuda/kernel.hpp"

namespace stretto::cuda {

class Launcher {
 public:
  /// Keeps the context's device current while it lasts.
  explicit Launcher(const Context& context);

  [[nodiscard]] int architecture() const { return architecture_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] CUstream stream() const { return static_cast<CUstream>(context_.stream); }
  [[nodiscard]] bool is_dry_run() const { return reports_ != nullptr; }

  /// The GPU. In a dry run it is the one that the diagnostics name, or else null.
  [[nodiscard]] const DeviceInfo* device() const { return device_; }
  /// See DeviceScope. Not in a dry run.
  [[nodiscard]] uint64_t context_id() const { return scope_.value().context_id(); }

  /// The id of the graph capture that the stream is part of, if any. Not in a dry run.
  [[nodiscard]] std::optional<uint64_t> capture_id() const;
  /// False in a dry run and while a graph is being captured.
  [[nodiscard]] bool can_wait() const { return !is_dry_run() && !capture_id(); }

  /// The loaded kernel, or null in a dry run. `source` is known by its address, so it must last as long as
  /// the process.
  const Kernel* load(const KernelSource& source, detail::KernelReport::Kind kind,
                     const std::string& description);

  /// Only in a dry run.
  void report(detail::KernelReport kernel) { reports_->push_back(std::move(kernel)); }

 private:
  const Context& context_;
  std::vector<detail::KernelReport>* reports_;
  const DeviceInfo* device_ = nullptr;
  int architecture_ = 0;
  int multiprocessors_ = kUsualMultiprocessors;
  std::optional<DeviceScope> scope_;
};

}  // namespace stretto::cuda
