// Attention's backward pass: persistent, warp-specialised and deterministic.
//
// A block keeps 128 keys and values in shared memory, and each consumer group keeps dK and dV of 64 of them
// in registers, while the queries of all heads that share them stream past. piece_writer.cuh sums dQ. Wide
// heads divide the work differently, as BackwardRole describes. `P::kTables` has the order for each role.
#pragma once

#include "kernels/attention/backward_operations.cuh"
#include "kernels/attention/piece_writer.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/sm90/scheduled_loop.cuh"

namespace stretto::device::attention {

template <class P, int kTable>
struct BackwardSchedule {
  static constexpr Schedule kSchedule{BackwardLoop::describe(P::kConfig, kTable), P::kTables[kTable]};
};

/// Runs table number `kTable`. With wide heads that is also the number of the group.
template <class P, int kTable>
class BackwardConsumer : BackwardOperations<P> {
  using Base = BackwardOperations<P>;
  using Base::kQueries;
  using Base::kVariant;
  using typename Base::Piece;
  using typename Base::Rounded;
  using typename Base::Scores;
  using Loop = BackwardLoop;
  using S = BackwardSchedule<P, kTable>;
  static constexpr BackwardRole kRole = role_of(P::kConfig, kTable);
  static constexpr bool kTakesTurns = S::kSchedule.takes_turns();
  static constexpr int kProloguePasses = S::kSchedule.prologue_passes();

 public:
  /// The registers that go from one pass over the table to the next. A role leaves some unused.
  struct Carried {
    Rounded probabilities;
    Rounded grad_scores;
    Accumulator<kVariant.head_size> grad_key;
    Accumulator<kVariant.value_size> grad_value;
  };
  /// What lasts for one pass over the table.
  struct Pass {
    Carried& apart;
    bool adds;  // Whether the sums have begun, unless the iteration is known to be the first.
    Scores scores = fresh_accumulator<kQueries>();
    Scores gradients = fresh_accumulator<kQueries>();
    Piece piece = fresh_accumulator<kPanelColumns>();
    Piece second_piece = fresh_accumulator<kPanelColumns>();
    float4 statistics = {};
  };

  STRETTO_DEVICE BackwardConsumer(const BackwardParams& params, int warp)
      : Base(params, warp, kRole == BackwardRole::Both ? warp / kGroupWarps * kGroupRows : 0),
        turns_(warp / kGroupWarps) {}

  STRETTO_DEVICE void run() {
    if constexpr (kTakesTurns) turns_.begin();
    for (int steps = this->begin_item(); steps >= 0; steps = this->begin_item()) {
      Carried apart;
      Carried& carried = own(apart);
      if constexpr (kRole != BackwardRole::Values) carried.grad_key.clear();
      if constexpr (kRole != BackwardRole::Keys) carried.grad_value.clear();
      if (steps > 0) sweep(apart, steps);
      if constexpr (kRole != BackwardRole::Keys) this->store_grad_value(carried.grad_value);
      if constexpr (kRole != BackwardRole::Values) this->store_grad_key(carried.grad_key);
      this->end_item();
    }
    if constexpr (kTakesTurns) turns_.end();
  }

  // ---- What ScheduledPass calls.

  template <int kOperation, int kStage, bool kIsFirst, int kAge>
  STRETTO_DEVICE void run(Pass& pass) {
    Carried& carried = own(pass.apart);
    const bool adds = !kIsFirst && pass.adds;
    if constexpr (kOperation == Loop::OpenQuery) this->open_query();
    if constexpr (kOperation == Loop::OpenGradOut) this->open_grad_out();
    if constexpr (kOperation == Loop::LoadStatistics) pass.statistics = this->load_first_statistics();
    if constexpr (kOperation == Loop::Scores) this->start_scores(pass.scores);
    if constexpr (kOperation == Loop::GradProbabilities) this->start_grad_probabilities(pass.gradients);
    if constexpr (kOperation == Loop::Probabilities)
      this->compute_probabilities(pass.scores, carried.probabilities, pass.statistics);
    if constexpr (kOperation == Loop::PublishWeights) this->publish_weights(pass.scores);
    if constexpr (kOperation == Loop::TakeWeights) this->take_weights(pass.scores);
    if constexpr (kOperation == Loop::GradScores)
      this->compute_grad_scores(pass.scores, pass.gradients, carried.probabilities, carried.grad_scores);
    if constexpr (kOperation == Loop::PublishGradScores) this->publish_grad_scores(carried.grad_scores);
    if constexpr (kOperation == Loop::NoteStep) this->note_step();
    if constexpr (kOperation == Loop::GradValue)
      this->template start_grad_value<kAge>(carried.grad_value, carried.probabilities, adds);
    if constexpr (kOperation == Loop::GradKey)
      this->template start_grad_key<kAge>(carried.grad_key, carried.grad_scores, adds);
    if constexpr (kOperation == Loop::OpenGradScores || kOperation == Loop::ReopenGradScores)
      this->open_grad_scores();
    if constexpr (kOperation == Loop::Piece)
      this->start_piece(pass.piece, kRole == BackwardRole::Both ? this->group_ : kTable);
    if constexpr (kOperation == Loop::SecondPiece)
      this->start_piece(pass.second_piece, kTable + kBackwardGroups);
    if constexpr (kOperation == Loop::OpenSum || kOperation == Loop::OpenSecondSum) this->open_sum();
    if constexpr (kOperation == Loop::WritePiece) this->write_piece(pass.piece, kAge);
    if constexpr (kOperation == Loop::WriteSecondPiece) this->write_piece(pass.second_piece, kAge);
    if constexpr (kOperation == Loop::ReleaseKeys) this->release_keys();
    if constexpr (kOperation == Loop::ReleaseGradOut) this->template release_grad_out<kAge>();
    if constexpr (kOperation == Loop::ReleaseGradScores) this->release_grad_scores();
    if constexpr (kOperation == Loop::ReleaseQuery) this->template release_query<kAge>();
  }

  template <abi::schedule::Set kProducts>
  STRETTO_DEVICE void finish(Pass& pass) {
    Carried& carried = own(pass.apart);
    if constexpr (contains(kProducts, Loop::Scores)) pass.scores.fence();
    if constexpr (contains(kProducts, Loop::GradProbabilities)) pass.gradients.fence();
    if constexpr (contains(kProducts, Loop::Piece)) pass.piece.fence();
    if constexpr (contains(kProducts, Loop::SecondPiece)) pass.second_piece.fence();
    if constexpr (contains(kProducts, Loop::GradValue))
      fence_registers(carried.grad_value, carried.probabilities);
    if constexpr (contains(kProducts, Loop::GradKey)) fence_registers(carried.grad_key, carried.grad_scores);
  }

  STRETTO_DEVICE void fence(Pass& /*pass*/) { this->branch_on_passed_barrier(); }
  STRETTO_DEVICE const Turns<kBackwardGroups>& turns() const { return turns_; }

 private:
  /// Whether these arrays share an object with the rings' positions changes how the compiler allocates
  /// registers. Each kernel has the form in which it was tuned.
  STRETTO_DEVICE Carried& own(Carried& apart) { return kRole == BackwardRole::Both ? carried_ : apart; }

  /// Makes the passes that abi::schedule::for_each_pass lists.
  STRETTO_DEVICE void sweep(Carried& apart, int steps) {
    static_assert(kProloguePasses <= 2);
    this->wait_for_keys_and_values();
    ScheduledPass<S, Part::Prologue, 0>::run(*this, Pass{apart, false});
    if constexpr (kProloguePasses == 1) {
      steady_passes(apart, steps - 1);
    } else if (steps > 1) {
      ScheduledPass<S, Part::Prologue, 1>::run(*this, Pass{apart, true});
      steady_passes(apart, steps - 2);
    }
    this->release_values();
    if constexpr (S::kSchedule.last_stage() == 2) {
      if (steps > 1) ScheduledPass<S, Part::Drain, 2>::run(*this, Pass{apart, true});
    }
    ScheduledPass<S, Part::Drain, 1>::run(*this, Pass{apart, steps > 1});
  }

  STRETTO_DEVICE void steady_passes(Carried& apart, int count) {
#pragma unroll 1
    for (int left = count; left > 0; --left) ScheduledPass<S, Part::Steady>::run(*this, Pass{apart, true});
  }

  const Turns<kBackwardGroups> turns_;
  Carried carried_;
};

template <class P>
STRETTO_DEVICE void backward(const BackwardParams& params) {
  using Storage = BackwardStorage<P>;
  static_assert(sizeof(Storage) <= P::kConfig.shared_bytes());
  // The consumers get 240 registers only where they need them, as that leaves the others 24.
  constexpr Variant kVariant = P::kConfig.variant;
  constexpr bool kHasMoreWork = kVariant.has_softcap || kVariant.has_dropout || kVariant.has_score_mod;
  constexpr bool kNeedsMore = P::kConfig.held_columns > 0 || (kHasMoreWork && !P::kConfig.is_wide());

  const int warp = uniform_warp_index();
  if (threadIdx.x == 0) shared_storage<Storage>().init();
  __syncthreads();
  wait_for_earlier_kernels();

  if (warp < kGroupWarps) {
    release_registers<kNeedsMore ? 24 : 40>();
    if (!cute::elect_one_sync()) return;
    if (warp == 0) {
      BackwardLoader<P>(params).run();
      // If the roles end alike, the assembler has the warp reconverge there. They then get no uniform
      // registers, and spill.
      __nanosleep(0);
    } else if (warp <= kBackwardGroups) {
      PieceWriter<P>(params, warp - 1).run();
    }
  } else {
    acquire_registers<kNeedsMore ? 240 : 232>();
    if constexpr (!P::kConfig.is_wide()) {
      BackwardConsumer<P, 0>(params, warp - kGroupWarps).run();
    } else if (warp < 2 * kGroupWarps) {
      BackwardConsumer<P, 0>(params, warp - kGroupWarps).run();
    } else {
      BackwardConsumer<P, 1>(params, warp - kGroupWarps).run();
    }
  }
}

}  // namespace stretto::device::attention
