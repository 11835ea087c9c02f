// Scaled dot-product attention:
//
//     out = dropout(softmax(mask(score_mod(softcap(scale * query * transpose(key)))))) * value
//
// Memory is linear in the lengths. All results repeat bit for bit, and a row of `out` does not depend on the
// rest of the batch or of a pack. A row that sees no key has zero output and zero gradients.
#pragma once

#include "stretto/attention_mods.hpp"

namespace stretto {

/// For a batch of B, with H heads of Q queries and G heads of K keys. Tensors may have any strides.
struct Attention {
  Tensor query;  // B x H x Q x D
  Tensor key;    // B x G x K x D. Head h reads KV head h / (H / G).
  Tensor value;  // B x G x K x E
  /// (B or 1) x (H or 1) x Q x K. A bool is true where a key is seen, and a float is added to the score.
  std::optional<Tensor> attn_mask = std::nullopt;
  /// H logits, each of which is one more term in its head's denominators.
  std::optional<Tensor> sinks = std::nullopt;
  /// The rising boundaries, int32 or int64, that divide a batch of one into sequences. Positions restart in
  /// each, and rows outside all of them see nothing. Bad values throw std::out_of_range: on the CPU at once,
  /// and on a GPU from `check` or a later call.
  std::optional<Tensor> cu_seqlens = std::nullopt;
  /// The keys' boundaries, if they differ from the queries'.
  std::optional<Tensor> cu_seqlens_k = std::nullopt;
  /// One int64 on the device, from which dropout derives its choices.
  std::optional<Tensor> seed = std::nullopt;

  /// By default 1 / sqrt(D).
  std::optional<double> scale = std::nullopt;
  /// Replaces each scaled score z by `softcap * tanh(z / softcap)`.
  std::optional<double> softcap = std::nullopt;
  double dropout_p = 0;
  /// A query sees no key after its own position.
  bool is_causal = false;
  /// A query at position p sees keys p - `window_left` to p + `window_right`, both included.
  std::optional<int64_t> window_left = std::nullopt;
  std::optional<int64_t> window_right = std::nullopt;
  /// The position of each sequence's first query.
  int64_t q_offset = 0;
  /// In place of `q_offset`, gives each sequence's last query the position of its last key.
  bool aligns_ends = false;

  /// Replaces each score, after the soft cap and before `attn_mask`.
  std::optional<BoundMod> score_mod = std::nullopt;
  /// A query sees only the keys that this and all other masks admit.
  std::optional<BoundMod> mask_mod = std::nullopt;
  /// Spares `mask_mod` the empty and the full blocks. It needs a `mask_mod`, and no offset or packing.
  std::optional<BlockMask> block_mask = std::nullopt;
  bool returns_max_scores = false;
};

struct AttentionOutputs {
  Tensor out;  // B x H x Q x E in the dtype of `query`, with any strides
  Tensor lse;  // B x H x Q, contiguous fp32: the natural logarithm of each row's denominator

  /// This is for the backward pass: B x H x Q x 2, contiguous fp32.
  Tensor statistics;
  /// With `returns_max_scores`, each row's largest visible score: B x H x Q, contiguous fp32.
  std::optional<Tensor> max_scores = std::nullopt;
};

/// An absent gradient is zero.
struct AttentionUpstream {
  std::optional<Tensor> out = std::nullopt;
  std::optional<Tensor> lse = std::nullopt;
};

/// Each has the shape and dtype of its argument, and any strides.
struct AttentionGradients {
  std::optional<Tensor> query = std::nullopt;
  std::optional<Tensor> key = std::nullopt;
  std::optional<Tensor> value = std::nullopt;
  std::optional<Tensor> attn_mask = std::nullopt;
  std::optional<Tensor> sinks = std::nullopt;
  /// Either empty, or an entry for each table of `score_mod`.
  std::vector<std::optional<Tensor>> tables = {};  // NOLINT(*-member-init)
};

/// `out` has its heads inside its rows in memory if `query` has. The allocator sees each output as a matrix
/// with B x H x Q rows.
AttentionOutputs allocate_outputs(const Attention& call, const Allocator& allocate);
void forward(const Context& context, const Attention& call, const AttentionOutputs& outputs);
void backward(const Context& context, const Attention& call, const AttentionOutputs& outputs,
              const AttentionUpstream& upstream, const AttentionGradients& gradients);

}  // namespace stretto
