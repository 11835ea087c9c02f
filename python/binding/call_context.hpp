// The Context of one call from Python.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "backend/diagnostics.hpp"
#include "binding/tensors.hpp"
#include "stretto/context.hpp"

namespace stretto::binding {

struct Settings {
  bool force_general_path = false;
  detail::Tuning tuning;
  bool tunes = false;
  std::string attention_schedule;
  std::optional<nb::callable> observer;
};

/// The architecture and the device index of Diagnostics.
using DryRunTarget = std::tuple<int, std::optional<int>>;

// Where the tensors are, for those that are not on a CUDA device.
constexpr int kCpu = -1;
constexpr int kMeta = -2;

using KernelReports = std::optional<std::vector<detail::KernelReport>>;

/// What this thread's calls take for Diagnostics::decoding. It is not an argument of each call, whose cost
/// would show in a small one.
std::shared_ptr<const detail::Decoding>& decoding_of_thread();

class CallContext {
 public:
  /// `allocate` must outlive it.
  CallContext(int device, uintptr_t stream, nb::handle allocate, const Settings& settings, bool allow_tf32,
              bool is_exact, DryRunTarget dry_run);
  CallContext(const CallContext&) = delete;
  CallContext& operator=(const CallContext&) = delete;

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] TensorReader::Mode mode() const {
    return diagnostics_.dry_run ? TensorReader::Mode::DryRun : TensorReader::Mode::Run;
  }
  /// The kernels of a call on meta tensors.
  KernelReports take_reports() { return std::move(diagnostics_.dry_run); }

 private:
  std::optional<nb::callable> observer_;
  std::shared_ptr<const detail::Decoding> decoding_;
  detail::Diagnostics diagnostics_;
  Context context_;
};

}  // namespace stretto::binding
