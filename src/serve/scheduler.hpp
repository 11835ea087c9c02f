// Decides which tokens each step computes, and gives them pages. It knows no model and no device.
//
// Requests start in order of arrival, and only a newer request gives way to an older one. So the running
// requests are always the oldest, and the oldest of all always makes progress.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "serve/sequence.hpp"

namespace stretto::serve {

/// One sequence's part of a step: its tokens from `first` up to `end`, and then the guesses.
struct Work {
  Sequence* sequence;
  int first;
  int end;
  /// There are pages and room in the step for this many guesses.
  int max_guesses = 0;
  std::vector<Token> guesses = {};  // NOLINT(*-member-init)
};

class Scheduler {
 public:
  /// It adds to the totals of `statistics`.
  Scheduler(const Settings& settings, Statistics& statistics)
      : settings_(settings), statistics_(statistics), pool_(settings.pages) {}

  void add(Sequence sequence);
  void remove(RequestId id);

  /// The work of the next step, all with one adapter. It is empty only if there are no requests. Pages that
  /// the step will fill are published at once, so that copies of a prompt share its prefill. A step that
  /// fails must therefore be followed by `reset`.
  std::vector<Work> plan();
  /// Whether the step after `works` is known before their tokens are. It then has one token of each of their
  /// sequences that is not at its end, and those have been given pages for it.
  bool plan_ahead(const std::vector<Work>& works);
  /// Returns null unless the request is running.
  Sequence* find(RequestId id);
  /// Call this once the sequence's cache has been advanced by a step.
  void publish_computed(Sequence& sequence);

  /// Makes every sequence wait again, and replaces the pool by an empty one.
  void reset(int64_t pages);

  /// The most pages that any one of the requests needs by its end.
  [[nodiscard]] int64_t largest_need() const;
  /// Fills in what is no total.
  void describe(Statistics& statistics) const;

 private:
  using Sequences = std::map<RequestId, Sequence>;

  std::vector<int> adapters_in_turn() const;
  std::vector<Work> plan_for(int adapter);
  bool make_room(Sequence& sequence);
  bool start_oldest_waiting();
  void preempt_newest();
  void allow_guesses(std::vector<Work>& works, int64_t tokens);
  bool grow(Sequence& sequence, int tokens);
  void publish(Sequence& sequence, int tokens, bool may_swap);
  void release(Sequence& sequence);

  const Settings& settings_;
  Statistics& statistics_;
  PagePool pool_;
  Sequences running_;
  Sequences waiting_;
  /// Every place up to the highest in use is either a running sequence's or in here.
  std::set<int> free_states_;
  int last_adapter_ = 0;
  /// The oldest waiting request could not start, and no other has ended since.
  bool is_full_ = false;
};

}  // namespace stretto::serve
