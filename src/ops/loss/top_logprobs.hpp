// The part of TokenLogprobs that lists each token's likeliest labels.
#pragma once

#include "ops/loss/lm_head.hpp"

namespace stretto::detail {

/// The backward pass has a small kernel for each place in the list.
constexpr int64_t kMaxTopK = 1024;

/// Some tokens' softmax, in the terms of softmax_statistics.hpp.
struct ChunkSoftmax {
  Matrix largest;
  Matrix log_total;
  Matrix mean_gap;
  double inverse_cap;
  Operand gain;
  Operand temperature;
};

class TopLogprobs {
 public:
  /// `labels` and `logits` are the saved outputs: k x T, in compacted order.
  TopLogprobs(Engine& engine, const Matrix& labels, const Matrix& logits, bool has_softcap)
      : engine_(engine), labels_(labels), logits_(logits), has_softcap_(has_softcap) {}

  /// Takes the chunk's raw logits, and their reductions from `softmax_statistics`.
  void select(const Chunk& chunk, const Matrix& raw, const std::vector<Buffer>& blocks);
  /// Fills the chunk's rows of the T x k `gaps`.
  void find_gaps(const Chunk& chunk, const ChunkSoftmax& softmax, const Matrix& gaps);
  /// Writes the results in the caller's order.
  void finish(const ChunkedLmHead& chunks, const Matrix& gaps, const Matrix& log_total,
              const TokenLogprobsOutputs& outputs);

  /// Returns the sum of each token's upstream gradients, which pulls all its logits down.
  Buffer sum_upstream(const Chunk& chunk, const Matrix& d_top);
  /// Overwrites the listed labels' elements of `dz`, and adds their own terms to `d_temperatures`. Adding to
  /// the rounded elements instead would lose a confident token's gradient.
  void set_gradients(const Chunk& chunk, const ChunkSoftmax& softmax, const TokenLogprobsUpstream& upstream,
                     const Matrix& upstream_sum, const Matrix& dz,
                     const std::optional<Matrix>& d_temperatures);

 private:
  Engine& engine_;
  Matrix labels_;
  Matrix logits_;
  bool has_softcap_;
};

}  // namespace stretto::detail
