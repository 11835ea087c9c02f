// The CUDA back end plans, compiles and launches a program's kernels. Plans and compiled kernels are cached,
// so a repeated call only launches.
#include "cuda/cuda_backend.hpp"

#include <array>
#include <bit>

#include "backend/diagnostics.hpp"
#include "cuda/bindings.hpp"
#include "cuda/cublas.hpp"
#include "cuda/download.hpp"
#include "cuda/gemm/formats.hpp"
#include "cuda/gemm/operands.hpp"
#include "cuda/gemm/plan.hpp"
#include "cuda/gemm/saved_tuning.hpp"
#include "cuda/gemm/tile_counters.hpp"
#include "cuda/gemm/tuner.hpp"
#include "cuda/gemv/gemv.hpp"
#include "cuda/launcher.hpp"
#include "cuda/map/plan.hpp"
#include "cuda/narrow/narrow.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::Buffer;
using detail::KernelCall;
using detail::Tuning;

namespace {

// A map kernel without row reductions splits rows longer than this among several blocks.
constexpr int64_t kBlockColumns = 16384;

class CudaBackend final : public detail::Backend {
 public:
  explicit CudaBackend(const Context& context) : Backend(context), launcher_(*this) {
    if (context.diagnostics != nullptr) {
      tuning_ = context.diagnostics->tuning;
      tunes_ = context.diagnostics->tunes;
      is_exact_ = context.diagnostics->is_exact;
    }
  }

  Launcher& launcher() { return launcher_; }

  detail::Outcome run(const KernelCall& call) override {
    if (call.product == nullptr) return {run_map(call)};
    if (!has_fused_gemm()) return {{}, text("the GPU is sm_", launcher_.architecture(), ", not Hopper")};
    if (runs_as_gemv(call)) {
      run_gemv(launcher_, call, tuning_);
      return {};
    }
    if (auto fallback_reason = format_fallback_reason(call)) return {{}, std::move(fallback_reason)};
    if (auto fallback_reason = layout_fallback_reason(call)) return {{}, std::move(fallback_reason)};
    if (call.grouping == nullptr && has_quantized_copy(call.results) &&
        detail::releases_early(context(), call.rows))
      return {{}, "the narrow GEMM does not quantize its results"};
    const GemmPlan& plan = gemm_plan(call, tuning_);
    if (plan.fallback_reason) return {{}, plan.fallback_reason};
    if (const narrow::Plan* few_rows = narrow::plan_for(launcher_, call, plan.config)) {
      std::vector<Buffer> partials = allocate_tile_partials(call, plan.config);
      narrow::run(launcher_, call, *few_rows, partials);
      return {std::move(partials)};
    }
    const Tuning tuning = tuning_ == Tuning{} ? saved_tuning(call, plan) : tuning_;
    return {run_gemm(call, tuning == tuning_ ? plan : gemm_plan(call, tuning), tuning)};
  }

  void matmul(const Matrix& a, const Matrix& b, const Matrix& out, Store store) override {
    if (launcher_.is_dry_run()) {
      launcher_.report({"library", "cublas", text(out.rows, " x ", out.columns, " x ", a.columns)});
      return;
    }
    cublas_matmul(launcher_, a, b, out, store, context().allow_tf32,
                  allocate(DType::Bool, 1, kCublasWorkspaceBytes).data);
  }

  bool read(void* to, const void* from, size_t bytes) override {
    if (!launcher_.can_wait()) return false;
    expect(driver().cuMemcpyDtoHAsync(to, address_of(from), bytes, launcher_.stream()), "read from the GPU");
    expect(driver().cuStreamSynchronize(launcher_.stream()), "wait for the GPU");
    return true;
  }

  std::unique_ptr<detail::Download> make_download(size_t bytes) override {
    return launcher_.is_dry_run() ? Backend::make_download(bytes) : pinned_download(launcher_, bytes);
  }

  void write(void* to, const void* from, size_t bytes) override {
    if (launcher_.is_dry_run()) return;
    require(launcher_.can_wait(), "A call that copies from the host cannot be captured in a CUDA graph.");
    // The driver has staged pageable memory by the time that this returns.
    expect(driver().cuMemcpyHtoDAsync(address_of(to), from, bytes, launcher_.stream()), "copy to the GPU");
  }

  [[nodiscard]] int64_t repeat_granularity() const override { return abi::kWgmmaRows; }

  [[nodiscard]] int64_t batch_granularity() const override { return abi::kClusterTile; }

  [[nodiscard]] int64_t tiles_in_a_wave() const override { return std::max(launcher_.sm_count() / 2, 1); }

  [[nodiscard]] bool has_fused_gemm() const override { return launcher_.architecture() == kHopper; }

  [[nodiscard]] bool dequantizes_in_registers(const Product& product) const override {
    return has_fused_gemm() && !context().force_general_path && fits_gemv(product);
  }

 private:
  /// Whether the counts on the device fill at least half of M and K. Tuning on an emptier call would say
  /// nothing about other calls of its shape.
  bool is_mostly_full(const Product& product) {
    const auto fills = [&](const std::optional<Matrix>& count, int64_t capacity) {
      return !count || read_count(*count).value_or(0) >= ceil_div(capacity, 2);
    };
    const Matrix& a = product.terms.front().a;
    return fills(product.row_count, a.rows) && fills(product.depth_count, a.columns);
  }

  Tuning saved_tuning(const KernelCall& call, const GemmPlan& untuned) {
    // A tuning is saved for a range of M, and a row's sum depends on the width of the tile.
    if (launcher_.device() == nullptr || (is_exact_ && !call.kernel.partials.empty())) return {};
    SavedTuning& saved = SavedTuning::of(*launcher_.device(), call, untuned);
    if (tunes_ && !saved.get() && can_repeat(call) && launcher_.can_wait() && is_mostly_full(*call.product)) {
      saved.set(find_fastest(
          launcher_.stream(),
          [&](const Tuning& tuning) -> const GemmPlan& { return gemm_plan(call, tuning); },
          [&](const Tuning& tuning) { run_gemm(call, gemm_plan(call, tuning), tuning); }));
    }
    return saved.get().value_or(Tuning{});
  }

  [[nodiscard]] const GemmPlan& gemm_plan(const KernelCall& call, const Tuning& tuning) const {
    static Memo<GemmPlan> plans;
    const GemmProblem problem = GemmProblem::of(call, tuning);
    std::string key = key_of(call);
    problem.add_to(key);
    add_to_key(key, is_exact_);
    return plans.get(key, [&] { return plan_gemm(call, problem, is_exact_); });
  }

  [[nodiscard]] const MapPlan& map_plan(const KernelCall& call) const {
    static Memo<MapPlan> plans;
    const MapLayout layout = choose_map_layout(call);
    std::string key = key_of(call);
    const bool decodes = has_fused_gemm() && detail::releases_early(context(), call.rows);
    const MapMode mode = decodes ? map_mode_for_decoding(call, layout) : MapMode::Plain;
    add_to_key(key, layout.lanes, layout.vector, layout.rows_adjacent, layout.column_lanes, is_exact_, mode);
    if (mode == MapMode::BlockForEachRow) add_to_key(key, call.columns);
    return plans.get(key, [&] { return plan_map(call, layout, is_exact_, mode); });
  }

  std::vector<Buffer> allocate_all_partials(const KernelCall& call, int64_t row_blocks,
                                            int64_t column_blocks) {
    std::vector<Buffer> partials;
    for (const detail::Partial& partial : call.kernel.partials) {
      partials.push_back(call.kernel.graph[partial.node].over == Over::Row
                             ? allocate_partials(call.rows, column_blocks)
                             : allocate_partials(call.columns, row_blocks));
    }
    return partials;
  }

  std::vector<Buffer> allocate_tile_partials(const KernelCall& call, const abi::GemmConfig& config) {
    const int64_t tile_columns = ceil_div(call.columns, config.tile_width / call.kernel.graph.accumulators);
    return allocate_all_partials(call, ceil_div(call.rows, abi::kWarpRows), tile_columns);
  }

  std::vector<Buffer> run_gemm(const KernelCall& call, const GemmPlan& plan, const Tuning& tuning) {
    const abi::GemmConfig& config = plan.config;
    std::vector<Buffer> partials = allocate_tile_partials(call, config);
    const Kernel* kernel = launcher_.load(plan.source, plan.description);
    if (kernel == nullptr) return partials;
    if (call.row_count != nullptr) clear_column_partials(call, partials);

    std::vector<abi::TensorMap> maps = tensor_maps_of(call, config);
    std::vector<abi::Binding> bindings = bindings_of(call, partials);
    abi::GemmShape shape = shape_of(call, config, tuning);
    const Buffer progress = config.dispatches() ? start_dispatch(call, shape.dispatch) : Buffer();
    std::vector<abi::Fp8Operand> fp8_operands = fp8_operands_of(call);
    std::array<void*, 4> arguments = {maps.data(), bindings.data(), &shape, fp8_operands.data()};
    const int64_t tiles = count_tiles(call, config);
    const int64_t clusters = choose_clusters(config, tiles, kernel->resident_clusters());
    if (tiles > clusters) shape.tile_counter = tile_counter(launcher_);
    kernel->launch(launcher_.stream(), {clusters * config.cluster}, arguments);
    return partials;
  }

  static abi::GemmShape shape_of(const KernelCall& call, const abi::GemmConfig& config,
                                 const Tuning& tuning) {
    const Product& product = *call.product;
    abi::GemmShape shape{};
    shape.rows = static_cast<int>(call.rows);
    shape.columns = static_cast<int>(call.columns);
    shape.product_rows = static_cast<int>(product.terms[0].a.rows);
    shape.b_spacing = static_cast<int>(call.batch ? call.batch->spacing_of(product.terms[0].b[0]) : 0);
    for (int term = 0; term < config.terms; ++term)
      shape.k[term] = static_cast<int>(product.terms[term].a.columns);
    for (int segment = 1; segment < config.segments; ++segment) {
      shape.segment_start[segment] =
          shape.segment_start[segment - 1] + static_cast<int>(product.terms[0].b[segment - 1].rows);
    }
    shape.raster_group = choose_raster_group(config, tuning);
    shape.row_count = call.row_count;
    shape.depth_count = product.depth_count ? static_cast<const int*>(product.depth_count->data) : nullptr;
    if (call.grouping != nullptr) describe_groups(call, shape);
    return shape;
  }

  /// Fills in `dispatch`. Returns the zeroed scratch memory that holds its counters.
  Buffer start_dispatch(const KernelCall& call, abi::Dispatch& dispatch) {
    constexpr int64_t kZeros = abi::kDispatchChunkBytes / sizeof(int);
    Buffer memory = allocate(DType::Int32, 1, kZeros + 1 + call.rows / abi::kTileRows);
    expect(driver().cuMemsetD32Async(address_of(memory.data), 0, memory.columns, launcher_.stream()),
           "clear the dispatch counters");
    int* claimed = static_cast<int*>(memory.data) + kZeros;
    dispatch = {detail::row_move(call.grouping->dispatch.value()), static_cast<char*>(memory.data), claimed,
                claimed + 1};
    return memory;
  }

  /// Rows past a count on the device get no tile, so their partials must be set to the identity beforehand.
  void clear_column_partials(const KernelCall& call, const std::vector<Buffer>& partials) const {
    for (int i = 0; i < count_of(partials); ++i) {
      const detail::Node& node = call.kernel.graph[call.kernel.partials[i].node];
      if (node.over != Over::Column) continue;
      expect(driver().cuMemsetD32Async(address_of(partials[i].data),
                                       std::bit_cast<uint32_t>(detail::identity(node.combine)),
                                       partials[i].columns * partials[i].column_stride, launcher_.stream()),
             "clear partial sums");
    }
  }

  std::vector<Buffer> run_map(const KernelCall& call) {
    const MapPlan& plan = map_plan(call);
    const int64_t row_blocks = ceil_div(call.rows, plan.block_rows);
    std::vector<Buffer> partials = allocate_all_partials(call, row_blocks * plan.config.bands(), 1);
    if (row_blocks == 0) return partials;
    const Kernel* kernel = launcher_.load(plan.source, plan.description);
    if (kernel == nullptr) return partials;

    const int64_t position_columns = int64_t{plan.config.vector} * plan.sides;
    const int64_t positions = std::max<int64_t>(call.columns / position_columns, 1);
    // Rounding to a multiple of the block's threads keeps each head within one group of lanes.
    const int64_t share = round_up(std::max(kBlockColumns / position_columns, ceil_div(positions, kMaxGridY)),
                                   abi::kMapThreads);
    const int64_t block_positions = plan.reduces_rows ? positions : share;
    std::vector<abi::Binding> bindings = bindings_of(call, partials);
    abi::MapShape shape{static_cast<int>(call.rows), static_cast<int>(call.columns),
                        static_cast<int>(block_positions), call.row_count, call.column_count};
    std::array<void*, 2> arguments = {bindings.data(), &shape};
    kernel->launch(launcher_.stream(), {row_blocks, ceil_div(positions, block_positions)}, arguments);
    return partials;
  }

  std::shared_ptr<void> default_allocation(size_t bytes) override {
    CUdeviceptr address = 0;
    expect(driver().cuMemAllocAsync(&address, bytes, launcher_.stream()), "allocate scratch memory");
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
    return {reinterpret_cast<void*>(address), [stream = launcher_.stream()](void* memory) {
              driver().cuMemFreeAsync(address_of(memory), stream);
            }};
  }

  Launcher launcher_;
  Tuning tuning_;
  bool tunes_ = false;
  bool is_exact_ = false;
};

}  // namespace

std::unique_ptr<detail::Backend> make_backend(const Context& context) {
  return std::make_unique<CudaBackend>(context);
}

Launcher& launcher_of(detail::Backend& backend) { return dynamic_cast<CudaBackend&>(backend).launcher(); }

}  // namespace stretto::cuda
