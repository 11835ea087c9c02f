#include "cuda/gemv/gemv.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "cuda/bindings.hpp"
#include "cuda/codegen.hpp"
#include "cuda/tensor_map.hpp"
#include "kernels/gemv/abi.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::Grouping;
using detail::KernelCall;
using detail::Tuning;
using namespace abi::gemv;  // NOLINT(*-using-namespace): it is this file's other half.

namespace {

// The kernel dequantizes the weights again for every kTokens rows. Beyond this many rows, it is cheaper to
// dequantize them once into scratch memory.
constexpr int64_t kMaxRows = 128;
constexpr int kMaxTiles = 8;
constexpr int kLargestCluster = 8;
constexpr int kMinStages = 4;
constexpr int kMaxStages = 16;
// The bytes of codes that a block keeps in flight. More would only delay the first stage.
constexpr int kCodeBytesInFlight = 64 * 1024;

/// Views the weights' codes as a matrix of bytes.
Matrix codes_of(const Matrix& weights) {
  return {weights.data, DType::Fp8, weights.rows, weights.columns / 2, weights.row_stride / 2, 1};
}

Matrix scales_of(const Matrix& weights) {
  return {detail::first_scale(weights), DType::Fp8, weights.rows, weights.columns / abi::kNvFp4Block,
          weights.scales.rows.stride,   1};
}

bool has_aligned_scales(const Matrix& weights) { return aligned_pitch(scales_of(weights)).has_value(); }

bool is_loadable(const Matrix& weights) {
  const detail::Scales& scales = weights.scales;
  if (weights.dtype != DType::NvFp4 || !detail::is_stored_by_rows(weights) || weights.rows == 0) return false;
  const auto scale_offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(detail::first_scale(weights))) |
                             scales.rows.stride | scales.matrix_stride;
  return aligned_pitch(codes_of(weights)) && scales.columns.block == abi::kNvFp4Block &&
         scales.columns.stride == 1 && scales.rows.outer_stride == 0 &&
         scale_offsets % (kScaleBytes / kSlices) == 0;
}

bool is_loadable(const Term& term) {
  const Matrix& a = term.a;
  return is_half(a.dtype) && a.rows > 0 && a.columns > 0 && a.columns % kSliceK == 0 && aligned_pitch(a) &&
         std::all_of(term.b.begin(), term.b.end(), [](const Matrix& b) { return is_loadable(b); });
}

bool fits_gemv(const Grouping& grouping) {
  return grouping.unpadded_rows && *grouping.unpadded_rows <= kMaxRows * grouping.groups.count &&
         !grouping.dispatch && !grouping.combine &&
         bytes_of(DType::NvFp4, grouping.stride) % kAlignmentBytes == 0;
}

bool is_elementwise(const KernelCall& call) {
  const detail::Graph& graph = call.kernel.graph;
  const auto is_tile = [](const detail::Output& output) { return output.extent == Extent::Tile; };
  return call.kernel.graph.reductions().empty() && sides_of(graph) == 1 && !pairs_neighbours(graph) &&
         !has_quantized_copy(call.results) &&
         std::all_of(graph.outputs.begin(), graph.outputs.end(), is_tile);
}

int64_t column_blocks(const KernelCall& call, const Config& config) {
  return ceil_div(call.columns, config.columns() / call.kernel.graph.accumulators) * config.cluster;
}

/// The bytes that the busiest SM loads. A block's fixed start-up and finishing time is counted as bytes too.
int64_t cost_of(const KernelCall& call, const Config& config, int sm_count) {
  constexpr int64_t kBlockCost = int64_t{64} * 1024;
  const int64_t steps = ceil_div(ceil_div(detail::k_of(*call.product), kBlockK), config.cluster);
  const int64_t step_bytes = config.stage_bytes() - kTokenBytes / 2;
  return ceil_div(column_blocks(call, config), sm_count) *
         (steps * step_bytes + kBlockCost + (config.cluster - 1) * kBlockCost / 4);
}

/// The choice does not depend on the number of rows, so a new token count compiles nothing.
Config choose_config(const KernelCall& call, const Tuning& tuning, int sm_count) {
  const int accumulators = call.kernel.graph.accumulators;
  const std::vector<Matrix>& b = call.product->terms.front().b;
  Config best{.dtype = call.product->terms.front().a.dtype,
              .tiles = kMaxTiles / 2,
              .bands = kMaxAccumulators,
              .teams = 1,
              .cluster = 1,
              .stages = 3,
              .is_grouped = call.grouping != nullptr,
              .is_all_tma = call.grouping == nullptr && std::all_of(b.begin(), b.end(), has_aligned_scales)};
  // A grouped product has many short blocks. With this configuration two fit on an SM, and hide each other's
  // start-up.
  if (best.is_grouped) return best;

  Config config = best;
  config.bands = accumulators;
  config.teams = kMaxAccumulators / config.bands;
  int64_t min_cost = std::numeric_limits<int64_t>::max();
  for (config.cluster = 1; config.cluster <= 2; ++config.cluster) {
    for (config.tiles = 1; config.tiles <= kMaxTiles; ++config.tiles) {
      const int64_t cost = cost_of(call, config, sm_count);
      if (cost < min_cost) best = config;
      min_cost = std::min(min_cost, cost);
    }
  }
  if (tuning.tile_width > 0)
    best.tiles = std::clamp(tuning.tile_width / best.bands / kTileColumns, 1, kMaxTiles);
  if (tuning.cluster > 0)
    best.cluster = static_cast<int>(std::bit_floor<unsigned>(std::min(tuning.cluster, kLargestCluster)));
  const int stages =
      tuning.stages > 0 ? tuning.stages : std::max(kMinStages, kCodeBytesInFlight / best.code_bytes());
  best.stages = static_cast<int>(round_up(std::min(stages, kMaxStages), best.teams));
  while (best.shared_bytes() > kMaxSharedBytes) best.stages -= best.teams;
  return best;
}

struct Plan {
  KernelSource source;
  std::string description;
};

Plan plan_for(const KernelCall& call, const Config& config) {
  const std::string name = "stretto_gemv_" + call.kernel.graph.name;
  const std::string program = program_struct("Program", call.kernel.graph, access_of(call),
                                             call.kernel.bit_exact ? Math::Precise : Math::Fast);
  const std::string plan =
      text("struct Plan : Program {\n  static constexpr abi::gemv::Config kGemv = {\n      .dtype = ",
           name_in_source(config.dtype), ", .tiles = ", config.tiles, ", .bands = ", config.bands,
           ", .teams = ", config.teams, ", .cluster = ", config.cluster, ", .stages = ", config.stages,
           ", .is_grouped = ", config.is_grouped, ", .is_all_tma = ", config.is_all_tma, "};\n};\n");
  const std::string entry_point = text("extern \"C\" __global__ void __launch_bounds__(", config.threads(),
                                       ", ", config.is_grouped ? 2 : 1, ") ", name, "(\n",
                                       "    const __grid_constant__ Bindings<Plan> bindings,\n",
                                       "    const __grid_constant__ abi::gemv::Problem problem) {\n",
                                       "  gemv::Kernel<Plan>(bindings, problem).run();\n}\n");
  // Asking for over half of the shared memory gives each block its own SM. Otherwise blocks that start under
  // an earlier kernel pair up on the first free SMs. Sharing an SM with the next launch's blocks gains a
  // tenth at best, and loses a third whenever two of them land together.
  const int shared_bytes = std::max(config.shared_bytes(), config.is_grouped ? 0 : kMaxSharedBytes / 2 + 1);
  return {{name, join_source("kernels/gemv/kernel.cuh", {program, plan, entry_point}, call.kernel.bit_exact),
           config.threads(), shared_bytes, config.cluster, "gemm"},
          text(kTokens, 'x', config.columns(), " gemv, cluster ", config.cluster, ", ", config.stages,
               " stages, nvfp4", config.is_grouped ? ", grouped" : "")};
}

Problem problem_of(const KernelCall& call, const Config& config) {
  const Term& term = call.product->terms.front();
  Problem problem{};
  problem.a = static_cast<const char*>(term.a.data);
  problem.a_pitch = aligned_pitch(term.a).value();
  problem.rows = static_cast<int>(call.rows);
  problem.columns = static_cast<int>(call.columns);
  problem.k = static_cast<int>(term.a.columns);
  problem.row_count = call.row_count;
  if (config.is_all_tma) problem.a_map = tensor_map(term.a, token_box_rows(problem.rows), kSliceK);
  std::optional<Stacked> stack;
  if (const Grouping* grouping = call.grouping) {
    stack = {grouping->groups.count, bytes_of(DType::NvFp4, grouping->stride)};
    if (grouping->sources) problem.sources = static_cast<const abi::Index*>(grouping->sources->data);
    problem.runs = grouping->groups.runs;
    problem.spans = grouping->groups.spans;
  }
  for (int i = 0; i < count_of(term.b); ++i) {
    const Matrix& b = term.b[i];
    problem.weights[i] = {
        tensor_map(codes_of(b), config.band_columns(), abi::kSwizzleBytes, stack),
        config.is_all_tma ? tensor_map(scales_of(b), config.band_columns(), kScaleBytes) : abi::TensorMap{},
        static_cast<const unsigned char*>(detail::first_scale(b)),
        b.scales.outer,
        b.scales.rows.stride,
        b.scales.matrix_stride};
  }
  return problem;
}

}  // namespace

bool fits_gemv(const Product& product) {
  return !product.depth_count &&
         std::all_of(product.terms.begin(), product.terms.end(),
                     [](const Term& term) { return term.a.rows <= kMaxRows && is_loadable(term); });
}

bool runs_as_gemv(const KernelCall& call) {
  const Product& product = *call.product;
  const Term& term = product.terms.front();
  const int accumulators = call.kernel.graph.accumulators;
  return term.b.front().dtype == DType::NvFp4 && product.terms.size() == 1 && !call.batch &&
         count_of(term.b) == accumulators && accumulators <= kMaxAccumulators && is_elementwise(call) &&
         (call.grouping != nullptr ? fits_gemv(*call.grouping) && is_loadable(term) : fits_gemv(product));
}

void run_gemv(Launcher& launcher, const KernelCall& call, const Tuning& tuning) {
  static Memo<Plan> plans;
  const Config config = choose_config(call, tuning, launcher.sm_count());
  std::string key = key_of(call);
  add_to_key(key, config.dtype, config.tiles, config.bands, config.teams, config.cluster, config.stages,
             config.is_grouped, config.is_all_tma);
  const Plan& plan = plans.get(key, [&] { return plan_for(call, config); });
  const Kernel* kernel = launcher.load(plan.source, plan.description);
  if (kernel == nullptr) return;

  std::vector<abi::Binding> bindings = bindings_of(call, {});
  Problem problem = problem_of(call, config);
  std::array<void*, 2> arguments = {bindings.data(), &problem};
  kernel->launch(
      launcher.stream(),
      {column_blocks(call, config), ceil_div(call.rows, config.is_grouped ? abi::kTileRows : kTokens)},
      arguments);
}

}  // namespace stretto::cuda
