// What the operations of stretto/loss.hpp share: a walk over the logits in chunks of tokens.
//
// The tokens that are not ignored are compacted to the front, so ignored ones cost no GEMM work. A token's
// place is its row in that order. Only the device knows how many there are. Every chunk is therefore queued,
// and the kernels of a chunk past the count return at once.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "backend/rows.hpp"
#include "engine/engine.hpp"
#include "ops/outputs.hpp"
#include "stretto/loss.hpp"

namespace stretto::detail {

void check_lm_head(const LmHead& head);
void check_gradients(const LmHead& head, const LmHeadGradients& gradients);

inline bool has_any(const LmHeadGradients& gradients) {
  return gradients.x || gradients.weight || gradients.bias;
}

/// Lists the gradients that a forward pass finds up to a factor. That of x is in compacted order.
void list_early_gradients(const OutputList& list, const LmHead& head, LmHeadGradients& early, bool of_x,
                          bool of_weight, bool of_bias);

inline OutputShape shape_of_loss(LossReduction reduction) {
  return {DType::Float32, reduction == LossReduction::None ? kTokens : 1, 1};
}

/// A program gives a value for each token, their sum and their mean. This binds the one that is wanted.
std::array<Result, 3> by_reduction(LossReduction reduction, const std::optional<Matrix>& result);

/// Repeats the gradient of a reduced loss for each token.
inline Matrix for_each_token(const Matrix& d_loss, int64_t tokens) {
  return d_loss.rows == tokens ? d_loss : Matrix{d_loss.data, d_loss.dtype, tokens, 1, 0, 1};
}

/// A token's label, inside a program. A token with a bad label has no place, and so adds nothing to any
/// gradient.
struct Label {
  Label(Value place, Value target, Value vocabulary);

  [[nodiscard]] Value nan_if_bad(Value value) const;

  Value is_bad;
  /// The results for `index_fault`.
  Value bad_index;
  Value bad_range;
};

inline Value upstream_weight(Value d_loss, Value divisor) { return d_loss / maximum(divisor, 1); }

/// A chunk has room for `size` tokens, of which the first `count` are real. What any buffer holds past them
/// is unspecified, and may be NaN.
struct Chunk {
  /// Returns the chunk's rows of a matrix that is in compacted order.
  [[nodiscard]] Matrix of(const Matrix& all) const { return all.row_range(first, size); }
  [[nodiscard]] std::optional<Matrix> of_any(const std::optional<Matrix>& all) const {
    return all ? std::optional(of(*all)) : std::nullopt;
  }
  /// Gathers the chunk's rows from a matrix that is in the caller's order.
  [[nodiscard]] Operand gather(const std::optional<Matrix>& all) const {
    return Operand::gathered(all, tokens);
  }

  int64_t first;
  int64_t size;
  Matrix count;
  Matrix all_or_none;
  Matrix tokens;
  Matrix target;
  /// Scratch for the tokens' rows of x.
  Buffer x;
};

/// Views row `which` of the statistics as a column, in compacted order.
inline Matrix statistic(const Matrix& statistics, int which) {
  return statistics.row_range(which, 1).transposed();
}

class ChunkedLmHead {
 public:
  /// The default chunk leaves room for logits of `stored`, or else of the dtype of x.
  ChunkedLmHead(Engine& engine, const LmHead& head, std::optional<DType> stored = std::nullopt);

  [[nodiscard]] int64_t tokens() const { return head_.x.rows; }
  [[nodiscard]] int64_t vocabulary() const { return head_.weight.rows; }
  [[nodiscard]] int64_t chunk_tokens() const { return compaction_.chunk_rows; }
  /// Holds the place of each of the caller's tokens, or a negative number if it is ignored or its label is
  /// bad.
  [[nodiscard]] const Matrix& places() const { return compaction_.places; }
  /// Gathers a matrix that is in compacted order back into the caller's order, with zeros for ignored tokens.
  [[nodiscard]] Operand in_callers_order(const std::optional<Matrix>& by_place) const {
    return Operand::gathered(by_place, places());
  }

  /// There is a first chunk even without tokens, because it sets the weight's gradient to zero.
  void for_each_chunk(const std::function<void(const Chunk&)>& body);

  /// Copies the chunk's rows of a matrix that is in the caller's order.
  void gather(const Chunk& chunk, const Matrix& all, const Matrix& rows);
  void gather_x(const Chunk& chunk) { gather(chunk, head_.x, chunk.x); }
  /// The product that gives the chunk's logits from `chunk.x`, without the bias.
  [[nodiscard]] Product logits(const Chunk& chunk) const;
  Buffer allocate_logits(const Chunk& chunk);

  /// These take `dz`, the gradient of the chunk's logits. `d_x` is in compacted order, and the others are
  /// fp32.
  void find_x_gradient(const Chunk& chunk, const Matrix& dz, const Operand& row_scale, const Matrix& d_x);
  void add_to_weight_gradient(const Chunk& chunk, const Buffer& dz, const Buffer& x, const Matrix& d_weight);
  void add_to_bias_gradient(const Chunk& chunk, const Matrix& dz, const Operand& row_scale,
                            const Matrix& d_bias);

  /// Runs the backward pass of a loss whose gradients were found early, by applying `d_loss / divisor`.
  void scale_early(const LmHeadGradients& early, const Matrix& d_loss, const Operand& divisor,
                   const LmHeadGradients& gradients);

  /// Runs a backward pass of three GEMMs for each chunk. `logit_gradients` runs the first, over
  /// `logits(chunk)`. Its results are the logits' gradient, and that gradient's sum over the tokens.
  void recompute_gradients(
      const LmHeadGradients& gradients,
      const std::function<void(const Chunk&, const std::vector<Result>&)>& logit_gradients);

 private:
  /// Returns fp32 memory in which to sum over the chunks, which is `gradient` itself if that is fp32.
  std::optional<Buffer> in_fp32(const std::optional<Matrix>& gradient);

  Engine& engine_;
  const LmHead& head_;
  Compaction compaction_;
};

}  // namespace stretto::detail
