// Checks that a table computes what its loop means, with no solver. Host and device code share this file.
//
// It follows one warp group through the passes that the kernel would make. Whether several groups can
// deadlock is left to the simulation in python/stretto/_schedule.
#pragma once

#include "kernels/sm90/schedule_expansion.hpp"

namespace stretto::abi::schedule {

/// Why a table is refused. The three parts form a sentence, and only `problem` is always there.
struct Refusal {
  const char* subject = nullptr;
  const char* problem = nullptr;
  const char* object = nullptr;

  [[nodiscard]] constexpr bool refuses() const { return problem != nullptr; }
};

constexpr Refusal check_stages(const Loop& loop, const Actions& body) {
  Set locals = 0;
  for (int buffer = 0; buffer < kMaxBuffers; ++buffer)
    locals |= loop.buffers[buffer].is_local ? set_of(buffer) : 0;
  for (const Action& step : body) {
    if (step.verb != Verb::Run) continue;
    const Operation& own = loop.operations[step.operation];
    if (step.stage < own.min_stage() || step.stage > own.max_stage)
      return {own.name, "cannot be in that stage"};
    for (const Action& other : body) {
      if (other.verb != Verb::Run || other.stage == step.stage) continue;
      if ((own.conflicts_with(loop.operations[other.operation]) & locals) != 0)
        return {own.name, "must be in the same stage as", loop.operations[other.operation].name};
    }
  }
  return {};
}

constexpr Refusal check_turns(const Schedule& schedule) {
  if (schedule.takes_turns() && !schedule.loop.may_take_turns)
    return {"take_turn", "needs warp groups that run the same table"};
  bool has_turn = false;
  for (const Action& step : schedule.body) {
    if (!step.is_turn()) continue;
    if (has_turn == (step.verb == Verb::TakeTurn)) return {"take_turn", "must alternate with", "pass_turn"};
    has_turn = !has_turn;
  }
  return has_turn ? Refusal{"take_turn", "must alternate with", "pass_turn"} : Refusal{};
}

/// Follows a run of the loop, and notes for which iterations each operation has started and has ended.
class Trace {
 public:
  constexpr Trace(const Schedule& schedule, int iterations, Set seams) : loop_(schedule.loop) {
    const Set all = before(iterations);
    for (int index = 0; index < kMaxOperations; ++index) {
      const Operation& operation = loop_.operations[index];
      if (operation.name == nullptr) continue;
      due_[index] = all;
      if (operation.occurs == Occurs::ExceptFirst) due_[index] = all & ~(seams | 1U);
      if (operation.occurs == Occurs::OnlyLast) due_[index] = (seams | set_of(iterations)) >> 1U;
    }
    for_each_pass(schedule, iterations, seams,
                  [&](Part part, int pass) { follow(schedule.expand(part), pass); });
    for (int index = 0; index < kMaxOperations; ++index) {
      if ((due_[index] & ~started_[index]) != 0) refuse(index, "is missing");
    }
  }

  [[nodiscard]] constexpr Refusal refusal() const { return refusal_; }

 private:
  static constexpr Set before(int iteration) { return iteration > 0 ? set_of(iteration) - 1 : 0; }

  constexpr void refuse(int operation, const char* problem, const char* object = nullptr) {
    if (!refusal_.refuses()) refusal_ = {loop_.operations[operation].name, problem, object};
  }

  constexpr void follow(const Actions& actions, int pass) {
    for (const Action& action : actions) {
      if (action.verb == Verb::Run) start(action.operation, pass - action.stage);
      for (int index = 0; action.verb == Verb::Wait && index < kMaxOperations; ++index) {
        if (contains(action.finished, index)) ended_[index] = started_[index];
      }
    }
    // The compiler serializes every wgmma of a kernel if one is still running at a branch back.
    for (int index = 0; index < kMaxOperations; ++index) {
      if (ended_[index] != started_[index]) refuse(index, "is not waited for in its pass");
    }
  }

  constexpr void start(int index, int iteration) {
    const Operation& own = loop_.operations[index];
    if (contains(started_[index], iteration)) refuse(index, "runs twice");
    for (int other = 0; other < kMaxOperations; ++other) {
      const Set open = due_[other] & ~ended_[other] & before(iteration + 1);
      const Set conflicts = open == 0 ? 0 : own.conflicts_with(loop_.operations[other]);
      if (conflicts == 0) continue;
      const char* name = loop_.operations[other].name;
      if (other < index) refuse(index, "starts before the end of", name);
      for (int buffer = 0; (conflicts >> static_cast<unsigned>(buffer)) != 0; ++buffer) {
        if (contains(conflicts, buffer) && (open & before(iteration + 1 - loop_.buffers[buffer].copies)) != 0)
          refuse(index, "starts before the end of an earlier iteration's", name);
      }
    }
    started_[index] |= set_of(iteration);
    if (own.kind != Kind::Product) ended_[index] = started_[index];
  }

  const Loop& loop_;
  Set due_[kMaxOperations] = {};
  Set started_[kMaxOperations] = {};
  Set ended_[kMaxOperations] = {};
  Refusal refusal_;
};

/// Checks a table's form, and one run that has every kind of pass. A kernel asserts this as it is compiled.
constexpr Refusal check_one_run(const Schedule& schedule) {
  const char* const unread[] = {schedule.body.unread, schedule.prologue.unread, schedule.drain.unread};
  for (const char* text : unread) {
    if (text != nullptr) return {nullptr, "no step can be read from", text};
  }
  for (int index = 0; index < kMaxOperations; ++index) {
    const char* name = schedule.loop.operations[index].name;
    if (name != nullptr && schedule.body.find(Verb::Run, index) == kNone) return {name, "is missing"};
  }
  if (const Refusal refusal = check_stages(schedule.loop, schedule.body); refusal.refuses()) return refusal;
  if (const Refusal refusal = check_turns(schedule); refusal.refuses()) return refusal;
  return Trace(schedule, kMaxStages + 1, schedule.loop.joins_tiles ? set_of(2) : 0).refusal();
}

/// Also checks every shorter run, and every way to divide a run into tiles.
constexpr Refusal check(const Schedule& schedule) {
  Refusal refusal = check_one_run(schedule);
  for (int iterations = 1; iterations <= kMaxStages + 1; ++iterations) {
    const Set divisions = schedule.loop.joins_tiles ? set_of(iterations) : 1;
    for (Set seams = 0; seams < divisions && !refusal.refuses(); seams += 2)
      refusal = Trace(schedule, iterations, seams).refusal();
  }
  return refusal;
}

}  // namespace stretto::abi::schedule
