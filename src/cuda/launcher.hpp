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

  /// False in a dry run and while a graph is being captured.
  [[nodiscard]] bool can_wait() const;

  /// The loaded kernel, or null in a dry run. `source` is known by its address, so it must last as long as
  /// the process.
  const Kernel* load(const KernelSource& source, detail::KernelReport::Kind kind,
                     const std::string& description);

  /// Only in a dry run.
  void report(detail::KernelReport kernel) { reports_->push_back(std::move(kernel)); }

 private:
  const Context& context_;
  std::vector<detail::KernelReport>* reports_;
  int architecture_ = 0;
  int multiprocessors_ = kUsualMultiprocessors;
  std::optional<DeviceScope> scope_;
};

}  // namespace stretto::cuda
