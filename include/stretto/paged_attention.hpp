// Causal attention over a cache of pages, for inference, and the operation that fills those pages.
//
// Every table stays on the device and the host plans nothing, so both operations replay in a CUDA graph. A
// bad entry of a table is never followed. It throws std::out_of_range: on the CPU at once, and on a GPU from
// `check` or a later call. That call's results are then unspecified.
#pragma once

#include <optional>

#include "stretto/context.hpp"
#include "stretto/operation.hpp"
#include "stretto/tensor.hpp"

namespace stretto {

/// The tokens of one page.
constexpr int64_t kPageTokens = 64;

/// For R requests with T queries in all, of H heads, and a pool of P pages of G heads. A request's queries
/// are its last positions. Tensors may have any strides, and whatever no query sees may hold NaN.
struct PagedAttention {
  Tensor q;  // T x H x D
  /// P x G x 64 x D, in the dtype of `q` or in Fp8, which here means E4M3 codes. Head h reads head h / (H /
  /// G).
  Tensor k_pages;
  /// P x G x 64 x E, in the dtype of `k_pages`. For MLA, it is a view of the first channels of `k_pages`.
  Tensor v_pages;
  /// R x W in int32. Position p of request r lies in page `page_table[r][p / 64]`. An entry is read only if
  /// a query sees a key of its page.
  Tensor page_table;
  /// R in int32: each request's keys, including those of its queries. A length of zero gives zeros.
  Tensor lengths;
  /// R + 1 running sums in int32, from zero on. Rows of `q` after the last give zeros. Without it, each
  /// request has one query.
  std::optional<Tensor> query_starts = std::nullopt;
  /// H logits, each of which is one more term in its head's denominators.
  std::optional<Tensor> sinks = std::nullopt;
  /// P x G x 64 in fp32, for Fp8 pages only. An element is its code times its scale, rounded to the dtype of
  /// `q`.
  std::optional<Tensor> k_scales = std::nullopt;
  std::optional<Tensor> v_scales = std::nullopt;

  /// By default 1 / sqrt(D).
  std::optional<double> scale = std::nullopt;
  /// Replaces each scaled score z by `softcap * tanh(z / softcap)`.
  std::optional<double> softcap = std::nullopt;
  /// A query at position p sees keys p - `window_left` to p, both included.
  std::optional<int64_t> window_left = std::nullopt;
  /// Each row has the bits that a causal Attention gives it on the whole sequence. Without this, a GPU may
  /// divide a request's keys among its multiprocessors, and a row's last bits then depend on the batch.
  bool exact = true;
};

struct PagedAttentionOutputs {
  Tensor out;  // T x H x E, contiguous, in the dtype of `q`
  Tensor lse;  // T x H, contiguous fp32: the natural logarithm of each row's denominator
};

/// The allocator sees each output as a matrix with T x H rows. There is no backward pass.
PagedAttentionOutputs allocate_outputs(const PagedAttention& call, const Allocator& allocate);
void forward(const Context& context, const PagedAttention& call, const PagedAttentionOutputs& outputs);

/// Stores the keys and values of T tokens. They may have any strides and any floating dtype.
struct WritePages {
  Tensor k;  // T x G x D
  /// T x G x E. For MLA, whose values are a part of its keys, leave out this, `v_pages` and `v_scales`.
  std::optional<Tensor> v = std::nullopt;
  /// T in int32: 64 times the page, plus the place in it. A token with a negative slot is skipped, and no two
  /// others may have the same.
  Tensor slots;
};

/// These mean what they do in PagedAttention. A scale is the largest magnitude of one token's head, over 448.
struct WritePagesOutputs {
  Tensor k_pages;
  std::optional<Tensor> v_pages = std::nullopt;
  std::optional<Tensor> k_scales = std::nullopt;
  std::optional<Tensor> v_scales = std::nullopt;
};

void forward(const Context& context, const WritePages& call, const WritePagesOutputs& outputs);

}  // namespace stretto
