#include "serve/sequence.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace stretto::serve {
namespace {

constexpr int kAllScored = std::numeric_limits<int>::max();
constexpr Token kNoMoreTokens = std::numeric_limits<Token>::max();

/// Folds a value into a hash, with the constants of SplitMix64.
uint64_t mixed(uint64_t hash, uint64_t value) {
  uint64_t x = (hash ^ value) + 0x9E3779B97F4A7C15U;
  x = (x ^ x >> 30U) * 0xBF58476D1CE4E5B9U;
  x = (x ^ x >> 27U) * 0x94D049BB133111EBU;
  return x ^ x >> 31U;
}

uint64_t seed_of(const Request& request) {
  uint64_t seed = mixed(mixed(0, request.seed), request.sample);
  for (const Token token : request.prompt) seed = mixed(seed, token);
  return seed;
}

}  // namespace

Sequence::Sequence(RequestId id, Request request)
    : id_(id),
      request_(std::move(request)),
      tokens_(request_.prompt),
      max_size_(size() + static_cast<int>(request_.max_tokens)),
      scored_(request_.scores_prompt && size() > 1 ? 0 : kAllScored),
      seed_(seed_of(request_)) {
  std::sort(request_.stop_token_ids.begin(), request_.stop_token_ids.end());
  if (request_.repetition_penalty == 1) return;
  for (const Token token : tokens_) counts_[token] = 0;
}

PageKey Sequence::key_of(int page, Page parent) const {
  PageKey key;
  key.parent = parent;
  if (page == 0) {
    key.adapter = request_.adapter;
    key.cache_key = request_.cache_key;
  }
  std::copy_n(tokens_.begin() + int64_t{page} * kPageTokens, kPageTokens, key.tokens.begin());
  return key;
}

Draw Sequence::scoring_draw(int position) const {
  return {.distribution = request_.distribution,
          .token = tokens_[position + 1],
          .alternatives = request_.top_logprobs};
}

Draw Sequence::next_draw(std::span<const Token> guesses) const {
  return {.distribution = request_.distribution,
          .seed = seed_,
          .position = size() + count_of(guesses),
          .adjustments = adjustments(guesses),
          .alternatives = request_.top_logprobs};
}

bool Sequence::has_penalties() const {
  return request_.presence_penalty != 0 || request_.frequency_penalty != 0 ||
         request_.repetition_penalty != 1;
}

std::vector<Adjustment> Sequence::adjustments(std::span<const Token> guesses) const {
  std::vector<Adjustment> found;
  const auto penalize = [&](Adjustment& change, int count) {
    change.repetition = static_cast<float>(request_.repetition_penalty);
    change.penalty =
        count == 0 ? 0 : static_cast<float>(request_.presence_penalty + request_.frequency_penalty * count);
  };
  // The two maps are in order, so one pass merges them.
  auto counted = counts_.begin();
  auto biased = request_.logit_bias.begin();
  while (counted != counts_.end() || biased != request_.logit_bias.end()) {
    const Token token = std::min(counted != counts_.end() ? counted->first : kNoMoreTokens,
                                 biased != request_.logit_bias.end() ? biased->first : kNoMoreTokens);
    Adjustment& change = found.emplace_back(Adjustment{token});
    if (counted != counts_.end() && counted->first == token) penalize(change, (counted++)->second);
    if (biased != request_.logit_bias.end() && biased->first == token)
      change.bias = static_cast<float>((biased++)->second);
  }
  if (!has_penalties()) return found;
  for (const Token guess : guesses) {
    auto place = std::ranges::lower_bound(found, guess, {}, &Adjustment::token);
    if (place == found.end() || place->token != guess) place = found.insert(place, {guess});
    const auto earlier = counts_.find(guess);
    penalize(*place, (earlier == counts_.end() ? 0 : earlier->second) +
                         static_cast<int>(std::ranges::count(guesses, guess)));
  }
  return found;
}

void Sequence::add_score(Drawn drawn, Update& update) {
  if (!drawn.is_valid()) {
    update.finish = Finish::Invalid;
    return;
  }
  update.prompt_tokens.push_back(std::move(drawn));
  if (!scores_at(++scored_)) scored_ = kAllScored;
}

void Sequence::add_token(Drawn drawn, Update& update) {
  if (!drawn.is_valid()) {
    update.finish = Finish::Invalid;
    return;
  }
  tokens_.push_back(drawn.token);
  if (has_penalties()) ++counts_[drawn.token];
  if (std::ranges::binary_search(request_.stop_token_ids, drawn.token)) {
    update.finish = Finish::Stop;
  } else if (remaining() == 0) {
    update.finish = Finish::Length;
  }
  update.tokens.push_back(std::move(drawn));
}

}  // namespace stretto::serve
