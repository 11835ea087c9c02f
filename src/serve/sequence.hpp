// One request's progress: its tokens so far, how to draw the next, and when it ends.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "serve/page_pool.hpp"
#include "support/arithmetic.hpp"

namespace stretto::serve {

/// The pages that hold the start of a sequence.
struct CachedPrefix {
  std::vector<Page> pages;
  /// How many of the first pages are in the pool's tree.
  int published = 0;
  /// How many tokens have their keys and values there, and how many in the draft model's cache.
  int computed = 0;
  int drafted = 0;
  /// See Batch::states.
  int state = 0;
};

class Sequence {
 public:
  /// The request has been checked.
  Sequence(RequestId id, Request request);

  [[nodiscard]] RequestId id() const { return id_; }
  [[nodiscard]] const Request& request() const { return request_; }
  /// The prompt and what has been generated.
  [[nodiscard]] std::span<const Token> tokens() const { return tokens_; }
  [[nodiscard]] int size() const { return count_of(tokens_); }
  /// How many more tokens it may generate.
  [[nodiscard]] int remaining() const { return max_size_ - size(); }

  /// The first position whose logits have yet to be read. Cached pages can serve only those before it.
  [[nodiscard]] int first_needed() const { return std::min(scored_, size() - 1); }
  /// The key of a page that its tokens fill.
  [[nodiscard]] PageKey key_of(int page, Page parent) const;

  /// Whether the logits at a position score a token of the prompt.
  [[nodiscard]] bool scores_at(int position) const { return position + 1 < count_of(request_.prompt); }
  [[nodiscard]] Draw scoring_draw(int position) const;
  /// How to draw the token that follows its tokens and then `guesses`.
  [[nodiscard]] Draw next_draw(std::span<const Token> guesses) const;

  /// Whether `next_draw` depends on the values of the tokens so far.
  [[nodiscard]] bool draws_by_history() const { return has_penalties() || request_.constraint; }

  /// Records the result of the next scoring draw, or of `next_draw`. Each may finish the request.
  void add_score(Drawn drawn, Update& update);
  void add_token(Drawn drawn, Update& update);

  CachedPrefix cache;

 private:
  [[nodiscard]] bool has_penalties() const;
  [[nodiscard]] std::vector<Adjustment> adjustments(std::span<const Token> guesses) const;

  RequestId id_;
  Request request_;
  std::vector<Token> tokens_;
  int max_size_;
  /// The next position to score, or the largest int if none is left.
  int scored_;
  uint64_t seed_;
  /// How often each token that may be penalized has been generated.
  std::map<Token, int> counts_;
};

}  // namespace stretto::serve
