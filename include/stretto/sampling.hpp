// Draws tokens from the head of a language model. Their log-probabilities have the bits that TokenLogprobs
// gives for the same tokens, and nothing about a row depends on the other rows.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "stretto/context.hpp"
#include "stretto/loss.hpp"
#include "stretto/matrix.hpp"

namespace stretto {

/// The temperature and the filters, in the order in which they apply. A filter keeps all tokens that tie.
struct Distribution {
  /// Zero takes the likeliest token, and the first of several.
  double temperature = 1;
  /// Keeps this many of the likeliest tokens. Zero keeps all.
  int64_t top_k = 0;
  /// Keeps the fewest likeliest tokens that together have this probability.
  double top_p = 1;
  /// Keeps the tokens that are at least this likely, relative to the likeliest.
  double min_p = 0;
};

/// Changes one token's logit before the temperature applies. The steps come in the order of the fields.
struct Adjustment {
  int32_t token = 0;
  /// Is added. Minus infinity forbids the token.
  float bias = 0;
  /// Divides a positive logit, and multiplies a negative one.
  float repetition = 1;
  /// Is subtracted.
  float penalty = 0;
};

constexpr int kMaxAlternatives = 20;

/// How to choose one row's token.
struct Draw {
  Distribution distribution = {};
  /// The random numbers are a function of these two and of the candidate token.
  uint64_t seed = 0;
  int32_t position = 0;
  /// In rising order of their tokens.
  std::vector<Adjustment> adjustments = {};  // NOLINT(*-member-init)
  /// Token t may be drawn only if bit t % 32 of word t / 32 is set. Without any words, every token may.
  std::vector<uint32_t> allowed = {};  // NOLINT(*-member-init)
  /// A token to take in place of drawing one.
  std::optional<int32_t> token = std::nullopt;
  /// How many of the likeliest tokens to list, up to kMaxAlternatives.
  int64_t alternatives = 0;
};

/// A log-probability includes the temperature, which counts as 1 if it is zero, but no filter or adjustment.
struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;
};

struct Drawn : ScoredToken {
  std::vector<ScoredToken> alternatives = {};  // NOLINT(*-member-init)

  /// It is false if a logit was NaN or infinitely large, or if every token was forbidden.
  [[nodiscard]] bool is_valid() const { return token >= 0; }
};

/// Throws std::invalid_argument unless every field is within its range.
void check(const Distribution& distribution);

/// Takes one Draw for each row of `logits.x`. It waits for the device, and so cannot be captured in a graph.
std::vector<Drawn> sample(const Context& context, const Logits& logits, std::span<const Draw> draws);

/// `sample` in two halves, between which the caller can queue more work.
class PendingDraws {
 public:
  /// Queues the kernels on the context's stream.
  PendingDraws(const Context& context, const Logits& logits, std::span<const Draw> draws);
  PendingDraws(PendingDraws&& other) noexcept;
  PendingDraws& operator=(PendingDraws&& other) noexcept;
  ~PendingDraws();

  /// Queues a copy of the tokens of `rows` to the memory of the device. An invalid token becomes zero.
  void copy_tokens(const Context& context, std::span<const int64_t> rows, int32_t* to) const;
  /// Waits for these draws, but for nothing that was queued after them.
  [[nodiscard]] std::vector<Drawn> wait() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto
