#include "cuda/narrow/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "backend/decoding.hpp"
#include "cuda/bindings.hpp"
#include "cuda/codegen.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda::narrow {

using abi::narrow::Config;
using abi::narrow::kOctet;
using detail::Bound;
using detail::Graph;
using detail::KernelCall;

namespace {

static_assert(abi::narrow::kMaxTerms == abi::kMaxTerms && abi::narrow::kMaxSegments == abi::kMaxSegments);

/// Beyond this, the two kernels would round a column's index differently.
constexpr int64_t kMaxColumns = int64_t{1} << std::numeric_limits<float>::digits;
constexpr int kMaxWidth = 256;
constexpr int kMaxScaledWidth = 128;  // With FP8 each sum is held twice.
constexpr int kLargestCluster = 8;
constexpr int kFragmentWidth = 16;
constexpr int kMaxDepth = 8;
constexpr int kMinStages = 3;
/// A stage takes at most this share of a block's shared memory, unless it has only one K block.
constexpr int kStagesInBudget = 5;
/// With this much shared memory, two blocks fit on an SM.
constexpr int kHalfSharedBytes = 113 * 1024;
/// What one SM takes in from L2, and what all take in from memory.
constexpr double kSmBytesPerCycle = 45;
constexpr double kMemoryBytesPerCycle = 2400;

bool reduces(const Graph& graph, Over over) {
  return std::ranges::any_of(graph.nodes, [=](const detail::Node& node) { return node.reduces(over); });
}

/// Whether a term's K blocks and octets are all whole, so that one box can have several of each.
bool can_be_deep(const Term& term, const Config& config) {
  return term.a.columns % config.block_k() == 0 && term.a.columns / config.block_k() >= config.depth &&
         std::ranges::all_of(term.b, [](const Matrix& b) { return b.rows % kOctet == 0; });
}

class Planner {
 public:
  Planner(const KernelCall& call, const abi::GemmConfig& trained, int sm_count)
      : call_(call),
        graph_(call.kernel.graph),
        access_(access_of(call)),
        trained_(trained),
        sm_count_(sm_count) {}

  [[nodiscard]] std::optional<Config> best() const {
    const auto all_rows = static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>(call_.rows, kOctet)));
    const int max_positions =
        (trained_.is_scaled() ? kMaxScaledWidth : kMaxWidth) / graph_.accumulators / sides_of(graph_);
    std::optional<Config> chosen;
    for (int rows = std::min(all_rows, abi::kTileRows); rows >= std::min(all_rows, abi::kWarpRows);
         rows /= 2) {
      for (int positions = kOctet; positions <= max_positions; positions += kOctet) {
        const std::optional<Config> config = configure(rows, positions);
        if (config && (!chosen || cost_of(*config) < cost_of(*chosen))) chosen = config;
      }
    }
    return chosen && cost_of(*chosen) < cost_of_training() ? chosen : std::nullopt;
  }

  [[nodiscard]] int64_t blocks_of(const Config& config) const {
    const int64_t columns = int64_t{config.cluster} * config.sides * config.positions;
    return ceil_div(call_.rows, config.rows) * ceil_div(call_.columns, columns) * config.cluster;
  }

  /// A single wave takes whole SMs. Otherwise the blocks of the next launch would start beside it, and two of
  /// them would often land together. With several waves, two blocks on an SM hide each other's ends.
  [[nodiscard]] int budget_of(const Config& config) const {
    Config shallow = config;
    shallow.depth = 1;
    const bool pairs_up = blocks_of(config) > sm_count_ && config.groups() == 1 &&
                          shallow.shared_bytes(kMinStages) <= kHalfSharedBytes;
    return pairs_up ? kHalfSharedBytes : kMaxSharedBytes;
  }

 private:
  /// Has no value if such a tile cannot reduce as the training GEMM does, or does not fit.
  [[nodiscard]] std::optional<Config> configure(int rows, int positions) const {
    Config config{.dtype = trained_.dtype,
                  .rows = rows,
                  .positions = positions,
                  .sides = sides_of(graph_),
                  .accumulators = graph_.accumulators,
                  .box = box_of(positions),
                  .cluster = 1,
                  .shares_head = false,
                  .reductions = count_of(graph_.reductions()),
                  .operand_bytes = 0,
                  .depth = 1,
                  .terms = trained_.terms,
                  .segments = trained_.segments};
    if (!form_cluster(config)) return std::nullopt;
    for (const abi::Access& operand : access_.operands) config.operand_bytes += config.bytes_of(operand);
    const int budget = budget_of(config);
    if (config.shared_bytes(kMinStages) > budget) return std::nullopt;
    const int room = (budget - config.stages_offset()) / kStagesInBudget;
    config.depth =
        static_cast<int>(std::bit_floor<unsigned>(std::clamp(room / config.stage_bytes(), 1, kMaxDepth)));
    while (config.depth > 1 && !can_be_deep(call_.product->terms.front(), config)) config.depth /= 2;
    return config;
  }

  [[nodiscard]] int box_of(int positions) const {
    int64_t box = std::gcd(positions, sides_of(graph_) > 1 ? side_run_of(graph_) : 0);
    for (int segment = 0; segment + 1 < trained_.segments; ++segment)
      box = std::gcd(box, call_.product->terms.front().b[segment].rows);
    return static_cast<int>(trained_.is_scaled() ? std::gcd(box, abi::kFp8Block) : box);
  }

  /// Gives the columns of each reduction to one block or one cluster. Returns false if that is impossible.
  bool form_cluster(Config& config) const {
    if (config.sides > 1 && config.reductions > 0 && config.positions % kFragmentWidth != 0) return false;
    const int columns = config.sides * config.positions;
    const bool reduces_heads = reduces(graph_, Over::Head);
    const bool reduces_rows = reduces(graph_, Over::Row);
    if (!reduces_rows && (!reduces_heads || columns % graph_.head_size == 0)) return true;
    const int shared = reduces_rows ? trained_.tile_width / graph_.accumulators : graph_.head_size;
    if (shared == columns) return true;
    config.cluster = shared / columns;
    config.shares_head = reduces_heads;
    return shared % columns == 0 && config.cluster <= kLargestCluster && !(reduces_heads && reduces_rows) &&
           config.reductions <= abi::narrow::kMaxSharedReductions;
  }

  /// The cycles that an SM needs for one 16-bit element of K. The tensor cores read A from shared memory, so
  /// a narrow wgmma is slower than its arithmetic.
  static double cycles_of(int groups, int width, int loaded_rows) {
    const double of_wgmma = groups * std::max(width / 32.0, 1 + width / 64.0);
    return std::max(of_wgmma, 2 * (loaded_rows + width) / kSmBytesPerCycle);
  }
  [[nodiscard]] double cycles_of_memory() const {
    return 2.0 * static_cast<double>(graph_.accumulators * call_.columns) / kMemoryBytesPerCycle;
  }

  /// Among tiles that are bound by memory, the one that loads its SMs least has the shortest ends.
  [[nodiscard]] double cost_of(const Config& config) const {
    // A cluster lies in one group of SMs. Most such groups have 16 or 18, but one may have fewer.
    constexpr int kGroupSms = 16;
    const int clusters = config.cluster <= 2 ? sm_count_ / config.cluster
                                             : (sm_count_ / kGroupSms - 1) * (kGroupSms / config.cluster) + 1;
    const int64_t waves = ceil_div(blocks_of(config) / config.cluster, std::max(clusters, 1));
    const double cycles =
        static_cast<double>(waves) * cycles_of(config.groups(), config.width(), config.rows);
    return std::max(cycles, cycles_of_memory()) + kWeightOfEnds * cycles;
  }

  [[nodiscard]] double cost_of_training() const {
    const int64_t clusters = ceil_div(graph_.accumulators * call_.columns, trained_.tile_width) *
                             ceil_div(call_.rows, int64_t{trained_.cluster} * abi::kTileRows);
    const int64_t waves = ceil_div(clusters * trained_.cluster, sm_count_);
    const double cycles =
        static_cast<double>(waves) * cycles_of(abi::kConsumerGroups, trained_.tile_width, 0);
    return (1 + kWeightOfEnds) * std::max(cycles, cycles_of_memory());
  }

  static constexpr double kWeightOfEnds = 0.1;

  const KernelCall& call_;
  const Graph& graph_;
  ProgramAccess access_;
  const abi::GemmConfig& trained_;
  int sm_count_;
};

abi::narrow::Shape shape_of(const KernelCall& call, const Config& config, int budget) {
  abi::narrow::Shape shape{};
  shape.rows = static_cast<int>(call.rows);
  shape.columns = static_cast<int>(call.columns);
  shape.row_tiles = abi::ceil_div(shape.rows, config.rows);
  int steps = 0;
  for (int index = 0; index < config.terms; ++index) {
    const Term& term = call.product->terms[index];
    shape.terms[index] = {static_cast<int>(ceil_div(term.a.columns, config.block_k())),
                          can_be_deep(term, config) ? config.depth : 1};
    steps += abi::ceil_div(shape.terms[index].blocks, shape.terms[index].depth);
  }
  shape.stages =
      std::min({(budget - config.shared_bytes(0)) / config.stage_bytes(), steps, abi::narrow::kMaxStages});
  for (int segment = 1; segment < config.segments; ++segment) {
    shape.segment_start[segment] =
        shape.segment_start[segment - 1] + static_cast<int>(call.product->terms.front().b[segment - 1].rows);
  }
  return shape;
}

/// CuTe has most widths only in a header that is slow to compile.
std::string wgmma_in_source(const Config& config) {
  const int count = config.width() / 2;
  std::string names;
  std::string operands;
  for (int i = 0; i < count; ++i) {
    names += text(i > 0 ? ", %" : "%", i);
    operands += text(i > 0 ? ", " : "", "\"+f\"(sums[", i, "])");
  }
  const char* half = config.dtype == DType::BFloat16 ? "k16.f32.bf16.bf16" : "k16.f32.f16.f16";
  return text("  static STRETTO_DEVICE void wgmma(uint64_t a, uint64_t b, float (&sums)[", count,
              "], bool adds) {\n", "    asm volatile(\"{ .reg .pred adds; setp.ne.s32 adds, %", count + 2,
              ", 0;\"\n", "        \"wgmma.mma_async.sync.aligned.m64n", config.width(),
              config.is_scaled() ? "k32.f32.e4m3.e4m3" : half, " {", names, "}, %", count, ", %", count + 1,
              ", adds, 1, 1", config.is_scaled() ? "" : ", 0, 0", "; }\"\n        : ", operands,
              "\n        : \"l\"(a), \"l\"(b), \"r\"(int{adds}));\n  }\n");
}

std::string source_of(const KernelCall& call, const std::string& name, const Config& config, int blocks_on_sm,
                      bool is_exact) {
  const std::string program = program_struct("Program", call.kernel.graph, access_of(call),
                                             call.kernel.bit_exact ? Math::Precise : Math::Fast);
  const std::string plan =
      text("struct Plan : Program {\n  static constexpr abi::narrow::Config kNarrow = {\n      .dtype = ",
           name_in_source(config.dtype), ", .rows = ", config.rows, ", .positions = ", config.positions,
           ", .sides = ", config.sides, ", .accumulators = ", config.accumulators, ", .box = ", config.box,
           ",\n      .cluster = ", config.cluster, ", .shares_head = ", config.shares_head,
           ", .reductions = ", config.reductions, ", .operand_bytes = ", config.operand_bytes,
           ",\n      .depth = ", config.depth, ", .terms = ", config.terms, ", .segments = ", config.segments,
           "};\n", wgmma_in_source(config), "};\n");
  const std::string entry_point =
      text("extern \"C\" __global__ void __launch_bounds__(", config.threads(), ", ", blocks_on_sm, ") ",
           name, "(\n", "    const __grid_constant__ narrow::Layout<Plan>::Maps maps,\n",
           "    const __grid_constant__ Bindings<Plan> bindings,\n",
           "    const __grid_constant__ abi::narrow::Shape shape,\n",
           "    const __grid_constant__ narrow::Layout<Plan>::Fp8Operands fp8_operands) {\n",
           "  narrow::Kernel<Plan>::run(maps, bindings, shape, fp8_operands);\n}\n");
  return join_source("kernels/narrow/kernel.cuh", {program, plan, entry_point},
                     call.kernel.bit_exact || is_exact);
}

}  // namespace

bool can_run(const KernelCall& call, const abi::GemmConfig& trained) {
  // The training GEMM adds to a result after it has rounded its own part.
  const auto is_plain = [](const Bound& result) {
    return result.store == Store::Overwrite && result.quantized.empty();
  };
  const bool has_plain_scales =
      !trained.is_scaled() || call.product->terms.front().b.front().scales.rows.block == abi::kFp8Block;
  return call.rows <= detail::kFewRows && call.columns <= kMaxColumns && call.row_count == nullptr &&
         trained.tiling == abi::Tiling::Dense && has_plain_scales && trained.a_k_major && trained.b_k_major &&
         std::ranges::all_of(call.results, is_plain) && !reduces(call.kernel.graph, Over::Column);
}

std::optional<Plan> plan(const KernelCall& call, const abi::GemmConfig& trained, int sm_count,
                         bool is_exact) {
  const Planner planner(call, trained, sm_count);
  const std::optional<Config> config = planner.best();
  if (!config) return std::nullopt;
  const int budget = planner.budget_of(*config);
  const abi::narrow::Shape shape = shape_of(call, *config, budget);
  const int64_t blocks = planner.blocks_of(*config);
  const std::string name = "stretto_narrow_" + call.kernel.graph.name;
  return Plan{*config,
              shape,
              blocks,
              {name, source_of(call, name, *config, kMaxSharedBytes / budget, is_exact), config->threads(),
               config->shared_bytes(shape.stages), config->cluster > 1 ? config->cluster : 0, "gemm"},
              text(config->rows, 'x', config->width(), " narrow, ", blocks, " blocks, cluster ",
                   config->cluster, ", ", shape.stages, " stages of ", config->depth * config->block_k(),
                   config->is_scaled() ? ", fp8" : "")};
}

}  // namespace stretto::cuda::narrow
