// Plans a graph without a GEMM as an instance of kernels/map/kernel.cuh.
#pragma once

#include "backend/backend.hpp"
#include "cuda/kernel.hpp"
#include "kernels/map/abi.hpp"

namespace stretto::cuda {

/// The choices that depend on a call's sizes and strides. None depends on M, so a new token count compiles
/// nothing.
struct MapLayout {
  int lanes;
  int vector;
  bool rows_adjacent;
  int column_lanes = 0;
};

/// What a decoding step changes about a map kernel with few rows. No result changes.
enum class MapMode {
  Plain,
  ReleasesEarly,   // It lets the next kernel start at once.
  BlockForEachRow  // It does that too, and is the kernel of kernels/map/block_kernel.cuh.
};

struct MapPlan {
  abi::MapConfig config;
  int sides;
  bool reduces_rows;
  int block_rows;
  KernelSource source;
  std::string description;
};

MapLayout choose_map_layout(const detail::KernelCall& call);
MapMode map_mode_for_decoding(const detail::KernelCall& call, const MapLayout& layout);
/// `is_exact` is that of Diagnostics.
MapPlan plan_map(const detail::KernelCall& call, const MapLayout& layout, bool is_exact, MapMode mode);

/// For each node, how many passes over the row must be complete before its value is known.
std::vector<int> passes_before(const detail::Graph& graph);

}  // namespace stretto::cuda
