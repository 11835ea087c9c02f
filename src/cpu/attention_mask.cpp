#include "cpu/attention_mask.hpp"

#include "support/arithmetic.hpp"

namespace stretto::cpu {

using namespace abi::attention;  // NOLINT(google-build-using-namespace): this is that family's reference.

RowMask::RowMask(const BoundMod& mask_mod, const std::optional<BlockMask>& blocks, const Problem& problem,
                 BadIndex* fault)
    : mod_(detail::plan_mod(mask_mod, problem)), blocks_(blocks), keys_(problem.keys), fault_(fault) {}

std::vector<bool> RowMask::visible(const ModPoint& first, int count) {
  const std::span<const float> admitted = mod_.run(first, count);
  const std::vector<BlockKind> kinds = kinds_in_row(first);
  std::vector<bool> seen(count);
  for (int i = 0; i < count; ++i) {
    const BlockKind kind = blocks_ ? kinds[(first.key + i) / blocks_->block_keys] : kPartialBlock;
    std::optional<BadIndex> bad = mod_.bad_index(i);
    seen[i] = kind == kFullBlock || (kind == kPartialBlock && !bad && admitted[i] != 0);
    if (kind != kPartialBlock || !bad) continue;
    bad->source = BadIndex::MaskMod;
    report(*bad);
  }
  return seen;
}

std::vector<BlockKind> RowMask::kinds_in_row(const ModPoint& point) {
  if (!blocks_) return {};
  std::vector<BlockKind> kinds(ceil_div(keys_, blocks_->block_keys), kEmptyBlock);
  for (const BlockKind kind : {kPartialBlock, kFullBlock}) {
    const BlockListView list = detail::view_of(kind == kFullBlock ? blocks_->full : blocks_->partial);
    report(list.for_each(point.batch, point.head, static_cast<int>(point.query / blocks_->block_queries), 0,
                         1, count_of(kinds), [&](int block) { kinds[block] = kind; }));
  }
  return kinds;
}

void RowMask::report(const BadIndex& bad) {
  if (fault_ != nullptr && fault_->source == BadIndex::None) *fault_ = bad;
}

void launch(Host /*host*/, const detail::ClassifyBlocksParams& params) {
  const ClassifyBlocks& call = params.call;
  const Problem problem = detail::problem_of(call);
  RowMask mask(call.mask_mod.value(), std::nullopt, problem, params.bad_index);
  const auto& [batch, heads, rows, columns] = params.kinds.sizes;
  int* const kinds = static_cast<int*>(params.kinds.data);
  for (int64_t row = 0; row < batch * heads * rows; ++row) {
    ModPoint point{static_cast<int>(row / rows / heads), static_cast<int>(row / rows % heads),
                   row % rows * call.block_queries, 0};
    std::vector<int64_t> seen(columns);
    for (const int64_t end = std::min<int64_t>(point.query + call.block_queries, call.queries);
         point.query < end; ++point.query) {
      const std::vector<bool> visible = mask.visible(point, problem.keys);
      for (int key = 0; key < problem.keys; ++key) seen[key / call.block_keys] += visible[key] ? 1 : 0;
    }
    std::ranges::transform(seen, kinds + row * columns, [&](int64_t count) {
      if (count == 0) return kEmptyBlock;
      return count == call.block_queries * call.block_keys ? kFullBlock : kPartialBlock;
    });
  }
}

}  // namespace stretto::cpu
