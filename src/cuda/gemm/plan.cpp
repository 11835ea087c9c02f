#include "cuda/gemm/plan.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "cuda/bindings.hpp"
#include "cuda/codegen.hpp"
#include "cuda/gemm/operands.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::Graph;
using detail::KernelCall;
using detail::Op;

namespace {

constexpr int kMaxStages = 8;
// With fewer than four stages the mainloop stalls on memory. A fifth still helps, and beyond that the memory
// is better spent on wider subtiles.
constexpr int kEnoughStages = 4;
constexpr int kPlentyOfStages = 5;
constexpr int kMaxSlots = 8;
// With more reductions a GEMM takes many minutes to compile, far longer than the general path's kernel.
constexpr int kMaxReductions = 127;
constexpr double kKInCache = 2048;
// The K that the planner assumes when K is a count on the device. Such a K counts tokens, so like M it must
// not affect the choice of kernel.
constexpr int64_t kAssumedCountedK = 4096;
// A 128-byte swizzle repeats every 8 rows of a K-major tile, and spans 64 columns of an N-major one.
constexpr int kKMajorBoxStep = 8;
constexpr int kNMajorBoxWidth = 64;

/// The bytes that each output element moves through the epilogue buffer, and other costs of an epilogue.
struct Traffic {
  int input_bytes = 0;
  int output_bytes = 0;
  int widest_element = 2;
  int column_operands = 0;
  int buffer_bytes = 0;  // At most inputs plus outputs, because results overwrite operands.
  int quantized_copies = 0;

  explicit Traffic(const KernelCall& call) {
    std::map<int, int> unclaimed;  // By element size, the operands that no result overwrites yet.
    for (int i = 0; i < count_of(call.operands); ++i) {
      const Extent extent = call.kernel.graph.operands[i];
      if (extent == Extent::PerColumn) ++column_operands;
      if (extent != Extent::Tile) continue;
      const int bytes = size_of(call.operands[i].matrix.dtype);
      input_bytes += bytes;
      ++unclaimed[bytes];
    }
    buffer_bytes = input_bytes;
    for (const detail::Bound& result : call.results) {
      quantized_copies += count_of(result.quantized);
      if (result.is_only_quantized) continue;
      const int bytes = size_of(result.matrix.dtype);
      output_bytes += bytes;
      if (--unclaimed[bytes] < 0) buffer_bytes += bytes;
    }
    if (!unclaimed.empty()) widest_element = unclaimed.rbegin()->first;
  }
};

class Planner {
 public:
  Planner(const KernelCall& call, const GemmProblem& problem)
      : graph_(call.kernel.graph),
        problem_(problem),
        tuning_(problem.tuning),
        traffic_(call),
        sides_(sides_of(graph_)) {}

  [[nodiscard]] std::optional<abi::GemmConfig> best() const {
    std::optional<abi::GemmConfig> chosen;
    for (const TileChoice tile : kTiles) {
      const std::optional<abi::GemmConfig> config = configure(tile);
      if (config && (!chosen || cost(*config) < cost(*chosen))) chosen = config;
    }
    // An expert's weight gradient has a short K, and in FP8 nothing hides its stores. An epilogue buffer that
    // holds the whole tile then helps more than a fourth stage.
    if (chosen && chosen->is_scaled() && chosen->tiling == abi::Tiling::GroupedK &&
        chosen->stages == kEnoughStages) {
      divide_memory(*chosen, kEnoughStages - 1);
    }
    return chosen;
  }

 private:
  /// The estimated time for one row of tiles, or for all waves if M is known, in arbitrary units. The
  /// constants were fitted to the models of bench/harness/workloads.py.
  [[nodiscard]] double cost(const abi::GemmConfig& config) const {
    // Narrow tiles load more bytes for each multiplication, which matters once a wave's operands outgrow L2.
    double factor = 1;
    if (config.tile_width == 128) factor = config.is_scaled() && problem_.scale_rows > 1 ? 1.13 : 1.09;
    if (config.tile_width == 192) factor = config.is_scaled() ? 1.13 : 0.995;
    if (config.tile_width < 256) factor += 0.035 * std::max(0.0, std::log2(problem_.k_class / kKInCache));
    if (config.stages < kEnoughStages) factor *= 1.1;
    // With a gather loader the consumers have fewer registers, so tile operands slow the epilogue.
    const bool is_cramped = config.transport.gathers && traffic_.input_bytes > 0;
    if (is_cramped && config.tile_width > 128 && (!config.ping_pong || problem_.k_class <= kKInCache))
      factor *= 1.15;
    if (!config.ping_pong) {
      // Nothing hides a cooperative epilogue, so its time is modelled as extra K.
      const int output_bytes = traffic_.output_bytes * (config.tiling == abi::Tiling::Triangular ? 2 : 1);
      const double epilogue_as_k =
          (50.0 * traffic_.input_bytes + 20.0 * output_bytes + 6.0 * graph_.size()) / graph_.accumulators;
      // Results that wait in registers to be quantized compete with a wide tile's accumulators.
      if (traffic_.quantized_copies > 2 && config.tile_width > 128) factor *= 1 + 500.0 / problem_.k_class;
      // Storing rows to other ranks with a few warps is much slower than storing by TMA.
      if (config.transport.combines) factor *= 1 + 600.0 / problem_.k_class;
      factor *= (1 + epilogue_as_k / problem_.k_class) * (config.tile_width == 256 ? 1.0 : 1.05);
    }
    const bool unwanted = (tuning_.tile_width != 0 && tuning_.tile_width != config.tile_width) ||
                          (tuning_.ping_pong != 0 && (tuning_.ping_pong > 0) != config.ping_pong);
    int64_t tiles = ceil_div(problem_.columns, config.tile_width / graph_.accumulators);
    if (problem_.known_rows > 0)
      tiles = ceil_div(tiles * ceil_div(problem_.known_rows, abi::kTileRows), kDefaultSmCount);
    return static_cast<double>(tiles * config.tile_width) * factor * (unwanted ? 1000 : 1);
  }

  [[nodiscard]] std::optional<abi::GemmConfig> configure(TileChoice tile) const {
    if (tile.width % graph_.accumulators != 0) return std::nullopt;
    const int columns = tile.width / graph_.accumulators;
    if (graph_.head_size > 0 && columns % graph_.head_size != 0) return std::nullopt;
    const bool is_triangular = problem_.tiling == abi::Tiling::Triangular;
    if (is_triangular && abi::kClusterTile % columns != 0) return std::nullopt;
    if (problem_.is_precise && (tile.ping_pong || tile.width != abi::kPreciseWidth)) return std::nullopt;
    // In FP8 one warp group scales its sums while the other's wgmmas run, so both must work on the same tile.
    if (problem_.dtype == DType::Fp8 && tile.ping_pong) return std::nullopt;
    if (traffic_.quantized_copies > 0 && (columns % abi::kQuantizeTile != 0 || sides_ > 1))
      return std::nullopt;

    abi::GemmConfig config{};
    config.tiling = problem_.tiling;
    config.transport = problem_.transport;
    config.starts_at_diagonal = problem_.starts_at_diagonal;
    config.is_precise = problem_.is_precise;
    config.dtype = problem_.dtype;
    config.a_k_major = problem_.a_k_major;
    config.b_k_major = problem_.b_k_major;
    config.terms = problem_.terms;
    config.segments = problem_.segments;
    config.tile_width = tile.width;
    config.ping_pong = tile.ping_pong;
    config.cluster = tuning_.cluster == 1 && !is_triangular ? 1 : 2;
    config.column_values = traffic_.column_operands * columns;

    const int whole = problem_.segments > 1 ? std::gcd(columns, problem_.segment_alignment) : columns;
    config.box_width = problem_.b_k_major ? std::gcd(whole, tile.width / config.cluster) : kNMajorBoxWidth;
    if (whole % config.box_width != 0 || config.box_width % kKMajorBoxStep != 0) return std::nullopt;
    config.scale_columns = std::gcd(whole, problem_.scale_rows);

    std::optional<abi::GemmConfig> best;
    // Rows sent to other ranks prefer subtiles of 64 columns, because whole cache lines use the link best.
    for (const int subtile_width : {tuning_.subtile_width, config.transport.combines ? 64 : 0, 32, 16}) {
      const int span = graph_.head_size > 0 ? side_run_of(graph_) : columns;
      const bool usable = (subtile_width == 16 || subtile_width == 32 || subtile_width == 64) &&
                          span % subtile_width == 0 &&
                          subtile_width * traffic_.widest_element <= abi::kSwizzleBytes;
      config.subtile_width = subtile_width;
      if (!usable || !divide_memory(config)) continue;
      if (subtile_width == tuning_.subtile_width) return config;
      if (!best || std::min(config.stages, kPlentyOfStages) > best->stages) best = config;
    }
    return best;
  }

  /// Divides shared memory. The mainloop gets as many stages as leave the epilogue buffer two slots, so that
  /// its copies overlap its arithmetic. The buffer gets the rest. Returns false if nothing fits.
  bool divide_memory(abi::GemmConfig& config, int max_stages = kMaxStages) const {
    config.step_bytes = abi::kWgmmaRows * config.subtile_width * sides_ * traffic_.buffer_bytes;
    const int steps = config.tile_width / graph_.accumulators / (config.subtile_width * sides_);
    const int max_slots = traffic_.buffer_bytes > 0 ? std::min(steps, kMaxSlots) : 0;
    for (config.stages = tuning_.stages > 0 ? tuning_.stages : max_stages; config.stages >= 2;
         --config.stages) {
      const int min_slots = std::min(max_slots, config.stages > 2 ? 2 : 1);
      for (config.slots = max_slots; config.slots >= min_slots; --config.slots) {
        if (steps % abi::at_least_one(config.slots) == 0 && config.shared_bytes() <= kMaxSharedBytes)
          return true;
      }
    }
    return false;
  }

  const Graph& graph_;
  const GemmProblem& problem_;
  const detail::Tuning& tuning_;
  Traffic traffic_;
  int sides_;
};

/// The GEMM cannot run such a reduction, because it reduces a head before that head's tile operands have
/// arrived.
bool head_reduction_reads_tiles(const Graph& graph) {
  const std::vector<bool> reads_tiles = graph.dependent_on(
      [&](int node) { return graph[node].op == Op::Operand && graph[node].extent == Extent::Tile; });
  for (int node = 0; node < graph.size(); ++node) {
    if (graph[node].reduces(Over::Head) && reads_tiles[node]) return true;
  }
  return false;
}

bool is_grouped(const abi::GemmConfig& config) {
  return config.tiling == abi::Tiling::GroupedRows || config.tiling == abi::Tiling::GroupedK;
}

abi::Tiling tiling_of(const KernelCall& call) {
  if (call.grouping != nullptr)
    return call.grouping->axis == detail::Grouping::Axis::Rows ? abi::Tiling::GroupedRows
                                                               : abi::Tiling::GroupedK;
  if (!call.batch) return abi::Tiling::Dense;
  return call.batch->is_symmetric ? abi::Tiling::Triangular : abi::Tiling::Batched;
}

std::string name_of(abi::Tiling tiling) {
  return std::array{"Dense", "Batched", "Triangular", "GroupedRows", "GroupedK"}.at(static_cast<int>(tiling));
}

std::string literal(const abi::Transport& transport) {
  return text("{.gathers = ", transport.gathers, ", .dispatch = abi::DispatchMode::",
              std::array{"None", "ForLater", "ForA"}.at(static_cast<int>(transport.dispatch)),
              ", .combines = ", transport.combines, ", .transposes_results = ", transport.transposes_results,
              "}");
}

std::string features_of(const abi::GemmConfig& config) {
  return text(config.tiling == abi::Tiling::Triangular ? ", mirrored" : "",
              is_grouped(config) ? ", grouped" : "", config.transport.gathers ? ", gathering" : "",
              config.dispatches() ? ", dispatching" : "", config.transport.combines ? ", combining" : "",
              config.is_scaled() ? ", fp8" : "");
}

KernelSource source_of(const KernelCall& call, const abi::GemmConfig& config, bool is_exact) {
  const std::string name = "stretto_gemm_" + call.kernel.graph.name;
  const std::string program = program_struct("Program", call.kernel.graph, access_of(call),
                                             call.kernel.bit_exact ? Math::Precise : Math::Fast);
  const std::string plan = text(
      "struct Plan : Program {\n  static constexpr abi::GemmConfig kGemm = {\n      .tiling = abi::Tiling::",
      name_of(config.tiling), ",\n      .transport = ", literal(config.transport),
      ",\n      .starts_at_diagonal = ", config.starts_at_diagonal, ", .is_precise = ", config.is_precise,
      ",\n      .dtype = ", name_in_source(config.dtype), ", .a_k_major = ", config.a_k_major,
      ", .b_k_major = ", config.b_k_major, ", .terms = ", config.terms, ", .segments = ", config.segments,
      ",\n      .tile_width = ", config.tile_width, ", .box_width = ", config.box_width,
      ", .ping_pong = ", config.ping_pong, ", .cluster = ", config.cluster, ", .stages = ", config.stages,
      ",\n      .subtile_width = ", config.subtile_width, ", .step_bytes = ", config.step_bytes,
      ", .slots = ", config.slots, ", .column_values = ", config.column_values,
      ", .scale_columns = ", config.scale_columns, "};\n};\n");
  const std::string entry_point =
      text("extern \"C\" __global__ void __launch_bounds__(", config.threads(), ", 1) ", name, "(\n",
           "    const __grid_constant__ Layout<Plan>::Maps maps,\n",
           "    const __grid_constant__ Bindings<Plan> bindings,\n",
           "    const __grid_constant__ abi::GemmShape shape,\n",
           "    const __grid_constant__ Layout<Plan>::Fp8Operands fp8_operands) {\n",
           "  GemmKernel<Plan>::run(maps, bindings, shape, fp8_operands);\n}\n");
  return {
      name,
      join_source("kernels/gemm/kernel.cuh", {program, plan, entry_point}, call.kernel.bit_exact || is_exact),
      config.threads(),
      config.shared_bytes(),
      config.cluster,
      "gemm"};
}

}  // namespace

GemmProblem GemmProblem::of(const KernelCall& call, const detail::Tuning& tuning) {
  const Product& product = *call.product;
  const std::vector<Matrix>& b = product.terms[0].b;
  const int segments = count_of(b) / call.kernel.graph.accumulators;
  int64_t alignment = 256;
  for (int segment = 0; segment + 1 < segments; ++segment) alignment = std::gcd(alignment, b[segment].rows);
  // K is reduced a little before rounding up, so that a LoRA adapter's short term does not double its class.
  const int64_t nearly_k = detail::k_of(product) * 15 / 16;
  const auto k = static_cast<unsigned>(product.depth_count ? kAssumedCountedK
                                                           : std::clamp<int64_t>(nearly_k, 1024, 16384));
  const bool is_weight_gradient =
      b[0].dtype == DType::Fp8 && b[0].scales.rows.block == 1 && call.grouping == nullptr;
  return {tiling_of(call),
          transport_of(call),
          call.batch && call.batch->starts_at_diagonal,
          call.batch && call.batch->is_precise,
          b[0].dtype,
          is_k_major(call, false),
          is_k_major(call, true),
          static_cast<int>(b[0].scales.rows.block),
          count_of(product.terms),
          segments,
          static_cast<int>(alignment),
          call.columns,
          is_weight_gradient ? call.rows : 0,
          static_cast<int>(std::bit_ceil(k)),
          tuning};
}

void GemmProblem::add_to(std::string& key) const {
  add_to_key(key, tiling, transport.gathers, transport.dispatch, transport.combines,
             transport.transposes_results, starts_at_diagonal, is_precise, dtype, a_k_major, b_k_major,
             scale_rows, terms, segments, segment_alignment, columns, known_rows, k_class, tuning.tile_width,
             tuning.ping_pong, tuning.cluster, tuning.stages, tuning.subtile_width);
}

GemmPlan plan_gemm(const KernelCall& call, const GemmProblem& problem, bool is_exact) {
  const Graph& graph = call.kernel.graph;
  if (problem.terms > abi::kMaxTerms || problem.segments > abi::kMaxSegments) {
    return {text("a product may have ", abi::kMaxTerms, " terms of ", abi::kMaxSegments, " segments")};
  }
  if (count_of(call.kernel.graph.reductions()) > kMaxReductions)
    return {text("the epilogue has more than ", kMaxReductions, " reductions")};
  if (head_reduction_reads_tiles(graph)) return {"a per-head reduction reads a tile operand"};
  const std::optional<abi::GemmConfig> config = Planner(call, problem).best();
  if (!config) {
    return {text("no tile fits ", graph.accumulators, " accumulator(s)",
                 graph.head_size > 0 ? text(" with heads of ", graph.head_size) : "",
                 problem.segments > 1 ? text(" in segments aligned to ", problem.segment_alignment) : "",
                 " and the epilogue's tiles")};
  }
  return {
      std::nullopt, *config, source_of(call, *config, is_exact),
      text(abi::kTileRows, 'x', config->tile_width, config->ping_pong ? " ping-pong" : " cooperative",
           ", cluster ", config->cluster, ", ", config->stages, " stages, an epilogue buffer of ",
           config->slots, " x ", config->subtile_width, " columns", features_of(*config),
           config->is_precise ? ", precise" : "", has_quantized_copy(call.results) ? ", quantizing" : "")};
}

int64_t count_tiles(const KernelCall& call, const abi::GemmConfig& config) {
  const int64_t rows = ceil_div(call.rows, int64_t{config.cluster} * abi::kTileRows);
  const int64_t columns = config.tile_width / call.kernel.graph.accumulators;
  if (config.tiling == abi::Tiling::GroupedK)
    return call.grouping->groups.count * rows * ceil_div(call.columns, columns);
  if (config.tiling != abi::Tiling::Triangular) return rows * ceil_div(call.columns, columns);
  return rows * (call.columns / abi::kClusterTile + 1) / 2 * (abi::kClusterTile / columns);
}

int64_t choose_clusters(const abi::GemmConfig& config, int64_t tiles, int resident_clusters) {
  // Only the device knows how many tiles a grouped GEMM has, or how long each takes.
  if (is_grouped(config))
    return config.dispatches() ? resident_clusters : std::min<int64_t>(tiles, resident_clusters);
  // These tiles differ in K. If the waves lined up with the batch's products, one cluster would get all the
  // long ones.
  if (config.starts_at_diagonal) return std::min<int64_t>(tiles, resident_clusters);
  // Use the fewest clusters that need no more waves than the whole GPU would. Equal waves tend to line up
  // with the raster groups, and so load less.
  return ceil_div(tiles, ceil_div(tiles, int64_t{resident_clusters}));
}

int choose_raster_group(const abi::GemmConfig& config, const detail::Tuning& tuning) {
  // With this many rows a wave of tiles is about square, which loads the least. Half or twice as many is a
  // little slower.
  constexpr int kRasterGroupRows = 2048;
  return tuning.raster_group > 0 ? tuning.raster_group : kRasterGroupRows / (config.cluster * abi::kTileRows);
}

}  // namespace stretto::cuda
