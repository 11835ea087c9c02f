#include "ops/attention/checks.hpp"

#include <cmath>
#include <limits>

#include "ops/attention/mod_checks.hpp"

namespace stretto::detail {
namespace {

void check_operands(const Attention& call) {
  const auto& [batch, heads, queries, head_size] = call.query.sizes;
  for (const auto& [name, tensor] :
       {std::pair("query", &call.query), {"key", &call.key}, {"value", &call.value}}) {
    require_rank(name, *tensor, 4, "[batch, heads, length, head size]");
    require_dtype(is_floating(tensor->dtype), "`", name, "` is ", tensor->dtype,
                  ", but must be bfloat16, float16 or float32. Cast it.");
    require_dtype(tensor->dtype == call.query.dtype, "`", name, "` is ", tensor->dtype, ", but `query` is ",
                  call.query.dtype, ". Cast them to one dtype.");
    const auto& sizes = tensor->sizes;
    require(sizes[0] == batch, "`", name, "` has a batch of ", sizes[0], ", but `query` has ", batch,
            ". Expand it.");
    require(sizes[1] > 0 && sizes[3] > 0 && sizes[3] <= kMaxHeadSize, "`", name, "` has shape ",
            ShapeOf{*tensor}, ", but needs at least one head, of a size from 1 to ", kMaxHeadSize, ".");
    const int64_t sequences = call.cu_seqlens ? call.cu_seqlens->elements() + 1 : 0;
    const double rows = static_cast<double>(batch) * static_cast<double>(sizes[1]) *
                        static_cast<double>(sizes[2] + sequences);
    require(sizes[2] <= kMaxLength && rows <= kMaxRows && std::max(batch, sizes[1]) <= kMaxRows, "`", name,
            "` has shape ", ShapeOf{*tensor}, ", but may have a length of at most ", kMaxLength,
            " and at most ", kMaxRows, " rows in all. Split the call.");
  }
  require(call.key.sizes[3] == head_size, "`key` has a head size of ", call.key.sizes[3],
          ", but `query` has ", head_size, ". They must be equal.");
  require(call.value.sizes[1] == call.key.sizes[1] && call.value.sizes[2] == call.key.sizes[2],
          "`value` has shape ", ShapeOf{call.value},
          ", but must have the heads and the length of `key`, which has shape ", ShapeOf{call.key}, ".");
  require(heads % call.key.sizes[1] == 0, "`query` has ", heads, " heads, which is not a multiple of the ",
          call.key.sizes[1], " of `key`. Each KV head must serve the same number.");
}

void check_mask(const Attention& call, const Tensor& mask) {
  const auto& [batch, heads, queries, head_size] = call.query.sizes;
  require_rank("attn_mask", mask, 4, "[batch, heads, queries, keys]");
  require_dtype(is_floating(mask.dtype) || mask.dtype == DType::Bool, "`attn_mask` is ", mask.dtype,
                ", but must be bool or floating. Cast it.");
  const auto& sizes = mask.sizes;
  require((sizes[0] == 1 || sizes[0] == batch) && (sizes[1] == 1 || sizes[1] == heads) &&
              sizes[2] == queries && sizes[3] == call.key.sizes[2],
          "`attn_mask` has shape ", ShapeOf{mask}, ", but must broadcast to [", batch, ", ", heads, ", ",
          queries, ", ", call.key.sizes[2], "].");
  require(!call.cu_seqlens,
          "`attn_mask` cannot be combined with `cu_seqlens`. Put the sequences into the mask.");
}

void check_packing(const Attention& call) {
  require(call.cu_seqlens || !call.cu_seqlens_k,
          "`cu_seqlens_k` needs `cu_seqlens` for the queries. Pass both.");
  if (!call.cu_seqlens) return;
  const Tensor& of_keys = call.cu_seqlens_k ? *call.cu_seqlens_k : *call.cu_seqlens;
  for (const auto& [name, tensor] :
       {std::pair("cu_seqlens", &*call.cu_seqlens), {"cu_seqlens_k", &of_keys}}) {
    require_boundaries(name, *tensor);
  }
  require(of_keys.sizes[0] == call.cu_seqlens->sizes[0], "`cu_seqlens_k` has ", of_keys.sizes[0],
          " entries, but `cu_seqlens` has ", call.cu_seqlens->sizes[0],
          ". They must list the same sequences.");
  require(call.query.sizes[0] == 1, "`cu_seqlens` divides a batch of one, but `query` has a batch of ",
          call.query.sizes[0], ". Join its members along the length.");
  require(call.cu_seqlens_k || call.query.sizes[2] == call.key.sizes[2], "There are ", call.query.sizes[2],
          " queries and ", call.key.sizes[2],
          " keys, so `cu_seqlens` cannot divide both. Pass `cu_seqlens_k` too.");
}

void check_options(const Attention& call) {
  const auto is_finite = [](double x) { return std::abs(x) <= std::numeric_limits<float>::max() / 2; };
  require(is_finite(call.scale.value_or(1)), "`scale` is ", call.scale.value_or(1),
          ", but must be finite in float32.");
  const double softcap = call.softcap.value_or(1);
  require(is_finite(softcap) && softcap >= std::numeric_limits<float>::min(), "`softcap` is ", softcap,
          ", but must be positive and finite in float32. For no cap, leave it out.");
  require(call.dropout_p >= 0 && call.dropout_p <= 1, "`dropout_p` is ", call.dropout_p,
          ", but must be in [0, 1].");
  require(
      call.dropout_p == 0 || (call.seed && call.seed->dtype == DType::Int64 && call.seed->elements() == 1),
      "With dropout, `seed` must be a tensor of one int64.");
  for (const int64_t side : {call.window_left.value_or(0), call.window_right.value_or(0)})
    require(side >= 0, "`window` holds ", side, ", but no side may be negative. For no limit, pass None.");
  constexpr int64_t kMaxOffset = int64_t{1} << 40;
  require(call.q_offset >= -kMaxOffset && call.q_offset <= kMaxOffset, "`q_offset` is ", call.q_offset,
          ", but its magnitude may be at most ", kMaxOffset, ".");
  require(!call.aligns_ends || call.q_offset == 0,
          "`aligns_ends` takes the place of `q_offset`. Set only one.");
}

}  // namespace

void check_attention(const Attention& call) {
  check_operands(call);
  check_packing(call);
  check_softmax(call, "query");
  check_mods(call);
  if (call.attn_mask) check_mask(call, *call.attn_mask);
}

void check_softmax(const Attention& call, const char* query_name) {
  check_options(call);
  if (!call.sinks) return;
  require_dtype(is_floating(call.sinks->dtype), "`sinks` is ", call.sinks->dtype,
                ", but must be floating. Cast it.");
  require(call.sinks->rank == 1 && call.sinks->sizes[0] == call.query.sizes[1], "`sinks` has shape ",
          ShapeOf{*call.sinks}, ", but must have one logit for each of the ", call.query.sizes[1],
          " heads of `", query_name, "`.");
}

void check_outputs(const Attention& call, const AttentionOutputs& outputs) {
  const auto& [batch, heads, queries, head_size] = call.query.sizes;
  require_like("`out`", outputs.out,
               Tensor::contiguous(nullptr, call.query.dtype, {batch, heads, queries, call.value.sizes[3]}));
  require_dense("`lse`", outputs.lse, Tensor::contiguous(nullptr, DType::Float32, {batch, heads, queries}));
  require_dense("`statistics`", outputs.statistics,
                Tensor::contiguous(nullptr, DType::Float32, {batch, heads, queries, 2}));
  require(reinterpret_cast<uintptr_t>(outputs.statistics.data) % 8 == 0,
          "`statistics` must be aligned to 8 bytes.");
  if (outputs.max_scores) require_dense("`max_scores`", *outputs.max_scores, outputs.lse);
}

void check_gradients(const Attention& call, const AttentionOutputs& outputs,
                     const AttentionUpstream& upstream, const AttentionGradients& gradients) {
  const auto check = [](const char* name, const std::optional<Tensor>& gradient,
                        const std::optional<Tensor>& of) {
    if (!gradient) return;
    require(of && is_floating(of->dtype), "`", name, "` has no gradient, as it is absent or not floating.");
    require_like(std::string("The gradient of `") + name + "`", *gradient, *of);
  };
  check("out", upstream.out, outputs.out);
  check("lse", upstream.lse, outputs.lse);
  check("query", gradients.query, call.query);
  check("key", gradients.key, call.key);
  check("value", gradients.value, call.value);
  check("attn_mask", gradients.attn_mask, call.attn_mask);
  check("sinks", gradients.sinks, call.sinks);
  if (gradients.tables.empty()) return;
  const size_t tables = call.score_mod ? call.score_mod->tables.size() : 0;
  require(gradients.tables.size() == tables, "There are ", gradients.tables.size(),
          " gradients of tables, but `score_mod` has ", tables, ". Give an entry for each.");
  for (size_t table = 0; table < tables; ++table)
    check("tables", gradients.tables[table], call.score_mod->tables[table]);
}

}  // namespace stretto::detail
