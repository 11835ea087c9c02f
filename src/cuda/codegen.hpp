// Writes a graph as a C++ struct that the templates in kernels/ evaluate, as kernels/common/point.cuh
// describes.
//
// The struct knows nothing of the kernel that will use it. A planner writes one struct for each graph that
// its kernel takes, adds its own configuration and entry point, and joins them with `join_source`.
#pragma once

#include <string>
#include <vector>

#include "kernels/common/abi.hpp"
#include "program/graph.hpp"

namespace stretto::cuda {

/// How a kernel reaches a graph's operands and results. There is one entry for each, in the graph's order.
struct ProgramAccess {
  std::vector<abi::Access> operands;
  std::vector<abi::Access> results;
  /// The pass over the row in which each reduction is accumulated. Empty for a kernel with a single pass.
  std::vector<int> reduction_passes = {};  // NOLINT(*-member-init)
};

/// PreciseMath or FastMath of kernels/common/math.cuh.
enum class Math { Precise, Fast };

/// The definition of `struct <name>`, with the graph's tables and its function `evaluate`.
std::string program_struct(const std::string& name, const detail::Graph& graph, const ProgramAccess& access,
                           Math math);

/// A translation unit that includes `header` and then has `parts` in order. With `bit_exact` it is compiled
/// without fusing multiplications and additions.
std::string join_source(const std::string& header, const std::vector<std::string>& parts, bool bit_exact);

/// How many elements one point covers: two with rotate-half, which pairs them, and otherwise one.
int sides_of(const detail::Graph& graph);

/// The most adjacent columns that stay together on one side of a head. It is zero without heads.
int side_run_of(const detail::Graph& graph);

/// Whether `evaluate` takes the points of two adjacent columns.
bool pairs_neighbours(const detail::Graph& graph);

/// The dtype's enumerator, such as "DType::BFloat16".
std::string name_in_source(DType dtype);
/// An expression for exactly this value.
std::string float_in_source(float value);
/// A lambda without captures, so that the custom expression cannot refer to the kernel's variables.
std::string custom_in_source(const CustomOp& op, int arity);

}  // namespace stretto::cuda
