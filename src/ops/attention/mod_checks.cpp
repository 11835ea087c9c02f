#include "ops/attention/mod_checks.hpp"

#include "kernels/attention/mask_abi.hpp"
#include "program/mod.hpp"
#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

void check_count(const char* name, const char* what, int given, int declared, int max) {
  require(given == declared, "`", name, "` is given ", given, " ", what, ", but takes ", declared, ".");
  require(given <= max, "`", name, "` uses ", given, " ", what, ", but may use ", max,
          ". Put them into one tensor, and index that.");
}

void check_mod(const char* name, const BoundMod& bound) {
  const ModState& state = ModState::of(bound.mod);
  check_count(name, "tensors", count_of(bound.tables), state.tables(), abi::attention::kMaxTables);
  check_count(name, "floats", count_of(bound.numbers), state.numbers(), abi::attention::kMaxNumbers);
  check_count(name, "integers", count_of(bound.integers), state.integers(), abi::attention::kMaxIntegers);
  for (const Tensor& table : bound.tables) {
    require_dtype(!is_quantized(table.dtype), "A tensor of `", name, "` is ", table.dtype,
                  ". Dequantize it.");
    for (int axis = 0; axis < table.rank; ++axis)
      require(table.sizes.at(axis) >= 0 && table.sizes.at(axis) <= kMaxRows, "A tensor of `", name,
              "` has shape ", ShapeOf{table}, ", but its sizes must be from 0 to ", kMaxRows,
              ". Give it more dimensions.");
  }
  for (const Node& step : state.graph().nodes) {
    if (step.op != Op::Load && step.op != Op::LoadInteger) continue;
    const Tensor& table = bound.tables[step.index];
    require(step.arity == table.rank, "`", name, "` reads table ", step.index, " with ", step.arity,
            " indices, but it has shape ", ShapeOf{table}, ". Give an index for each dimension.");
    require_dtype(step.op == Op::Load || table.dtype == DType::Int32 || table.dtype == DType::Int64, "`",
                  name, "` reads an integer from table ", step.index, ", which is ", table.dtype,
                  ". Make it int32 or int64.");
  }
}

void check_mask_mod(const BoundMod& bound) {
  check_mod("mask_mod", bound);
  require(!ModState::of(bound.mod).code().reads(ModInput::Score),
          "`mask_mod` reads the score, which only `score_mod` may. Let that return minus infinity instead.");
}

void check_block_size(int64_t queries, int64_t keys) {
  constexpr int64_t kMaxBlock = int64_t{1} << 30;
  require(std::min(queries, keys) > 0 && std::max(queries, keys) <= kMaxBlock, "`BLOCK_SIZE` is (", queries,
          ", ", keys, "), but each side must be from 1 to ", kMaxBlock, ".");
}

void check_block_list(const Attention& call, const BlockList& list, int64_t rows) {
  require_rank("block_mask's kv_num_blocks", list.counts, 3, "[batch, heads, rows of blocks]");
  require_rank("block_mask's kv_indices", list.indices, 4, "[batch, heads, rows of blocks, entries]");
  for (const Tensor* tensor : {&list.counts, &list.indices}) {
    require_dtype(tensor->dtype == DType::Int32, "`block_mask` has a list of ", tensor->dtype,
                  ", but must be int32. Cast it.");
    const auto& sizes = tensor->sizes;
    const auto& wanted = call.query.sizes;
    require((sizes[0] == 1 || sizes[0] == wanted[0]) && (sizes[1] == 1 || sizes[1] == wanted[1]) &&
                sizes[2] >= rows,
            "`block_mask` has a list of shape ", ShapeOf{*tensor}, ", but needs a batch of 1 or ", wanted[0],
            ", 1 or ", wanted[1], " heads, and ", rows, " rows of blocks. Create it for this call's sizes.");
  }
  require(list.indices.sizes[3] <= kMaxRows, "`block_mask` has ", list.indices.sizes[3],
          " entries in a row, but may have ", kMaxRows, ".");
}

void check_block_mask(const Attention& call, const BlockMask& mask) {
  require(call.mask_mod.has_value(), "`block_mask` needs a `mask_mod` for its partial blocks.");
  require(
      !call.cu_seqlens && !call.aligns_ends && call.q_offset == 0,
      "`block_mask` was made for fixed positions, so it cannot be combined with `cu_seqlens` or `q_offset`. "
      "Pass its function as `mask_mod` instead.");
  check_block_size(mask.block_queries, mask.block_keys);
  const int64_t rows = ceil_div(call.query.sizes[2], mask.block_queries);
  check_block_list(call, mask.partial, rows);
  if (mask.full) check_block_list(call, *mask.full, rows);
}

/// The kernels number a mask's cells in an int.
void check_mask_size(const Attention& call, const ModCode& code) {
  const auto size_along = [&](int axis, ModInput input) {
    const bool varies =
        code.reads(input) || (call.block_mask && call.block_mask->partial.counts.sizes.at(axis) > 1);
    return varies ? static_cast<double>(call.query.sizes.at(axis)) : 1.0;
  };
  const auto cells_along = [&](const Tensor& tensor) {
    const int64_t sequences = call.cu_seqlens ? call.cu_seqlens->elements() + 1 : 0;
    return static_cast<double>(ceil_div(tensor.sizes[2], abi::attention::kCellRows) + sequences);
  };
  const auto longer = static_cast<double>(
      ceil_div(std::max(call.query.sizes[2], call.key.sizes[2]), abi::attention::kCellRows));
  const double cells = size_along(0, ModInput::Batch) * size_along(1, ModInput::Head) *
                       (call.cu_seqlens ? std::max(cells_along(call.query), cells_along(call.key)) * longer
                                        : cells_along(call.query) * cells_along(call.key));
  require(cells <= kMaxRows, "The mask has ", cells, " blocks of 64 x 64 scores, but may have ", kMaxRows,
          ". Split the call, or use `is_causal`, `window` and `cu_seqlens` alone.");
}

}  // namespace

void check_mods(const Attention& call) {
  if (call.score_mod) check_mod("score_mod", *call.score_mod);
  if (call.block_mask) check_block_mask(call, *call.block_mask);
  if (!call.mask_mod) return;
  check_mask_mod(*call.mask_mod);
  check_mask_size(call, ModState::of(call.mask_mod->mod).code());
}

Tensor checked_kinds_of(const ClassifyBlocks& call) {
  if (!call.mask_mod) refuse("`mask_mod` is absent, but must be given.");
  check_mask_mod(*call.mask_mod);
  check_block_size(call.block_queries, call.block_keys);
  for (const auto& [name, size] :
       {std::pair("B", call.batch), {"H", call.heads}, {"Q_LEN", call.queries}, {"KV_LEN", call.keys}})
    require(size >= 0 && size <= kMaxLength, "`", name, "` is ", size, ", but must be from 0 to ", kMaxLength,
            ".");
  const int64_t rows = ceil_div(call.queries, call.block_queries);
  const int64_t columns = ceil_div(call.keys, call.block_keys);
  const double blocks = static_cast<double>(call.batch * call.heads) * static_cast<double>(rows * columns);
  require(blocks <= kMaxRows, "The mask has ", blocks, " blocks, but may have ", kMaxRows,
          ". Raise `BLOCK_SIZE`, or pass None for a `B` or `H` that it does not depend on.");
  return Tensor::contiguous(nullptr, DType::Int32, {call.batch, call.heads, rows, columns});
}

}  // namespace stretto::detail
