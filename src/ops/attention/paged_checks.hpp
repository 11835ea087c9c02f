// The checks of the arguments of stretto/paged_attention.hpp. None reads a tensor's memory.
#pragma once

#include "stretto/paged_attention.hpp"

namespace stretto::detail {

void check_paged_attention(const PagedAttention& call);
void check_write_pages(const WritePages& call, const WritePagesOutputs& outputs);

}  // namespace stretto::detail
