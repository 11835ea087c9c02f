// The engine on a toy model, whose logits depend on every token that the page table leads to.
#include "stretto/serve.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "kernels/sampling/philox.hpp"

namespace stretto::serve {
namespace {

constexpr int kVocabulary = 8;
constexpr uint64_t kUnwritten = ~uint64_t{0};

class ToyModel final : public Model {
 public:
  /// A model with another `salt` disagrees at a quarter of the positions.
  explicit ToyModel(int64_t pages, uint64_t salt = 0) : slots_(pages * kPageTokens, kUnwritten), salt_(salt) {
    for (int token = 0; token < kVocabulary; ++token) weight_[token * kVocabulary + token] = 1;
  }

  Logits forward(const Batch& batch) override {
    if (std::exchange(fails_next, false)) throw std::runtime_error("the model failed");
    std::vector<int32_t> tokens = batch.tokens;
    if (batch.fill_tokens) batch.fill_tokens(tokens.data());
    steps_ahead += batch.fill_tokens ? 1 : 0;
    for (size_t row = 0; row < tokens.size(); ++row) {
      if (batch.slots[row] >= 0)
        slots_.at(batch.slots[row]) = (batch.positions[row] * 16 + batch.adapter) * kVocabulary + tokens[row];
    }
    std::set<int> places;
    for (size_t request = 0; request < batch.lengths.size(); ++request)
      EXPECT_TRUE(batch.lengths[request] == 0
                      ? batch.states[request] == 0
                      : batch.states[request] > 0 && places.insert(batch.states[request]).second);
    x_.clear();
    for (const int row : batch.outputs) {
      const uint64_t hash = hash_of_prefix(batch, row);
      for (int token = 0; token < kVocabulary; ++token)
        x_.push_back(static_cast<float>(hash >> (8 + 4 * token) & 7U));
    }
    const auto rows = static_cast<int64_t>(batch.outputs.size());
    return {Matrix::row_major(x_.data(), DType::Float32, rows, kVocabulary),
            Matrix::row_major(weight_.data(), DType::Float32, kVocabulary, kVocabulary)};
  }

  bool fails_next = false;
  int steps_ahead = 0;

 private:
  [[nodiscard]] uint64_t hash_of_prefix(const Batch& batch, int row) const {
    const auto request = std::ranges::upper_bound(batch.query_starts, row) - batch.query_starts.begin() - 1;
    const int position = batch.lengths.at(request) - (batch.query_starts.at(request + 1) - row);
    EXPECT_EQ(position, batch.positions[row]);
    const int32_t* pages = &batch.page_table[request * (batch.page_table.size() / batch.lengths.size())];
    uint64_t hash = 0;
    bool reads_unwritten = false;
    for (int key = 0; key <= position; ++key) {
      const uint64_t value = slots_.at(pages[key / kPageTokens] * kPageTokens + key % kPageTokens);
      reads_unwritten |= value / 16 / kVocabulary != static_cast<uint64_t>(key);
      hash = (hash ^ hash >> 29U ^ value) * 0x9E3779B97F4A7C15U;
    }
    EXPECT_FALSE(reads_unwritten);
    return hash >> 62U == 0 ? hash * (2 * salt_ + 1) : hash;
  }

  std::vector<uint64_t> slots_;
  uint64_t salt_;
  std::vector<float> weight_ = std::vector<float>(size_t{kVocabulary} * kVocabulary);
  std::vector<float> x_;
};

struct Outcome {
  void add(const Update& update) {
    for (const auto* part : {&update.prompt_tokens, &update.tokens}) {
      for (const Drawn& drawn : *part) tokens.emplace_back(drawn.token, drawn.logprob);
    }
    finish = update.finish;
  }

  std::vector<std::pair<Token, float>> tokens;
  std::optional<Finish> finish;
};

Settings settings_with(int64_t pages) {
  return {.vocabulary = kVocabulary, .max_length = 1000, .pages = pages};
}

Outcome run_alone(const Request& request) {
  const Settings settings = settings_with(8);
  Engine engine(settings);
  ToyModel model(settings.pages);
  engine.add(request);
  Outcome outcome;
  while (!outcome.finish) {
    for (const Update& update : engine.step({}, model)) outcome.add(update);
  }
  return outcome;
}

class Random {
 public:
  explicit Random(int seed) : bits_(seed) {}

  int below(int end) { return static_cast<int>(bits_() % end); }
  template <class Choice>
  Choice one_of(std::initializer_list<Choice> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }

  /// Prompts often share pages, and often end at or beside the end of one.
  Request request() {
    Request request{.prompt = {},
                    .max_tokens = one_of({0, 1, 5, 30, 70}),
                    .distribution = {.temperature = one_of({0.0, 1.0, 3.0}), .top_p = one_of({1.0, 0.8})},
                    .seed = static_cast<uint64_t>(below(2)),
                    .frequency_penalty = one_of({0.0, 0.0, 0.3}),
                    .repetition_penalty = one_of({1.0, 1.0, 1.2}),
                    .scores_prompt = below(6) == 0,
                    .adapter = one_of({0, 0, 0, 1, 2})};
    const int family = below(2);
    for (int left = one_of({1, 30, 60, 63, 64, 65, 127, 128, 150}); left > 0; --left)
      request.prompt.push_back(static_cast<Token>(request.prompt.size() * (family + 1) % 5));
    if (below(2) == 0) request.prompt.back() = below(kVocabulary);
    if (below(4) == 0) request.stop_token_ids = {below(kVocabulary)};
    return request;
  }

 private:
  std::mt19937 bits_;
};

void run_random_traffic(int seed, Statistics& totals, int& steps_ahead) {
  Random random(seed);
  Settings settings = settings_with(random.one_of({4, 5, 7, 30}));
  settings.step_tokens = random.one_of({7, 64, 100, 2048});
  settings.step_requests = random.one_of({2, 256});
  settings.speculate = random.one_of({0, 0, 1, 4});
  settings.runs_ahead = random.below(4) > 0;
  settings.pads_small_steps = random.below(2) == 0;
  Engine engine(settings);
  ToyModel model(settings.pages);
  ToyModel draft(settings.pages, 1);
  Model* const guesser = settings.speculate > 0 && random.below(2) == 0 ? &draft : nullptr;

  constexpr size_t kRequests = 10;
  std::vector<Request> requests;
  std::map<RequestId, Outcome> open;
  for (int steps = 0; requests.size() < kRequests || !open.empty(); ++steps) {
    ASSERT_LT(steps, 5000);
    while (requests.size() < kRequests && random.below(3) == 0)
      open[engine.add(requests.emplace_back(random.request()))];
    if (!open.empty() && random.below(80) == 0) {
      const auto victim = std::next(open.begin(), random.below(static_cast<int>(open.size())));
      engine.cancel(victim->first);
      open.erase(victim);
    }
    if (!open.empty() && random.below(150) == 0) {
      model.fails_next = true;
    }
    // A step that was queued ahead may end without a call of the model.
    std::vector<Update> updates;
    const bool may_fail = model.fails_next;
    try {
      updates = engine.step({}, model, guesser);
      EXPECT_EQ(model.fails_next, may_fail);
    } catch (const std::runtime_error&) {
      EXPECT_TRUE(may_fail);
    }
    for (const Update& update : updates) {
      Outcome& outcome = open.at(update.request);
      outcome.add(update);
      if (!outcome.finish) continue;
      const Outcome alone = run_alone(requests[update.request]);
      ASSERT_EQ(outcome.tokens, alone.tokens);
      ASSERT_EQ(outcome.finish, alone.finish);
      open.erase(update.request);
    }
  }
  const Statistics found = engine.statistics();
  EXPECT_EQ(found.used_pages + found.running + found.waiting, 0);
  steps_ahead += model.steps_ahead;
  totals.preemptions += found.preemptions;
  totals.reused_tokens += found.reused_tokens;
  totals.guesses += found.guesses;
  totals.accepted_guesses += found.accepted_guesses;
}

TEST(Serve, EachRequestEqualsItsRunAloneAndEveryPageComesBack) {
  Statistics totals;
  int steps_ahead = 0;
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    run_random_traffic(seed, totals, steps_ahead);
  }
  EXPECT_GT(steps_ahead, 0);
  EXPECT_GT(totals.preemptions, 0);
  EXPECT_GT(totals.reused_tokens, 0);
  EXPECT_GT(totals.accepted_guesses, 0);
  EXPECT_GT(totals.guesses, totals.accepted_guesses);
}

TEST(Serve, OnlyRequestsWithOneAdapterAndOneKeySharePages) {
  Engine engine(settings_with(20));
  ToyModel model(20);
  const auto reused_by = [&](int adapter, const char* key) {
    const int64_t before = engine.statistics().reused_tokens;
    engine.add({.prompt = std::vector<Token>(130, 3), .max_tokens = 1, .adapter = adapter, .cache_key = key});
    engine.step({}, model);
    return engine.statistics().reused_tokens - before;
  };
  EXPECT_EQ(reused_by(0, "one"), 0);
  EXPECT_EQ(reused_by(0, "two"), 0);
  EXPECT_EQ(reused_by(1, "one"), 0);
  EXPECT_EQ(reused_by(0, "one"), 128);
  engine.reset_cache(20);
  EXPECT_EQ(reused_by(0, "one"), 0);
}

TEST(Serve, TheCacheCannotShrinkBelowAnUnfinishedRequest) {
  Engine engine(settings_with(4));
  const RequestId request = engine.add({.prompt = {1}, .max_tokens = 150});
  EXPECT_THROW(engine.reset_cache(2), std::invalid_argument);
  engine.cancel(request);
  engine.reset_cache(2);
  EXPECT_THROW(engine.add({.prompt = {1}, .max_tokens = 150}), std::invalid_argument);
}

/// These are known answers of Random123, the generator's reference library.
TEST(Sampling, PhiloxGivesTheKnownAnswers) {
  const auto words = [](uint64_t key, abi::sampling::Words counter) {
    return std::to_array(abi::sampling::philox(key, counter).at);
  };
  EXPECT_EQ(words(0, {}), (std::array{0x6627e8d5U, 0xe169c58dU, 0xbc57ac4cU, 0x9b00dbd8U}));
  EXPECT_EQ(words(0x299f31d0a4093822U, {{0x243f6a88U, 0x85a308d3U, 0x13198a2eU, 0x03707344U}}),
            (std::array{0xd16cfe09U, 0x94fdccebU, 0x5001e420U, 0x24126ea1U}));
}

TEST(Sampling, TheUniformNumberExcludesBothEnds) {
  EXPECT_GT(abi::sampling::open_uniform(0), 0);
  EXPECT_LT(abi::sampling::open_uniform(0xFFFFFFFFU), 1);
}

}  // namespace
}  // namespace stretto::serve
