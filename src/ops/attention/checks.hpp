// Refuses arguments of attention that its kernels could not take. No check reads a tensor's memory.
#pragma once

#include "stretto/attention.hpp"

namespace stretto::detail {

constexpr int64_t kMaxHeadSize = int64_t{1} << 20;

void check_attention(const Attention& call);
/// The part of that which checks the options and the sinks.
void check_softmax(const Attention& call, const char* query_name);
void check_outputs(const Attention& call, const AttentionOutputs& outputs);
void check_gradients(const Attention& call, const AttentionOutputs& outputs,
                     const AttentionUpstream& upstream, const AttentionGradients& gradients);

}  // namespace stretto::detail
