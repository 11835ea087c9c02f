// Expands a table into straight code at compile time.
#pragma once

#include "kernels/sm90/schedule_check.hpp"
#include "kernels/sm90/wgmma.cuh"

namespace stretto::device {

using abi::schedule::Action;
using abi::schedule::contains;
using abi::schedule::Part;
using abi::schedule::Schedule;
using abi::schedule::Verb;

template <class S>
constexpr bool kIsRefused = abi::schedule::check_one_run(S::kSchedule).refuses();

/// One pass of `S::kSchedule`. `pass` holds what lasts no longer than that. `operations` has these members:
///
///   run<kOperation, kStage, kIsFirst, kAge>(pass)  runs an operation. See Action.
///   finish<kProducts>(pass)                        fences the registers of the products that a wait ended.
///   fence(pass)                                    see Verb::Fence.
///   turns()                                        has `wait` and `pass`.
template <class S, Part::Kind kKind, int kIndex = 0>
class ScheduledPass {
  static_assert(!kIsRefused<S>, "the table does not compute what its loop means");

 public:
  template <class Operations, class Pass>
  static STRETTO_DEVICE void run(Operations& operations, Pass pass) {
    run_all(operations, pass, cute::make_int_sequence<kActions.size>{});
  }

 private:
  static constexpr abi::schedule::Actions kActions = S::kSchedule.expand({kKind, kIndex});

  template <class Operations, class Pass, int... kStep>
  static STRETTO_DEVICE void run_all(Operations& operations, Pass& pass,
                                     cute::int_sequence<kStep...> /*steps*/) {
    (run_one<kStep>(operations, pass), ...);
  }

  template <int kStep, class Operations, class Pass>
  static STRETTO_DEVICE void run_one(Operations& operations, Pass& pass) {
    constexpr Action kAction = kActions.at[kStep];
    if constexpr (kAction.verb == Verb::Run) {
      operations.template run<kAction.operation, kAction.stage, kAction.is_first, kAction.age>(pass);
    } else if constexpr (kAction.verb == Verb::Wait) {
      wgmma_wait<kAction.pending>();
      operations.template finish<kAction.finished>(pass);
    } else if constexpr (kAction.verb == Verb::TakeTurn) {
      operations.turns().wait();
    } else if constexpr (kAction.verb == Verb::PassTurn) {
      operations.turns().pass();
    } else {
      operations.fence(pass);
    }
  }
};

}  // namespace stretto::device
