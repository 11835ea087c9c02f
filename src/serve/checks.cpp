#include "serve/checks.hpp"

#include <cmath>
#include <limits>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::serve {
namespace {

/// Positions and tokens are exact in fp32 up to here, and as many pages have slots that fit an int32.
constexpr int64_t kMaxCount = int64_t{1} << 24;
constexpr int64_t kMaxGuesses = 64;
constexpr double kMaxPenalty = 1e6;

void require_between(const char* name, int64_t value, int64_t min, int64_t max) {
  require(value >= min && value <= max, "`", name, "` is ", value, ", but must be from ", min, " to ", max,
          ".");
}

void require_token(const char* name, Token token, int64_t vocabulary) {
  require(token >= 0 && token < vocabulary, "`", name, "` has the token id ", token,
          ", but the model's ids are from 0 to ", vocabulary - 1, ". Use the model's own tokenizer.");
}

void check_penalties(const Request& request, int64_t vocabulary) {
  for (const auto& [token, bias] : request.logit_bias) {
    require_token("logit_bias", token, vocabulary);
    require(bias <= kMaxPenalty && (bias >= -kMaxPenalty || std::isinf(bias)), "`logit_bias` is ", bias,
            " for token ", token, ", but must be from -1e6 to 1e6, or minus infinity to forbid the token.");
  }
  for (const auto& [name, penalty] : {std::pair("presence_penalty", request.presence_penalty),
                                      std::pair("frequency_penalty", request.frequency_penalty)})
    require(std::abs(penalty) <= kMaxPenalty, "`", name, "` is ", penalty, ", but must be from -1e6 to 1e6.");
  require(request.repetition_penalty >= 1 / kMaxPenalty && request.repetition_penalty <= kMaxPenalty,
          "`repetition_penalty` is ", request.repetition_penalty,
          ", but must be from 1e-6 to 1e6. A value of 1 means no penalty.");
}

}  // namespace

void check(const Settings& settings) {
  require_between("vocabulary", settings.vocabulary, 1, kMaxCount);
  require_between("max_length", settings.max_length, 1, kMaxCount);
  require_between("pages", settings.pages, 0, kMaxCount);
  require_between("step_tokens", settings.step_tokens, 1, kMaxCount);
  require_between("step_requests", settings.step_requests, 1, kMaxCount);
  require_between("speculate", settings.speculate, 0, kMaxGuesses);
  require(!settings.has_states || settings.speculate == 0, "`speculate` is ", settings.speculate,
          ", but a model with recurrences cannot take back a wrong guess. Set it to 0.");
  require_between("small_step_tokens", settings.small_step_tokens, 0, kMaxCount);
}

int64_t check(const Request& request, const Settings& settings) {
  const auto prompt = static_cast<int64_t>(request.prompt.size());
  require(prompt > 0, "The prompt has no tokens, but needs at least one, such as the tokenizer's BOS token.");
  require(request.max_tokens >= 0, "`max_tokens` is ", request.max_tokens, ", but must not be negative.");
  require(request.max_tokens <= settings.max_length - prompt, "The prompt has ", prompt,
          " tokens and `max_tokens` is ", request.max_tokens,
          ", but together they must be at most `max_length`, which is ", settings.max_length,
          ". Shorten the prompt or lower `max_tokens`.");
  const int64_t pages = ceil_div(prompt + request.max_tokens, kPageTokens);
  require(pages <= settings.pages, "The prompt has ", prompt, " tokens and `max_tokens` is ",
          request.max_tokens, ", but the whole cache holds only ", settings.pages * kPageTokens,
          ". Shorten the prompt, lower `max_tokens` or raise `cache_bytes`.");
  for (const Token token : request.prompt) require_token("prompt", token, settings.vocabulary);
  for (const Token token : request.stop_token_ids)
    require_token("stop_token_ids", token, settings.vocabulary);
  check(request.distribution);
  check_penalties(request, settings.vocabulary);
  require_between("top_logprobs", request.top_logprobs, 0, kMaxAlternatives);
  return pages;
}

}  // namespace stretto::serve
