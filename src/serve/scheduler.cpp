#include "serve/scheduler.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace stretto::serve {
namespace {

int64_t pages_for(int64_t tokens) { return ceil_div(tokens, kPageTokens); }

}  // namespace

void Scheduler::add(Sequence sequence) {
  const RequestId id = sequence.id();
  waiting_.emplace(id, std::move(sequence));
}

void Scheduler::remove(RequestId id) {
  is_full_ = false;
  waiting_.erase(id);
  if (const auto node = running_.extract(id)) release(node.mapped());
}

std::vector<Work> Scheduler::plan() {
  for (const int adapter : adapters_in_turn()) {
    std::vector<Work> works = plan_for(adapter);
    if (works.empty()) continue;
    last_adapter_ = adapter;
    return works;
  }
  return {};
}

/// The adapters that could run, starting after that of the last step.
std::vector<int> Scheduler::adapters_in_turn() const {
  std::set<int> found;
  for (const auto& [id, sequence] : running_) found.insert(sequence.request().adapter);
  if (!waiting_.empty()) found.insert(waiting_.begin()->second.request().adapter);
  std::vector<int> adapters(found.begin(), found.end());
  std::rotate(adapters.begin(), std::ranges::upper_bound(adapters, last_adapter_), adapters.end());
  return adapters;
}

std::vector<Work> Scheduler::plan_for(int adapter) {
  std::vector<Work> works;
  int64_t tokens = 0;
  is_full_ = false;
  const auto schedule = [&](Sequence& sequence) {
    const int first = sequence.cache.computed;
    const int end =
        static_cast<int>(std::min<int64_t>(sequence.size(), first + settings_.step_tokens - tokens));
    publish(sequence, end, false);
    works.push_back({&sequence, first, end});
    tokens += end - first;
  };

  const int64_t preemptions = statistics_.preemptions;
  for (auto& [id, sequence] : running_) {
    if (tokens == settings_.step_tokens) break;
    if (sequence.request().adapter != adapter) continue;
    if (!make_room(sequence)) break;
    schedule(sequence);
  }
  if (statistics_.preemptions > preemptions) return works;
  while (tokens < settings_.step_tokens && count_of(running_) < settings_.step_requests &&
         !waiting_.empty() && waiting_.begin()->second.request().adapter == adapter && start_oldest_waiting())
    schedule(running_.rbegin()->second);
  is_full_ = !waiting_.empty() && tokens < settings_.step_tokens &&
             waiting_.begin()->second.request().adapter == adapter;
  allow_guesses(works, tokens);
  return works;
}

bool Scheduler::plan_ahead(const std::vector<Work>& works) {
  const auto decodes = [](const Work& work) {
    const Sequence& sequence = *work.sequence;
    return work.first + 1 == work.end && work.end == sequence.size() && sequence.remaining() > 0 &&
           !sequence.draws_by_history();
  };
  const auto goes_on = [](const Work& work) { return work.sequence->remaining() > 1; };
  if (works.size() != running_.size() || !std::ranges::all_of(works, decodes) ||
      std::ranges::none_of(works, goes_on))
    return false;
  // A request that might start must not be held up.
  if (!waiting_.empty() && !(is_full_ && std::ranges::all_of(works, goes_on))) return false;
  return std::ranges::all_of(
      works, [&](const Work& work) { return !goes_on(work) || grow(*work.sequence, work.end + 1); });
}

Sequence* Scheduler::find(RequestId id) {
  const auto found = running_.find(id);
  return found == running_.end() ? nullptr : &found->second;
}

/// Gives a running sequence pages for all its tokens. Returns false if it had to give way itself.
bool Scheduler::make_room(Sequence& sequence) {
  while (!grow(sequence, sequence.size())) {
    const bool is_newest = running_.rbegin()->first == sequence.id();
    preempt_newest();
    if (is_newest) return false;
  }
  return true;
}

void Scheduler::preempt_newest() {
  auto node = running_.extract(std::prev(running_.end()));
  release(node.mapped());
  waiting_.insert(std::move(node));
  ++statistics_.preemptions;
}

/// A sequence starts only with pages for all its tokens, so no prefill is begun that could not be finished.
bool Scheduler::start_oldest_waiting() {
  Sequence& sequence = waiting_.begin()->second;
  std::vector<Page> reused;
  int64_t needed = pages_for(sequence.size());
  while (count_of(reused) < sequence.first_needed() / kPageTokens) {
    const std::optional<Page> page =
        pool_.find(sequence.key_of(count_of(reused), reused.empty() ? kNoPage : reused.back()));
    if (!page) break;
    reused.push_back(*page);
    if (pool_.is_held(*page)) --needed;
  }
  if (needed > pool_.available()) return false;

  for (const Page page : reused) pool_.hold(page);
  const int tokens = count_of(reused) * kPageTokens;
  sequence.cache = {.pages = reused, .published = count_of(reused), .computed = tokens, .drafted = tokens};
  grow(sequence, sequence.size());
  sequence.cache.state =
      free_states_.empty() ? count_of(running_) + 1 : free_states_.extract(free_states_.begin()).value();
  statistics_.reused_tokens += tokens;
  running_.insert(waiting_.extract(waiting_.begin()));
  return true;
}

/// Guesses take only the rows and the pages that are left over.
void Scheduler::allow_guesses(std::vector<Work>& works, int64_t tokens) {
  const int64_t rows = std::min(settings_.small_step_tokens, settings_.step_tokens) - tokens;
  if (works.empty() || rows <= 0) return;
  const int64_t share = std::min(settings_.speculate, rows / count_of(works));
  for (Work& work : works) {
    Sequence& sequence = *work.sequence;
    if (sequence.request().constraint) continue;
    const int guesses = static_cast<int>(std::min<int64_t>(share, sequence.remaining() - 1));
    if (guesses > 0 && work.end == sequence.size() && grow(sequence, work.end + guesses))
      work.max_guesses = guesses;
  }
}

bool Scheduler::grow(Sequence& sequence, int tokens) {
  std::vector<Page>& pages = sequence.cache.pages;
  if (pages_for(tokens) - count_of(pages) > pool_.available()) return false;
  while (count_of(pages) < pages_for(tokens)) pages.push_back(pool_.allocate());
  return true;
}

void Scheduler::publish_computed(Sequence& sequence) {
  publish(sequence, std::min(sequence.cache.computed, sequence.cache.drafted), true);
}

/// Publishes the pages that the first `tokens` fill. A page whose tokens are in the tree already is swapped
/// for the one there, but only once no step is going to write to it.
void Scheduler::publish(Sequence& sequence, int tokens, bool may_swap) {
  if (settings_.has_states) return;
  CachedPrefix& cache = sequence.cache;
  for (; cache.published < tokens / kPageTokens; ++cache.published) {
    Page& own = cache.pages[cache.published];
    PageKey key =
        sequence.key_of(cache.published, cache.published == 0 ? kNoPage : cache.pages[cache.published - 1]);
    const std::optional<Page> twin = pool_.find(key);
    if (!twin) {
      pool_.publish(own, std::move(key));
      continue;
    }
    if (!may_swap) return;
    pool_.hold(*twin);
    pool_.release(std::exchange(own, *twin));
  }
}

void Scheduler::release(Sequence& sequence) {
  for (const Page page : std::views::reverse(sequence.cache.pages)) pool_.release(page);
  free_states_.insert(sequence.cache.state);
  sequence.cache = {};
}

void Scheduler::reset(int64_t pages) {
  for (auto& [id, sequence] : running_) sequence.cache = {};
  waiting_.merge(running_);
  free_states_.clear();
  pool_ = PagePool(pages);
}

int64_t Scheduler::largest_need() const {
  int64_t tokens = 0;
  for (const Sequences* sequences : {&running_, &waiting_}) {
    for (const auto& [id, sequence] : *sequences)
      tokens = std::max<int64_t>(tokens, sequence.size() + sequence.remaining());
  }
  return pages_for(tokens);
}

void Scheduler::describe(Statistics& statistics) const {
  statistics.used_pages = pool_.used();
  statistics.cached_pages = pool_.cached();
  statistics.running = count_of(running_);
  statistics.waiting = count_of(waiting_);
}

}  // namespace stretto::serve
