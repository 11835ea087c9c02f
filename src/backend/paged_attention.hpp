// The kernels of a paged cache. Their arguments have been checked, and mean what stretto/paged_attention.hpp
// says.
#pragma once

#include "backend/launch.hpp"
#include "kernels/attention/paged_tiles.hpp"
#include "stretto/attention.hpp"
#include "stretto/paged_attention.hpp"

namespace stretto::detail {

static_assert(kPageTokens == abi::attention::kPageRows);

struct PagedAttentionParams {
  PagedAttention call;
  PagedAttentionOutputs outputs;
  abi::attention::PageFault* fault;
};

/// The Attention that a call stands for, as if all its queries belonged to one request that fills its row of
/// the table. Its keys and values have no data.
Attention attention_of(const PagedAttention& call);
abi::attention::PagedProblem problem_of(const PagedAttentionParams& params);
abi::attention::Pages pages_of(const Tensor& values, const std::optional<Tensor>& scales);

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::PagedAttentionParams& params);
void launch(Launcher& launcher, const abi::attention::WritePagesParams& params);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::PagedAttentionParams& params);
void launch(Host host, const abi::attention::WritePagesParams& params);
}  // namespace stretto::cpu
