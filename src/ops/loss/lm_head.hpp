// What CrossEntropy and TokenLogprobs share: a walk over the logits in chunks of tokens.
//
// The tokens that are not ignored are compacted to the front, so ignored ones cost no GEMM work. A token's
// place is its row in that order. Only the device knows how many there are. Every chunk is therefore queued,
// and the kernels of a chunk past the count return at once.
#pragma once

#include <functional>
#include <optional>

#include "backend/rows.hpp"
#include "engine/engine.hpp"
#include "stretto/loss.hpp"

namespace stretto::detail {

void check_lm_head(const LmHead& head);
void check_gradients(const LmHead& head, const LmHeadGradients& gradients);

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
  ChunkedLmHead(Engine& engine, const LmHead& head);

  [[nodiscard]] int64_t tokens() const { return head_.x.rows; }
  [[nodiscard]] int64_t vocabulary() const { return head_.weight.rows; }
  /// Holds the place of each of the caller's tokens, or a negative number if it is ignored or its label is
  /// bad.
  [[nodiscard]] const Matrix& places() const { return compaction_.places; }
  /// Gathers a matrix that is in compacted order back into the caller's order, with zeros for ignored tokens.
  [[nodiscard]] Operand in_callers_order(const std::optional<Matrix>& by_place) const {
    return Operand::gathered(by_place, places());
  }

  /// There is a first chunk even without tokens, because it sets the weight's gradient to zero.
  void for_each_chunk(const std::function<void(const Chunk&)>& body);

  void gather_x(const Chunk& chunk);
  /// The product that gives the chunk's logits from `chunk.x`, without the bias.
  [[nodiscard]] Product logits(const Chunk& chunk) const;
  Buffer allocate_logits(const Chunk& chunk);

  /// These two take `dz`, the gradient of the chunk's logits. `d_x` is in compacted order, and `d_weight` is
  /// fp32.
  void find_x_gradient(const Chunk& chunk, const Matrix& dz, const Operand& row_scale, const Matrix& d_x);
  void add_to_weight_gradient(const Chunk& chunk, const Buffer& dz, const Buffer& x, const Matrix& d_weight);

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
