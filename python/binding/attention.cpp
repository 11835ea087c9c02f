#include "stretto/attention.hpp"

#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

/// Lists a mod's text under `name`, and its arguments under names that start with that.
void mod(Fields& fields, const char* name, std::optional<BoundMod>& target) {
  std::optional<Mod> parsed;
  std::vector<Tensor> tables;
  std::vector<double> numbers;
  std::vector<int64_t> integers;
  fields.mod(name, parsed);
  fields.tensor({name, "_tables"}, tables, kAnyShape);
  fields.option({name, "_numbers"}, numbers);
  fields.option({name, "_integers"}, integers);
  if (parsed) target = BoundMod{*parsed, std::move(tables), std::move(numbers), std::move(integers)};
}

std::optional<BlockList> block_list(Fields& fields, const char* name) {
  std::optional<Tensor> counts;
  std::optional<Tensor> indices;
  fields.tensor({name, "_num_blocks"}, counts, kAnyShape);
  fields.tensor({name, "_indices"}, indices, kAnyShape);
  return counts && indices ? std::optional(BlockList{*counts, *indices}) : std::nullopt;
}

void block_mask(Fields& fields, std::optional<BlockMask>& target) {
  const std::optional<BlockList> partial = block_list(fields, "kv");
  BlockMask mask{partial.value_or(BlockList{}), block_list(fields, "full_kv")};
  fields.option("block_queries", mask.block_queries);
  fields.option("block_keys", mask.block_keys);
  if (partial) target = mask;
}

void arguments(Fields& fields, Attention& call) {
  fields.tensor("query", call.query, kAnyShape);
  fields.tensor("key", call.key, kAnyShape);
  fields.tensor("value", call.value, kAnyShape);
  fields.tensor("attn_mask", call.attn_mask, kAnyShape);
  fields.tensor("sinks", call.sinks, kAnyShape);
  fields.tensor("cu_seqlens", call.cu_seqlens, kAnyShape);
  fields.tensor("cu_seqlens_k", call.cu_seqlens_k, kAnyShape);
  fields.tensor("seed", call.seed, kAnyShape);
  fields.option("scale", call.scale);
  fields.option("softcap", call.softcap);
  fields.option("dropout_p", call.dropout_p);
  fields.option("is_causal", call.is_causal);
  fields.option("window_left", call.window_left);
  fields.option("window_right", call.window_right);
  fields.option("q_offset", call.q_offset);
  fields.option("aligns_ends", call.aligns_ends);
  mod(fields, "score_mod", call.score_mod);
  mod(fields, "mask_mod", call.mask_mod);
  block_mask(fields, call.block_mask);
  fields.option("returns_max_scores", call.returns_max_scores);
}

void outputs(Fields& fields, AttentionOutputs& outputs) {
  fields.tensor("out", outputs.out, kAnyShape);
  fields.tensor("lse", outputs.lse, kAnyShape);
  fields.tensor("statistics", outputs.statistics, kAnyShape);
  fields.tensor("max_scores", outputs.max_scores, kAnyShape);
}

void upstream(Fields& fields, AttentionUpstream& d) {
  fields.tensor("d_out", d.out, kAnyShape);
  fields.tensor("d_lse", d.lse, kAnyShape);
}

void gradients(Fields& fields, AttentionGradients& d) {
  fields.tensor("d_query", d.query, kAnyShape);
  fields.tensor("d_key", d.key, kAnyShape);
  fields.tensor("d_value", d.value, kAnyShape);
  fields.tensor("d_attn_mask", d.attn_mask, kAnyShape);
  fields.tensor("d_sinks", d.sinks, kAnyShape);
  fields.tensor("d_score_mod_tables", d.tables, kAnyShape);
}

void mask_arguments(Fields& fields, ClassifyBlocks& call) {
  mod(fields, "mask_mod", call.mask_mod);
  fields.option("batch", call.batch);
  fields.option("heads", call.heads);
  fields.option("queries", call.queries);
  fields.option("keys", call.keys);
  fields.option("block_queries", call.block_queries);
  fields.option("block_keys", call.block_keys);
}

void mask_outputs(Fields& fields, BlockKinds& outputs) { fields.tensor("kinds", outputs.kinds, kAnyShape); }

void bind(nb::module_& /*module*/) {
  define("attention", forward, arguments, outputs);
  define("attention_backward", backward, arguments, outputs, upstream, gradients);
  define("attention_block_kinds", forward, mask_arguments, mask_outputs);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
