// Attention's backward pass: persistent, warp-specialised and deterministic.
//
// A block keeps 128 keys and values in shared memory, and each consumer group keeps dK and dV of 64 of them
// in registers, while the queries of all heads that share them stream past. piece_writer.cuh sums dQ.
//
// The groups take turns: one starts its five products while the other computes P and dS. A piece of dQ needs
// the dS of both, so it waits for the next step. Without the turns a step takes 8% longer.
#pragma once

#include "kernels/attention/backward_operations.cuh"
#include "kernels/attention/backward_wide.cuh"
#include "kernels/attention/piece_writer.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

template <class P>
class BackwardConsumer : BackwardOperations<P> {
 public:
  STRETTO_DEVICE BackwardConsumer(const BackwardParams& params, int warp)
      : Base(params, warp, warp / kGroupWarps * kGroupRows), turns_(warp / kGroupWarps) {}

  STRETTO_DEVICE void run() {
    turns_.begin();
    for (int steps = this->begin_item(); steps >= 0; steps = this->begin_item()) {
      grad_key_.clear();
      grad_value_.clear();
      if (steps > 0) sweep(steps);
      this->store_grad_value(grad_value_);
      this->store_grad_key(grad_key_);
      this->end_item();
    }
    turns_.end();
  }

 private:
  using Base = BackwardOperations<P>;
  using Base::kQueries;
  using Base::kVariant;
  using typename Base::Piece;
  using typename Base::Rounded;
  using typename Base::Scores;

  STRETTO_DEVICE void sweep(int steps) {
    this->wait_for_keys_and_values();
    first_step();
    if (steps > 1) {
      next_step<true>();
#pragma unroll 1
      for (int left = steps - 2; left > 0; --left) next_step<false>();
    }
    this->release_values();
    if (steps > 1) owed_piece();
    last_products(steps > 1);
  }

  STRETTO_DEVICE void first_step() {
    Scores scores = fresh_accumulator<kQueries>();
    Scores gradients = fresh_accumulator<kQueries>();
    this->open_query();
    this->start_scores(scores);
    this->open_grad_out();
    this->start_grad_probabilities(gradients);
    compute(scores, gradients, this->load_first_statistics());
  }

  /// Finishes the products of the step before, and the piece of the one before that, and computes this step's
  /// dS.
  template <bool kIsSecond>
  STRETTO_DEVICE void next_step() {
    if constexpr (P::kConfig.starts_with_piece) {
      step_with_piece_first<kIsSecond>();
    } else {
      step_with_piece_last<kIsSecond>();
    }
  }

  /// The piece is written under the products for dV and dK, which leave half of shared memory's bandwidth
  /// free.
  template <bool kIsSecond>
  STRETTO_DEVICE void step_with_piece_first() {
    Piece piece = fresh_accumulator<kPanelColumns>();
    if constexpr (!kIsSecond) this->wait_for_grad_scores();
    turns_.wait();
    if constexpr (!kIsSecond) this->start_ready_piece(piece, this->group_);
    this->start_grad_value(grad_value_, probabilities_, !kIsSecond);
    this->start_grad_key(grad_key_, grad_scores_, !kIsSecond);
    if constexpr (!kIsSecond) {
      this->wait_for_order();
      wait_for_products<2>(piece);
      this->release_grad_scores();
      this->write_ordered_piece(piece, 1);
    }
    const auto finished = this->open_next_stages();
    const float4 statistics = this->load_first_statistics();
    wait_for_products<0>(grad_value_, probabilities_, grad_key_, grad_scores_);
    Scores scores = fresh_accumulator<kQueries>();
    Scores gradients = fresh_accumulator<kQueries>();
    this->start_scores(scores);
    this->start_grad_probabilities(gradients);
    turns_.pass();
    this->release_stages(finished);
    compute(scores, gradients, statistics);
  }

  template <bool kIsSecond>
  STRETTO_DEVICE void step_with_piece_last() {
    Piece piece = fresh_accumulator<kPanelColumns>();
    turns_.wait();
    this->start_grad_value(grad_value_, probabilities_, !kIsSecond);
    this->start_grad_key(grad_key_, grad_scores_, !kIsSecond);
    if constexpr (!kIsSecond) this->start_piece(piece, this->group_);
    wait_for_products<kIsSecond ? 0 : 1>(grad_value_, probabilities_, grad_key_, grad_scores_);
    this->release_grad_out();
    this->release_query();
    Scores scores = fresh_accumulator<kQueries>();
    this->open_query();
    this->start_scores(scores);
    if constexpr (!kIsSecond) {
      wait_for_products<1>(piece);
      this->release_grad_scores();
      this->write_piece(piece, 1);
    }
    const float4 statistics = this->load_first_statistics();
    Scores gradients = fresh_accumulator<kQueries>();
    this->open_grad_out();
    this->start_grad_probabilities(gradients);
    turns_.pass();
    compute(scores, gradients, statistics);
  }

  STRETTO_DEVICE void compute(Scores& scores, Scores& gradients, float4 first_statistics) {
    wait_for_products<1>(scores);
    this->compute_probabilities(scores, probabilities_, first_statistics);
    wait_for_products<0>(gradients);
    this->compute_grad_scores(scores, gradients, probabilities_, grad_scores_);
    this->publish_grad_scores(grad_scores_);
  }

  STRETTO_DEVICE void owed_piece() {
    Piece piece = fresh_accumulator<kPanelColumns>();
    this->start_piece(piece, this->group_);
    wait_for_products<0>(piece);
    this->release_grad_scores();
    this->write_piece(piece, 1);
  }

  STRETTO_DEVICE void last_products(bool adds) {
    Piece piece = fresh_accumulator<kPanelColumns>();
    this->start_grad_value(grad_value_, probabilities_, adds);
    this->start_piece(piece, this->group_);
    this->start_grad_key(grad_key_, grad_scores_, adds);
    wait_for_products<1>(piece, grad_value_, probabilities_);
    this->release_keys();
    this->release_grad_out();
    this->release_grad_scores();
    this->write_piece(piece, 0);
    wait_for_products<0>(grad_key_, grad_scores_);
    this->release_query();
  }

  const Turns<kBackwardGroups> turns_;
  Rounded probabilities_;
  Rounded grad_scores_;
  Accumulator<kVariant.head_size> grad_key_;
  Accumulator<kVariant.value_size> grad_value_;
};

template <class P>
STRETTO_DEVICE void backward(const BackwardParams& params) {
  using Storage = BackwardStorage<P>;
  static_assert(sizeof(Storage) <= P::kConfig.shared_bytes());
  // The consumers get 240 registers only where they need them, as that leaves the others 24.
  constexpr bool kNeedsMore =
      P::kConfig.held_columns > 0 || (BackwardOperations<P>::kRoundsEarly && !P::kConfig.is_wide());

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
      BackwardConsumer<P>(params, warp - kGroupWarps).run();
    } else if (warp < 2 * kGroupWarps) {
      WideConsumer<P, WideRole::Values>(params, warp - kGroupWarps).run();
    } else {
      WideConsumer<P, WideRole::Keys>(params, warp - kGroupWarps).run();
    }
  }
}

}  // namespace stretto::device::attention
