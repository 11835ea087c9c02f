#include "cuda/attention/mask.hpp"

#include <algorithm>

#include "cuda/attention/mod_source.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace attention {
namespace {

using detail::ModInput;

struct ExpandedBlocks {
  BlockKindMap map;
  detail::Buffer memory;
};

ExpandedBlocks expand(Launcher& launcher, const BlockMask& mask, const Problem& problem, BadIndex* fault) {
  const auto largest = [&](int axis) {
    const BlockList& other = mask.full ? *mask.full : mask.partial;
    return static_cast<int>(std::max({mask.partial.counts.sizes.at(axis), mask.partial.indices.sizes.at(axis),
                                      other.counts.sizes.at(axis), other.indices.sizes.at(axis)}));
  };
  const auto block_queries = static_cast<int>(mask.block_queries);
  const auto block_keys = static_cast<int>(mask.block_keys);
  BlockKindMap map{nullptr,
                   largest(0),
                   largest(1),
                   abi::ceil_div(problem.queries, block_queries),
                   abi::ceil_div(problem.keys, block_keys),
                   block_queries,
                   block_keys};
  const int64_t rows = int64_t{map.batch} * map.heads * map.rows;
  const detail::Buffer memory = launcher.allocate(DType::Bool, 1, rows * map.columns);
  map.kinds = static_cast<BlockKind*>(memory.data);
  static const KernelSource source =
      source_calling("attention_expand_block_mask", "attention/mask_cells", "attention::ExpandParams",
                     "attention::expand_block_mask", kCellThreads);
  launcher.launch(source, "a block for each row of blocks", {rows},
                  ExpandParams{detail::view_of(mask.partial), detail::view_of(mask.full), map, fault});
  return {map, memory};
}

/// How many partial cells get room before their number is known. Their bits take no more memory than the
/// queries.
int64_t cells_on_trust(const Attention& call) {
  constexpr int64_t kMinBytes = 16 << 20;
  return std::max<int64_t>(kMinBytes, bytes_of(call.query.dtype, call.query.elements())) /
         (kCellWords * int64_t{sizeof(unsigned)});
}

}  // namespace

BuiltMask build_mask(Launcher& launcher, const Attention& call, const Problem& problem, int width,
                     bool by_keys, BadIndex* fault) {
  if (!call.mask_mod || call.query.elements() == 0 || call.key.elements() == 0) return {};
  const detail::ModPlan plan = detail::plan_mod(*call.mask_mod, problem);
  const ExpandedBlocks blocks =
      call.block_mask ? expand(launcher, *call.block_mask, problem, fault) : ExpandedBlocks{};
  BuiltMask built{};
  MaskCells& cells = built.cells;
  cells.batch = plan.code.reads(ModInput::Batch) || blocks.map.batch > 1 ? problem.batch : 1;
  cells.heads = plan.code.reads(ModInput::Head) || blocks.map.heads > 1 ? problem.heads : 1;
  cells.rows = blocks_covering(problem, by_keys ? problem.keys : problem.queries, kCellRows);
  cells.columns = abi::ceil_div(by_keys ? problem.queries : problem.keys, width);
  cells.width = width;
  cells.by_keys = by_keys;
  const int64_t rows = int64_t{cells.batch} * cells.heads * cells.rows;
  const int64_t count = rows * cells.columns;
  built.slots = launcher.allocate(DType::Int32, 1, count + 1);
  cells.slots = static_cast<int*>(built.slots.data);

  const KernelSource& source = kernel_with_mod(
      "mask_cells", "mask_cells", "CellParams",
      by_keys ? "build_mask_cells<UserMod, true>" : "build_mask_cells<UserMod, false>", kCellThreads, &plan);
  const auto launch_with_room = [&](int64_t capacity, int* used) {
    constexpr int64_t kBlocksPerSm = 32;
    built.bits = launcher.allocate(DType::Int32, capacity, kCellWords);
    cells.bits = static_cast<unsigned*>(built.bits.data);
    if (used != nullptr) launcher.clear(used, sizeof(int));
    const int64_t parts = std::min<int64_t>(ceil_div(kBlocksPerSm * kDefaultSmCount, rows), cells.columns);
    launcher.launch(source, text("cells of ", kCellRows, " x ", width), {rows, parts},
                    CellParams{problem, cells, blocks.map, used, static_cast<int>(capacity), fault,
                               detail::arguments_of(*call.mask_mod)});
  };

  const int64_t room = cells_on_trust(call);
  if (count <= room || !launcher.can_wait()) {
    launch_with_room(count, nullptr);
    return built;
  }
  int* used = cells.slots + count;
  launch_with_room(room, used);
  const int64_t partial = launcher.read_count(Matrix::row_major(used, DType::Int32, 1, 1)).value();
  if (partial > room) launch_with_room(partial, used);
  return built;
}

BuiltLists list_blocks(Launcher& launcher, const Problem& problem, const MaskCells& cells,
                       const Tiling& tiling) {
  const int units =
      blocks_covering(problem, tiling.by_keys ? problem.keys : problem.queries, tiling.rows) * tiling.heads;
  const int tiles = abi::ceil_div(units, tiling.units_per_tile) + problem.table_size;
  const int64_t lists = int64_t{cells.batch} * (cells.heads > 1 ? problem.kv_heads : 1) * tiles;
  const int64_t entry_bytes = tiling.by_keys ? sizeof(ListedQueries) : sizeof(ListedKeys);
  BuiltLists built{{},
                   launcher.allocate(DType::Bool, 1, lists * cells.columns * entry_bytes),
                   launcher.allocate(DType::Int32, 1, lists)};
  built.lists = {built.entries.data, static_cast<int*>(built.counts.data), tiles, tiling};
  static const KernelSource source =
      source_calling("attention_list_blocks", "attention/list_blocks", "attention::BlockListParams",
                     "attention::list_blocks", kCellThreads);
  launcher.launch(source, "a block for each tile", {lists}, BlockListParams{problem, cells, built.lists});
  return built;
}

}  // namespace attention

void launch(Launcher& launcher, const detail::ClassifyBlocksParams& params) {
  using namespace attention;  // NOLINT(google-build-using-namespace): this function belongs there.
  if (params.kinds.elements() == 0) return;
  const BoundMod& mod = params.call.mask_mod.value();
  const Problem problem = detail::problem_of(params.call);
  const detail::ModPlan plan = detail::plan_mod(mod, problem);
  launcher.launch(
      kernel_with_mod("classify_blocks", "mask_cells", "ClassifyParams", "classify_blocks<UserMod>",
                      kCellThreads, &plan),
      "a block of threads for each block", {params.kinds.elements()},
      ClassifyParams{problem.heads, problem.queries, problem.keys,
                     static_cast<int>(params.call.block_queries), static_cast<int>(params.call.block_keys),
                     static_cast<int*>(params.kinds.data), params.bad_index, detail::arguments_of(mod)});
}

}  // namespace stretto::cuda
