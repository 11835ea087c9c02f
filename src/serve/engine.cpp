// One step of the engine: plan, guess, run the model, and keep what it drew.
#include <algorithm>
#include <optional>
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

/// A step whose kernels have been queued.
struct Queued {
  std::vector<Work> works;
  /// For each work, the first of its draws and how many it has.
  std::vector<std::pair<int, int>> places;
  PendingDraws draws;
};

}  // namespace

struct Engine::State {
  /// A step that was queued before the tokens of the one before were known. It has one draw for each request,
  /// some of which may have ended since.
  struct Ahead {
    std::vector<RequestId> requests;
    PendingDraws draws;
  };

  explicit State(const Settings& given) : settings(given) {}

  std::vector<Update> step(const Context& context, Model& model, Model* draft) {
    const std::optional<Queued> queued = ahead ? take_ahead() : queue_planned(context, model, draft);
    if (!queued) return {};
    const bool guesses = settings.speculate > 0 || draft != nullptr;
    if (settings.runs_ahead && !guesses && scheduler.plan_ahead(queued->works))
      queue_ahead(context, model, *queued);
    std::vector<Drawn> drawn = queued->draws.wait();

    ++statistics.steps;
    std::vector<Update> updates;
    for (size_t index = 0; index < queued->works.size(); ++index) {
      const Work& work = queued->works[index];
      const auto [first, count] = queued->places[index];
      Update update = keep(work, std::span(drawn).subspan(first, count), statistics);
      CachedPrefix& cache = work.sequence->cache;
      cache.drafted = draft != nullptr ? std::min(cache.drafted, cache.computed) : cache.computed;
      scheduler.publish_computed(*work.sequence);
      if (update.finish) remove(update.request);
      if (update.finish || !update.tokens.empty() || !update.prompt_tokens.empty())
        updates.push_back(std::move(update));
    }
    return updates;
  }

  std::optional<Queued> queue_planned(const Context& context, Model& model, Model* draft) {
    std::vector<Work> works = scheduler.plan();
    if (works.empty()) return std::nullopt;
    if (draft != nullptr) {
      guess_with_draft(context, *draft, settings, works);
    } else {
      std::ranges::for_each(works, guess_from_repeats);
    }
    BatchBuilder batch(settings);
    std::vector<std::pair<int, int>> places;
    int first = 0;
    for (const Work& work : works) first += places.emplace_back(first, add_to(batch, work)).second;
    return Queued{std::move(works), std::move(places), batch.start(context, model)};
  }

  /// Each token that `before` is drawing stands here as a guess, which the device replaces by the true one.
  /// If a request ends at that token, its row is wasted. That row writes past the end of the request's
  /// tokens, and does so before any step that could reuse the page.
  void queue_ahead(const Context& context, Model& model, const Queued& before) {
    BatchBuilder batch(settings);
    std::vector<RequestId> requests;
    std::vector<int64_t> rows;
    for (size_t index = 0; index < before.works.size(); ++index) {
      Sequence& sequence = *before.works[index].sequence;
      if (sequence.remaining() == 1) continue;
      add_to(batch,
             {.sequence = &sequence, .first = sequence.size(), .end = sequence.size(), .guesses = {0}});
      requests.push_back(sequence.id());
      rows.push_back(before.places[index].first);
    }
    const auto fill_tokens = [&](int32_t* tokens) { before.draws.copy_tokens(context, rows, tokens); };
    ahead = {std::move(requests), batch.start(context, model, fill_tokens)};
  }

  Queued take_ahead() {
    Ahead taken = std::exchange(ahead, std::nullopt).value();
    Queued queued{{}, {}, std::move(taken.draws)};
    for (int row = 0; row < count_of(taken.requests); ++row) {
      if (Sequence* sequence = scheduler.find(taken.requests[row])) {
        queued.works.push_back({sequence, sequence->size() - 1, sequence->size()});
        queued.places.emplace_back(row, 1);
      }
    }
    return queued;
  }

  /// A step that no request is left to want is dropped.
  void remove(RequestId request) {
    scheduler.remove(request);
    const auto is_running = [this](RequestId each) { return scheduler.find(each) != nullptr; };
    if (ahead && std::ranges::none_of(ahead->requests, is_running)) ahead.reset();
  }

  void reset(int64_t pages) {
    ahead.reset();
    scheduler.reset(pages);
  }

  Settings settings;
  Statistics statistics;
  Scheduler scheduler{settings, statistics};
  std::optional<Ahead> ahead;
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

void Engine::cancel(RequestId request) { state_->remove(request); }

std::vector<Update> Engine::step(const Context& context, Model& model, Model* draft) {
  try {
    return state_->step(context, model, draft);
  } catch (...) {
    state_->reset(state_->settings.pages);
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
  state_->reset(pages);
}

Statistics Engine::statistics() const {
  Statistics statistics = state_->statistics;
  state_->scheduler.describe(statistics);
  return statistics;
}

}  // namespace stretto::serve
