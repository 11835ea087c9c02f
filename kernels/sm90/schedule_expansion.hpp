// Reads a table, and derives from it the actions of each pass. Host and device code share this file.
#pragma once

#include "kernels/sm90/schedule.hpp"

namespace stretto::abi::schedule {

/// Moves `text` past `word`, if it starts with the whole of that word.
constexpr bool skip_word(const char*& text, const char* word) {
  const char* end = text;
  for (; *word != '\0'; ++word, ++end) {
    if (*end != *word) return false;
  }
  if ((*end >= 'a' && *end <= 'z') || *end == '_') return false;
  text = end;
  return true;
}

constexpr bool skip_character(const char*& text, char character) {
  if (*text != character) return false;
  ++text;
  return true;
}

constexpr int read_operation(const Loop& loop, const char*& text) {
  for (int index = 0; index < kMaxOperations; ++index) {
    const char* name = loop.operations[index].name;
    if (name != nullptr && skip_word(text, name)) return index;
  }
  return kNone;
}

/// Adds the step at `text` to `steps`. A wait has the stage of its product, which must precede it.
constexpr bool read_step(const Loop& loop, const char*& text, Actions& steps) {
  Action step;
  if (skip_word(text, "take_turn")) {
    step.verb = Verb::TakeTurn;
  } else if (skip_word(text, "pass_turn")) {
    step.verb = Verb::PassTurn;
  } else if (skip_word(text, "fence")) {
    step.verb = Verb::Fence;
  } else if (skip_word(text, "wait")) {
    if (!skip_character(text, '(')) return false;
    const int issue = steps.find(Verb::Run, read_operation(loop, text));
    if (issue == kNone || !skip_character(text, ')')) return false;
    step = steps.at[issue];
    step.verb = Verb::Wait;
    if (loop.operations[step.operation].kind != Kind::Product) return false;
  } else {
    step.operation = read_operation(loop, text);
    if (step.operation == kNone) return false;
    if (skip_character(text, '@')) {
      step.stage = *text - '0';
      if (step.stage < 0 || step.stage >= kMaxStages) return false;
      ++text;
    }
  }
  steps.add(step);
  return *text == ' ' || *text == '\0';
}

constexpr Actions parse(const Loop& loop, const char* text) {
  constexpr int kRoomForReleases = 8;
  Actions steps;
  while (*text != '\0' && steps.unread == nullptr) {
    const char* start = text;
    if (skip_character(text, ' ')) continue;
    if (steps.size == kMaxSteps - kRoomForReleases || !read_step(loop, text, steps)) steps.unread = start;
  }
  return steps;
}

/// Puts a release after the last step that uses its buffer, and after the waits and releases right behind it.
constexpr void place_release(const Loop& loop, int release, Actions& steps) {
  const Operation& own = loop.operations[release];
  int stage = own.min_stage();
  int index = 0;
  for (int i = 0; i < steps.size; ++i) {
    const Action& step = steps.at[i];
    if (step.operation == kNone || step.stage < stage) continue;
    if (loop.operations[step.operation].conflicts_with(own) == 0) continue;
    stage = step.stage;
    index = i + 1;
  }
  for (; index < steps.size; ++index) {
    const Action& next = steps.at[index];
    const bool releases = next.operation > kNone && loop.operations[next.operation].kind == Kind::Release;
    if (next.verb != Verb::Wait && !releases) break;
  }
  steps.insert(index, {Verb::Run, release, stage});
}

/// A table that has been read for its loop.
class Schedule {
 public:
  constexpr Schedule(const Loop& described, const Table& table)
      : loop(described),
        body(parse(loop, table.body)),
        prologue(parse(loop, table.prologue)),
        drain(parse(loop, table.drain)) {
    for (int index = 0; index < kMaxOperations; ++index) {
      if (loop.operations[index].kind == Kind::Release && body.find(Verb::Run, index) == kNone)
        place_release(loop, index, body);
    }
  }

  [[nodiscard]] constexpr int last_stage() const {
    int last = 0;
    for (const Action& step : body) last = step.stage > last ? step.stage : last;
    return last;
  }
  [[nodiscard]] constexpr bool takes_turns() const { return body.find(Verb::TakeTurn) != kNone; }

  /// The passes before the steady state. Unless tiles are joined, they include each sum's first product.
  [[nodiscard]] constexpr int prologue_passes() const {
    int passes = 1;
    for (const Action& step : body) {
      if (step.verb != Verb::Run || loop.joins_tiles) continue;
      const int needed = step.stage + (loop.operations[step.operation].accumulates() ? 1 : 0);
      passes = needed > passes ? needed : passes;
    }
    return passes;
  }

  /// What a warp group executes in one pass.
  [[nodiscard]] constexpr Actions expand(Part part) const {
    Actions actions;
    int issued[kMaxSteps] = {};  // The products of this pass. Those from `oldest` on are running.
    int count = 0;
    int oldest = 0;
    bool is_fenced = false;
    for (Action step : steps_of(part)) {
      if (step.verb == Verb::Fence) {
        is_fenced = true;
        continue;
      }
      if (step.verb == Verb::Wait) {
        int own = oldest;
        while (own < count && issued[own] != step.operation) ++own;
        // An earlier wait may have ended the product, and adjacent waits become one.
        if (own == count) continue;
        if (actions.at[actions.size - 1].verb == Verb::Wait) {
          step.finished = actions.at[--actions.size].finished;
        } else if (is_fenced) {
          actions.add({Verb::Fence});
        }
        for (; oldest <= own; ++oldest) step.finished |= set_of(issued[oldest]);
        step.pending = count - oldest;
      } else if (step.verb == Verb::Run) {
        const Operation& operation = loop.operations[step.operation];
        if (operation.kind == Kind::Product) issued[count++] = step.operation;
        if (operation.counted != kNone) step.age = step.stage - latest_stage(operation.counted, actions);
      }
      is_fenced = false;
      actions.add(step);
    }
    return actions;
  }

  Loop loop;
  Actions body;
  Actions prologue;
  Actions drain;

 private:
  /// The table's steps, less those whose iteration does not exist. Turns are not taken in the first pass or
  /// in the drain, where the groups have nothing to hide under each other's products.
  [[nodiscard]] constexpr Actions steps_of(Part part) const {
    if (part.kind == Part::Drain) return drain_steps(part.index);
    const bool is_opening = part.kind == Part::Prologue && part.index == 0;
    Actions steps;
    for (Action step : is_opening&& prologue.size > 0 ? prologue : body) {
      if (step.is_turn() && is_opening) continue;
      if (part.kind == Part::Prologue && step.stage > part.index) continue;
      step.is_first = part.kind != Part::Steady && step.stage == part.index;
      if (occurs(step, part.kind == Part::Seam)) steps.add(step);
    }
    return steps;
  }

  [[nodiscard]] constexpr Actions drain_steps(int from_end) const {
    Actions steps;
    const int last = drain.size > 0 ? from_end : last_stage();
    for (int stage = from_end; stage <= last; ++stage) {
      for (Action step : drain.size > 0 ? drain : body) {
        if (step.stage != stage || !occurs(step, from_end == 1)) continue;
        step.stage = from_end;
        steps.add(step);
      }
    }
    return steps;
  }

  [[nodiscard]] constexpr bool occurs(const Action& step, bool ends_tile) const {
    if (step.operation == kNone) return true;
    const Occurs when = loop.operations[step.operation].occurs;
    return when == Occurs::Always || (when == Occurs::OnlyLast ? ends_tile : !step.is_first);
  }

  /// The stage, as this pass counts them, of the latest iteration for which an operation has run.
  [[nodiscard]] constexpr int latest_stage(int operation, const Actions& so_far) const {
    if (const int index = so_far.find(Verb::Run, operation); index != kNone) return so_far.at[index].stage;
    const int index = body.find(Verb::Run, operation);
    return index == kNone ? 0 : body.at[index].stage + 1;
  }
};

/// Calls `visit(part, pass)` for each pass that a kernel makes over `iterations` iterations. A step of that
/// pass belongs to iteration `pass - stage`. `seams` are the later iterations that begin a joined tile.
template <class Visit>
constexpr void for_each_pass(const Schedule& schedule, int iterations, Set seams, Visit visit) {
  const int opening = schedule.prologue_passes();
  for (int pass = 0; pass < iterations; ++pass) {
    if (pass < opening) {
      visit(Part{Part::Prologue, pass}, pass);
    } else {
      visit(Part{contains(seams, pass) ? Part::Seam : Part::Steady}, pass);
    }
  }
  for (int from_end = schedule.last_stage(); from_end > 0; --from_end) {
    if (from_end <= iterations) visit(Part{Part::Drain, from_end}, iterations);
  }
}

}  // namespace stretto::abi::schedule
