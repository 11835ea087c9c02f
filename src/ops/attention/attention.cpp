#include "backend/attention.hpp"

#include "engine/engine.hpp"
#include "engine/fault.hpp"
#include "ops/attention/checks.hpp"
#include "ops/attention/mod_checks.hpp"

namespace stretto {

AttentionOutputs allocate_outputs(const Attention& call, const Allocator& allocate) {
  detail::check_attention(call);
  const auto& [batch, heads, queries, head_size] = call.query.sizes;
  const auto memory = [&, rows = batch * heads * queries, rows_per_token = heads](
                          const char* name, DType dtype, int64_t columns) {
    return allocate({name, std::nullopt, dtype, rows, columns, rows_per_token, 0});
  };
  const auto of_rows = [&](const char* name) {
    const auto& sizes = call.query.sizes;
    return Tensor::contiguous(memory(name, DType::Float32, 1), DType::Float32,
                              {sizes[0], sizes[1], sizes[2]});
  };
  const DType dtype = call.query.dtype;
  const int64_t columns = call.value.sizes[3];
  void* out = memory("out", dtype, columns);
  return {.out = call.query.strides[1] < call.query.strides[2]
                     ? Tensor::contiguous(out, dtype, {batch, queries, heads, columns}).transposed(1, 2)
                     : Tensor::contiguous(out, dtype, {batch, heads, queries, columns}),
          .lse = of_rows("lse"),
          .statistics = Tensor::contiguous(memory("statistics", DType::Float32, 2), DType::Float32,
                                           {batch, heads, queries, 2}),
          .max_scores = call.returns_max_scores ? std::optional(of_rows("max_scores")) : std::nullopt};
}

void forward(const Context& context, const Attention& call, const AttentionOutputs& outputs) {
  detail::check_attention(call);
  detail::check_outputs(call, outputs);
  detail::Engine(context).launch(detail::AttentionForwardParams{
      call, outputs, call.cu_seqlens ? detail::boundary_fault(context) : nullptr,
      call.score_mod || call.mask_mod ? detail::mod_fault(context) : nullptr});
  detail::throw_cpu_fault();
}

void backward(const Context& context, const Attention& call, const AttentionOutputs& outputs,
              const AttentionUpstream& upstream, const AttentionGradients& gradients) {
  detail::check_attention(call);
  detail::check_outputs(call, outputs);
  detail::check_gradients(call, outputs, upstream, gradients);
  detail::Engine engine(context);
  detail::AttentionBackwardParams params{call, outputs, upstream.out.value_or(outputs.out),
                                         detail::view_of(upstream.lse), gradients};
  detail::Buffer zeros;
  if (!upstream.out) {
    // Every row reads the same zeros.
    zeros = engine.allocate(outputs.out.dtype, 1, outputs.out.sizes[3]);
    engine.copy(0.0, zeros);
    params.grad_out.data = zeros.data;
    params.grad_out.strides = {0, 0, 0, 1};
  }
  engine.launch(params);
}

BlockKinds allocate_outputs(const ClassifyBlocks& call, const Allocator& allocate) {
  Tensor kinds = detail::checked_kinds_of(call);
  const auto& [batch, heads, rows, columns] = kinds.sizes;
  kinds.data = allocate({"kinds", std::nullopt, DType::Int32, batch * heads * rows, columns, 0, 0});
  return {kinds};
}

void forward(const Context& context, const ClassifyBlocks& call, const BlockKinds& outputs) {
  detail::require_dense("`kinds`", outputs.kinds, detail::checked_kinds_of(call));
  detail::Engine(context).launch(
      detail::ClassifyBlocksParams{call, outputs.kinds, detail::mod_fault(context)});
  detail::throw_cpu_fault();
}

}  // namespace stretto
