// Packs parts of sequences into a Batch, together with a Draw for each row whose logits are wanted.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "serve/sequence.hpp"

namespace stretto::serve {

class BatchBuilder {
 public:
  explicit BatchBuilder(const Settings& settings) : settings_(settings) { batch_.query_starts = {0}; }

  [[nodiscard]] bool is_empty() const { return sequences_.empty(); }

  /// Adds the positions from `first` up to `end` of a sequence whose tokens are followed by `guesses`.
  void add(const Sequence& sequence, std::span<const Token> guesses, int first, int end);
  /// Asks for a draw at a position of the sequence that was added last.
  void draw_at(int position, Draw draw);

  /// Queues the model and the draws. It can be called only once. `fill_tokens` is that of Batch.
  PendingDraws start(const Context& context, Model& model,
                     std::function<void(int32_t*)> fill_tokens = nullptr);

 private:
  void finish();

  const Settings& settings_;
  Batch batch_;
  std::vector<const Sequence*> sequences_;
  std::vector<Draw> draws_;
  /// The draws whose sequences have a constraint.
  std::vector<std::pair<size_t, const Sequence*>> constrained_;
};

}  // namespace stretto::serve
