// Dry runs, which list the kernels that a call would launch, and overrides of the planner. Reports, tests and
// benchmarks use them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/decoding.hpp"
#include "stretto/context.hpp"

namespace stretto::detail {

/// Overrides of the GEMM planner's choices. Zero leaves a choice to the planner, and so does a value that the
/// program cannot use.
struct Tuning {
  int tile_width = 0;
  int ping_pong = 0;  // 1 for ping-pong, -1 for cooperative.
  int cluster = 0;
  int stages = 0;
  int subtile_width = 0;
  int raster_group = 0;

  bool operator==(const Tuning&) const = default;
};

struct KernelReport {
  /// A kernel's KernelSource::kind, or "library" for a call of cuBLAS.
  std::string kind;
  std::string name;
  std::string configuration;
  std::string source = {};  // NOLINT(*-member-init)
  /// Why a GEMM with an epilogue took the general path, if it did.
  std::string fallback_reason = {};  // NOLINT(*-member-init)
};

/// A fused GEMM that has just run, and whose operands are still alive.
struct GemmRun {
  std::string program;
  int64_t rows;
  int64_t columns;          // The total N of all accumulators.
  int64_t k;                // The total K of all terms.
  bool transposed_weights;  // The weights are contiguous along N, as in a data gradient.
  /// Launches the GEMM again, with the kernels that finish its reductions.
  std::function<void(const Tuning&)> repeat;
};

struct Diagnostics {
  Tuning tuning;
  /// Benchmarks the candidate tiles of each GEMM that has no saved tuning, and saves the fastest.
  bool tunes = false;
  /// Makes a GPU give a row the same bits for any number of rows, and whichever results are stored. Plain
  /// products take the fused GEMM instead of cuBLAS, no saved tuning changes a row's sum, and the compiler
  /// fuses no multiply-add. The CPU back end needs none of that.
  bool is_exact = false;
  /// It is set for the calls of an inference engine's step.
  const Decoding* decoding = nullptr;
  /// Names the tables that order attention's loops, such as "serial". It is empty for the default.
  std::string attention_schedule = {};  // NOLINT(*-member-init)
  /// Lets a benchmark time an operation's kernels on their real operands. The GemmRun is valid only during
  /// the callback.
  std::function<void(const GemmRun&)> observer = nullptr;
  /// If set, nothing is allocated, compiled or launched, and pointers matter only for their alignment. A call
  /// appends the kernels that it would launch on a GPU of `architecture`.
  std::optional<std::vector<KernelReport>> dry_run = std::nullopt;
  int architecture = 90;
  /// The GPU whose saved tunings a dry run uses. Without one it reports the planner's own choices.
  std::optional<int> device_index = std::nullopt;
};

/// The list in which a dry run collects its kernels, or null for a real call.
inline std::vector<KernelReport>* reports_of(const Context& context) {
  return context.diagnostics != nullptr && context.diagnostics->dry_run ? &*context.diagnostics->dry_run
                                                                        : nullptr;
}

inline bool is_dry_run(const Context& context) { return reports_of(context) != nullptr; }

inline bool is_exact(const Context& context) {
  return context.diagnostics != nullptr && context.diagnostics->is_exact;
}

inline const Decoding* decoding_of(const Context& context) {
  return context.diagnostics != nullptr ? context.diagnostics->decoding : nullptr;
}

/// Whether a kernel over so many rows is to let the next one start at once.
inline bool releases_early(const Context& context, int64_t rows) {
  return decoding_of(context) != nullptr && rows <= kFewRows;
}

}  // namespace stretto::detail
