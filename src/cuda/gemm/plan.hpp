// Plans a GEMM with an epilogue as an instance of kernels/gemm/kernel.cuh. It chooses the tile, and divides
// shared memory between the mainloop and the epilogue.
#pragma once

#include <optional>
#include <string>

#include "backend/backend.hpp"
#include "backend/diagnostics.hpp"
#include "cuda/kernel.hpp"
#include "kernels/gemm/abi.hpp"

namespace stretto::cuda {

struct TileChoice {
  int width;
  bool ping_pong;
};
constexpr TileChoice kTiles[] = {{192, true}, {256, false}, {128, true}, {192, false}, {128, false}};

/// What a plan depends on, besides the graph and its operands' access. It leaves out M and has K only
/// coarsely, so a new token count compiles nothing.
struct GemmProblem {
  abi::Tiling tiling;
  abi::Transport transport;
  bool starts_at_diagonal;
  bool is_precise;
  DType dtype;
  bool a_k_major;
  bool b_k_major;
  int scale_rows;  // With FP8 operands, how many rows of B share their scales.
  int terms;
  int segments;
  int segment_alignment;  // The largest power of two, up to 256, that divides every segment's start.
  int64_t columns;
  /// M, if it is a weight's dimension and not a token count, as in an FP8 weight gradient. Otherwise it is
  /// zero.
  int64_t known_rows;
  /// The total K, rounded up to a power of two and clamped to the range in which it affects the plan.
  int k_class;
  detail::Tuning tuning;

  /// `layout_fallback_reason` must have accepted the call.
  static GemmProblem of(const detail::KernelCall& call, const detail::Tuning& tuning);
  void add_to(std::string& key) const;
};

struct GemmPlan {
  /// Why the fused kernel cannot run the program. If it is set, the other fields are empty.
  std::optional<std::string> fallback_reason;
  abi::GemmConfig config = {};
  KernelSource source = {};
  std::string description = {};  // NOLINT(*-member-init)
};

/// `is_exact` is that of Diagnostics.
GemmPlan plan_gemm(const detail::KernelCall& call, const GemmProblem& problem, bool is_exact);

/// The number of tiles that clusters will claim.
int64_t count_tiles(const detail::KernelCall& call, const abi::GemmConfig& config);

/// The number of clusters in the grid.
int64_t choose_clusters(const abi::GemmConfig& config, int64_t tiles, int resident_clusters);

/// How many rows of clusters sweep N together.
int choose_raster_group(const abi::GemmConfig& config, const detail::Tuning& tuning);

}  // namespace stretto::cuda
