#include "backend/paged_attention.hpp"

#include "backend/attention.hpp"

namespace stretto::detail {

Attention attention_of(const PagedAttention& call) {
  const Tensor& q = call.q;
  const auto of_all_keys = [&](const Tensor& pages) {
    return Tensor::contiguous(nullptr, q.dtype,
                              {1, pages.sizes[1], call.page_table.sizes[1] * kPageTokens, pages.sizes[3]});
  };
  return {.query = {q.data,
                    q.dtype,
                    4,
                    {1, q.sizes[1], q.sizes[0], q.sizes[2]},
                    {0, q.strides[1], q.strides[0], q.strides[2]}},
          .key = of_all_keys(call.k_pages),
          .value = of_all_keys(call.v_pages),
          .sinks = call.sinks,
          .scale = call.scale,
          .softcap = call.softcap,
          .is_causal = true,
          .window_left = call.window_left,
          .aligns_ends = true};
}

abi::attention::PagedProblem problem_of(const PagedAttentionParams& params) {
  const PagedAttention& call = params.call;
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.sizes.at(axis)); };
  return {.problem = problem_of(attention_of(call)),
          .requests = {.page_table = view_of(call.page_table),
                       .lengths = view_of(call.lengths),
                       .query_starts = view_of(call.query_starts),
                       .count = size(call.page_table, 0),
                       .tokens = size(call.q, 0),
                       .table_width = size(call.page_table, 1),
                       .pool_pages = size(call.k_pages, 0),
                       .fault = params.fault},
          .query = view_of(call.q),
          .key = pages_of(call.k_pages, call.k_scales),
          .value = pages_of(call.v_pages, call.v_scales),
          .out = params.outputs.out.data,
          .lse = static_cast<float*>(params.outputs.lse.data)};
}

abi::attention::Pages pages_of(const Tensor& values, const std::optional<Tensor>& scales) {
  return {view_of(values), view_of(scales)};
}

}  // namespace stretto::detail
