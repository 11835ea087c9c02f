// One step of the engine: plan, guess, run the model, and keep what it drew.
#include <algorithm>
#include <utility>

#include "serve/batch_builder.hpp"
#include "serve/checks.hpp"
#include "serve/guesses.hpp"
#include "serve/scheduler.hpp"
#include "stretto/serve.hpp"
#include "support/text.hpp"

namespace stretto::serve {
namespace {

/// Adds a work's tokens and draws to the batch, and returns how many draws those are.
int add_to(BatchBuilder& batch, const Work& work) {
  const Sequence& sequence = *work.sequence;
  const int end = work.end + count_of(work.guesses);
  batch.add(sequence, work.guesses, work.first, end);
  int draws = 0;
  for (int position = std::max(work.first, sequence.first_needed()); position < end; ++position) {
    if (sequence.scores_at(position)) {
      batch.draw_at(position, sequence.scoring_draw(position));
    } else if (sequence.remaining() > 0) {
      batch.draw_at(position,
                    sequence.next_draw(std::span(work.guesses).first(position + 1 - sequence.size())));
    } else {
      break;
    }
    ++draws;
  }
  return draws;
}

/// Keeps a work's results, up to the first token that was not guessed.
Update keep(const Work& work, std::span<Drawn> results, Statistics& statistics) {
  Sequence& sequence = *work.sequence;
  Update update{sequence.id()};
  size_t accepted = 0;
  for (Drawn& drawn : results) {
    if (update.finish) break;
    if (sequence.scores_at(sequence.first_needed())) {
      sequence.add_score(std::move(drawn), update);
      continue;
    }
    const bool was_guessed = accepted < work.guesses.size() && drawn.token == work.guesses[accepted];
    sequence.add_token(std::move(drawn), update);
    if (!was_guessed) break;
    ++accepted;
  }
  sequence.cache.computed = work.end + static_cast<int>(accepted);
  if (!update.finish && sequence.remaining() == 0 && work.end == sequence.size())
    update.finish = Finish::Length;

  statistics.computed_tokens += work.end - work.first + count_of(work.guesses);
  statistics.generated_tokens += count_of(update.tokens);
  statistics.guesses += count_of(work.guesses);
  statistics.accepted_guesses += static_cast<int64_t>(accepted);
  return update;
}

}  // namespace

struct Engine::State {
  explicit State(const Settings& given) : settings(given) {}

  std::vector<Update> step(const Context& context, Model& model, Model* draft) {
    std::vector<Work> works = scheduler.plan();
    if (works.empty()) return {};
    if (draft != nullptr) {
      guess_with_draft(context, *draft, settings, works);
    } else {
      std::ranges::for_each(works, guess_from_repeats);
    }
    BatchBuilder batch(settings);
    std::vector<int> draws;
    for (const Work& work : works) draws.push_back(add_to(batch, work));
    std::vector<Drawn> drawn = batch.run(context, model);

    ++statistics.steps;
    std::vector<Update> updates;
    std::span<Drawn> rest = drawn;
    for (size_t index = 0; index < works.size(); ++index) {
      Update update = keep(works[index], rest.first(draws[index]), statistics);
      rest = rest.subspan(draws[index]);
      Sequence& sequence = *works[index].sequence;
      CachedPrefix& cache = sequence.cache;
      cache.drafted = draft != nullptr ? std::min(cache.drafted, cache.computed) : cache.computed;
      scheduler.publish_computed(sequence);
      if (update.finish) scheduler.remove(sequence.id());
      if (update.finish || !update.tokens.empty() || !update.prompt_tokens.empty())
        updates.push_back(std::move(update));
    }
    return updates;
  }

  Settings settings;
  Statistics statistics;
  Scheduler scheduler{settings, statistics};
  RequestId next_id = 0;
};

Engine::Engine(const Settings& settings) {
  check(settings);
  state_ = std::make_unique<State>(settings);
}

Engine::~Engine() = default;

RequestId Engine::add(Request request) {
  check(request, state_->settings);
  state_->scheduler.add({state_->next_id, std::move(request)});
  return state_->next_id++;
}

void Engine::cancel(RequestId request) { state_->scheduler.remove(request); }

std::vector<Update> Engine::step(const Context& context, Model& model, Model* draft) {
  try {
    return state_->step(context, model, draft);
  } catch (...) {
    state_->scheduler.reset(state_->settings.pages);
    throw;
  }
}

void Engine::reset_cache(int64_t pages) {
  Settings settings = state_->settings;
  settings.pages = pages;
  check(settings);
  const int64_t needed = state_->scheduler.largest_need();
  require(pages >= needed, "`pages` is ", pages, ", but an unfinished request needs ", needed,
          ". Cancel it first.");
  state_->settings = settings;
  state_->scheduler.reset(pages);
}

Statistics Engine::statistics() const {
  Statistics statistics = state_->statistics;
  state_->scheduler.describe(statistics);
  return statistics;
}

}  // namespace stretto::serve
