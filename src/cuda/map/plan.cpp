#include "cuda/map/plan.hpp"

#include <algorithm>
#include <bit>

#include "cuda/bindings.hpp"
#include "cuda/codegen.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::Bound;
using detail::Domain;
using detail::Graph;
using detail::KernelCall;
using detail::Node;

namespace {

constexpr int kVector = 8;
// This keeps enough loads in flight to hide latency, and few enough that the second pass finds its row in
// cache.
constexpr int kColumnsPerLane = 32;
// Fewer lanes would split a cache line between warps. Only very short rows get fewer.
constexpr int kMinLanes = 16;

// The column pass needs shared memory for each reduction and row. With more reductions than this, a block has
// only one band, and row reductions get passes of their own.
constexpr int kFewReductions = 8;

// A block with a whole row to itself keeps all the row's summands in shared memory.
constexpr int kMaxSummandBytes = 40 * 1024;

int summand_bytes(const KernelCall& call, const MapLayout& layout) {
  return count_of(call.kernel.graph.reductions()) * static_cast<int>(call.columns / layout.vector) *
         size_of(DType::Float32);
}

bool has_few_reductions(const KernelCall& call) {
  const std::vector<Node>& nodes = call.kernel.graph.nodes;
  const auto reduces = [](const Node& node) { return node.op == detail::Op::Reduce; };
  return std::count_if(nodes.begin(), nodes.end(), reduces) <= kFewReductions;
}

int lanes_for(int64_t columns, int columns_each, int min_lanes) {
  const auto wanted = std::bit_ceil(static_cast<uint64_t>(ceil_div(columns, columns_each)));
  return static_cast<int>(std::clamp<uint64_t>(wanted, min_lanes, abi::kMapThreads));
}

int column_lanes_for(const KernelCall& call, int vector) {
  if (call.kernel.partials.empty()) return 0;
  return lanes_for(call.columns, vector * sides_of(call.kernel.graph),
                   has_few_reductions(call) ? kMinLanes : abi::kMapThreads);
}

bool can_vectorise(const KernelCall& call) {
  const Graph& graph = call.kernel.graph;
  const auto is_aligned = [](const Bound& bound, Extent extent) {
    if (!has_columns(extent)) return true;
    const Matrix& matrix = bound.matrix;
    return matrix.columns % kVector == 0 &&
           aligned_pitch(matrix.row_stride == 0 ? matrix.row_range(0, 1) : matrix);
  };
  bool aligned = call.columns % kVector == 0 && side_run_of(graph) % kVector == 0;
  for (int i = 0; i < count_of(call.operands); ++i)
    aligned = aligned && is_aligned(call.operands[i], graph.operands[i]);
  for (int i = 0; i < count_of(call.results); ++i)
    aligned = aligned && is_aligned(call.results[i], graph.outputs[i].extent);
  return aligned;
}

/// Whether a tile result or a column reduction has to wait for the last of `passes` along the row.
bool tiles_wait_for(const Graph& graph, const std::vector<int>& before, int passes) {
  for (int node = 0; node < graph.size(); ++node) {
    if (has_columns(graph[node].extent) && before[node] == passes) return true;
  }
  return std::any_of(graph.outputs.begin(), graph.outputs.end(), [&](const detail::Output& output) {
    return output.extent == Extent::Tile && before[output.node] == passes;
  });
}

}  // namespace

std::vector<int> passes_before(const Graph& graph) {
  std::vector<int> passes;
  for (const Node& node : graph.nodes) {
    int before = 0;
    for (const int argument : node.arguments()) before = std::max(before, passes[argument]);
    passes.push_back(before + (node.reduces(Over::Row) ? 1 : 0));
  }
  return passes;
}

MapLayout choose_map_layout(const KernelCall& call) {
  switch (call.reads_partials ? Domain::RowPartials : call.kernel.domain) {
    // A GEMM writes few partials for a row, one for each tile, but many for a column, one for every 16 rows.
    case Domain::RowPartials: return {.lanes = call.columns > 32 ? 8 : 1, .vector = 1, .rows_adjacent = true};
    case Domain::ColumnPartials: return {.lanes = 32, .vector = 1, .rows_adjacent = true};
    case Domain::AllRows:
    case Domain::AllColumns: return {.lanes = abi::kMapThreads, .vector = 1, .rows_adjacent = false};
    case Domain::Whole: break;
  }
  // A short row gets one lane, unless there is a column pass. Its block may have a single band, and cannot
  // take more rows at once than that.
  const bool is_short = call.columns <= kVector && call.kernel.partials.empty();
  const int fewest = pairs_neighbours(call.kernel.graph) ? 2 : 1;
  const int vector = can_vectorise(call) ? kVector : fewest;
  return {.lanes = lanes_for(call.columns, kColumnsPerLane, is_short ? 1 : kMinLanes),
          .vector = vector,
          .rows_adjacent = false,
          .column_lanes = column_lanes_for(call, vector)};
}

MapMode map_mode_for_decoding(const KernelCall& call, const MapLayout& layout) {
  const Graph& graph = call.kernel.graph;
  const bool fits = !graph.reductions().empty() && graph.head_size == 0 && call.kernel.partials.empty() &&
                    call.columns > 0 && call.row_count == nullptr && call.column_count == nullptr &&
                    (call.kernel.domain == Domain::Whole || call.kernel.domain == Domain::RowPartials) &&
                    call.columns <= kMaxSummandBytes && summand_bytes(call, layout) <= kMaxSummandBytes;
  return fits ? MapMode::BlockForEachRow : MapMode::ReleasesEarly;
}

MapPlan plan_map(const KernelCall& call, const MapLayout& layout, bool is_exact, MapMode mode) {
  const Graph& graph = call.kernel.graph;
  const std::vector<int> before = passes_before(graph);
  abi::MapConfig config{.lanes = layout.lanes,
                        .vector = layout.vector,
                        .rows_adjacent = layout.rows_adjacent,
                        .row_passes = before.empty() ? 0 : *std::max_element(before.begin(), before.end()),
                        .column_lanes = layout.column_lanes};
  const bool reduces_rows = config.row_passes > 0;
  const bool column_pass = config.column_lanes > 0;
  if (column_pass && reduces_rows && has_few_reductions(call) &&
      !tiles_wait_for(graph, before, config.row_passes))
    --config.row_passes;

  // Each result and reduction goes in the earliest possible pass. Whatever depends on the last row reduction
  // goes in the column pass if there is one, and otherwise in one more pass along the row.
  ProgramAccess access = access_of(call);
  for (const int node : graph.reductions()) {
    access.reduction_passes.push_back(graph[node].over == Over::Column ? config.row_passes
                                                                       : before[graph[node].argument[0]]);
  }
  for (int i = 0; i < count_of(graph.outputs); ++i) {
    const detail::Output& output = graph.outputs[i];
    access.results[i].pass = before[output.node];
    if (output.extent == Extent::Tile && !column_pass) {
      config.row_passes = std::max(config.row_passes, before[output.node] + 1);
    }
  }

  const bool finishes = call.kernel.domain != Domain::Whole;
  const std::string name = text("stretto_", finishes ? "finish_" : "map_", graph.name);
  const std::string program = program_struct("Program", graph, access, Math::Precise);
  const std::string plan =
      text("struct Plan : Program {\n  static constexpr abi::MapConfig kMap = {.lanes = ", config.lanes,
           ", .vector = ", config.vector, ", .rows_adjacent = ", config.rows_adjacent,
           ", .row_passes = ", config.row_passes, ", .column_lanes = ", config.column_lanes, "};\n};\n");
  const bool is_by_row = mode == MapMode::BlockForEachRow;
  const int threads =
      (is_by_row && call.columns / layout.vector > abi::kMapThreads ? 2 : 1) * abi::kMapThreads;
  const char* kernel = is_by_row ? "BlockMapKernel" : "MapKernel";
  const std::string entry_point =
      text("extern \"C\" __global__ void __launch_bounds__(", is_by_row ? "2 * " : "", "abi::kMapThreads) ",
           name, "(\n", "    const __grid_constant__ Bindings<Plan> bindings,\n",
           "    const __grid_constant__ abi::MapShape shape) {\n",
           mode == MapMode::ReleasesEarly ? "  release_next_kernel();\n" : "", "  ", kernel,
           "<Plan>::run(bindings, shape);\n}\n");
  const std::string source =
      join_source(is_by_row ? "kernels/map/block_kernel.cuh" : "kernels/map/kernel.cuh",
                  {program, plan, entry_point}, call.kernel.bit_exact || is_exact);
  const int passes = config.row_passes + (column_pass ? 1 : 0);
  return {config,
          sides_of(graph),
          reduces_rows,
          is_by_row ? 1 : config.block_rows(),
          {name, source, threads, is_by_row ? summand_bytes(call, layout) : 0},
          text(is_by_row ? threads : config.lanes, " threads a row, ", config.vector, " columns a load, ",
               passes, passes == 1 ? " pass" : " passes")};
}

}  // namespace stretto::cuda
