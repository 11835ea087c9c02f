// The operations of stretto/paged_attention.hpp.
#include "backend/paged_attention.hpp"

#include "backend/diagnostics.hpp"
#include "backend/view.hpp"
#include "engine/engine.hpp"
#include "engine/fault.hpp"
#include "ops/attention/paged_checks.hpp"
#include "ops/tensor_checks.hpp"

namespace stretto {

PagedAttentionOutputs allocate_outputs(const PagedAttention& call, const Allocator& allocate) {
  detail::check_paged_attention(call);
  const int64_t tokens = call.q.sizes[0];
  const int64_t heads = call.q.sizes[1];
  const int64_t columns = call.v_pages.sizes[3];
  void* out = allocate({"out", std::nullopt, call.q.dtype, tokens * heads, columns, heads, 0});
  void* lse = allocate({"lse", std::nullopt, DType::Float32, tokens * heads, 1, heads, 0});
  return {Tensor::contiguous(out, call.q.dtype, {tokens, heads, columns}),
          Tensor::contiguous(lse, DType::Float32, {tokens, heads})};
}

void forward(const Context& context, const PagedAttention& call, const PagedAttentionOutputs& outputs) {
  const PagedAttentionOutputs wanted = allocate_outputs(call, [](const OutputSpec&) { return nullptr; });
  detail::require_dense("`out`", outputs.out, wanted.out);
  detail::require_dense("`lse`", outputs.lse, wanted.lse);
  require(reinterpret_cast<uintptr_t>(outputs.out.data) % 16 == 0 || context.device == Device::Cpu,
          "`out` must be aligned to 16 bytes.");
  detail::Engine(context).launch(detail::PagedAttentionParams{call, outputs, detail::page_fault(context)});
  detail::throw_cpu_fault();
}

void forward(const Context& context, const WritePages& call, const WritePagesOutputs& outputs) {
  detail::check_write_pages(call, outputs);
  const auto part = [](const Tensor& from, const Tensor& to, const std::optional<Tensor>& scales) {
    return abi::attention::WrittenRows{detail::view_of(from), detail::pages_of(to, scales),
                                       static_cast<int>(to.sizes[3])};
  };
  abi::attention::WritePagesParams params{.parts = {part(call.k, outputs.k_pages, outputs.k_scales), {}},
                                          .part_count = 1,
                                          .slots = detail::view_of(call.slots),
                                          .tokens = static_cast<int>(call.k.sizes[0]),
                                          .heads = static_cast<int>(call.k.sizes[1]),
                                          .pool_pages = static_cast<int>(outputs.k_pages.sizes[0]),
                                          .fault = detail::page_fault(context)};
  if (call.v) {
    // The tensors of a dry run, and empty ones, have no addresses to tell them apart.
    require(outputs.v_pages->data != outputs.k_pages.data || outputs.k_pages.elements() == 0 ||
                detail::is_dry_run(context),
            "`v_pages` starts where `k_pages` does, so each would overwrite the other. If the values are a "
            "part of the keys, as in MLA, leave out `v`, `v_pages` and `v_scales`.");
    params.parts[params.part_count++] = part(*call.v, *outputs.v_pages, outputs.v_scales);
  }
  detail::Engine(context).launch(params);
  detail::throw_cpu_fault();
}

}  // namespace stretto
