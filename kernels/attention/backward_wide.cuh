// The backward pass's consumers for heads wider than 128, where one group cannot hold both dK and dV.
//
// Both groups work on the same 64 keys. The first computes P and keeps dV, and hands its weights to the
// second, which computes dS and keeps dK. Each computes up to two pieces of dQ. The second one waits for the
// next step, which gives the group's buffer time to empty.
#pragma once

#include "kernels/attention/backward_operations.cuh"

namespace stretto::device::attention {

enum class WideRole { Values, Keys };

template <class P, WideRole kRole>
class WideConsumer : BackwardOperations<P> {
 public:
  STRETTO_DEVICE WideConsumer(const BackwardParams& params, int warp) : Base(params, warp, 0) {}

  STRETTO_DEVICE void run() {
    for (int steps = this->begin_item(); steps >= 0; steps = this->begin_item()) {
      Sum sum;
      sum.clear();
      if (steps > 0) sweep(sum, steps);
      if constexpr (kRole == WideRole::Values) {
        this->store_grad_value(sum);
      } else {
        this->store_grad_key(sum);
      }
      this->end_item();
    }
  }

 private:
  using Base = BackwardOperations<P>;
  using Base::kQueries;
  using Base::kVariant;
  using Base::shared;
  using typename Base::Piece;
  using typename Base::Rounded;
  using typename Base::Scores;
  using Sum = Accumulator<kRole == WideRole::Values ? kVariant.value_size : kVariant.head_size>;
  static constexpr int kFirstPiece = static_cast<int>(kRole);
  static constexpr int kSecondPiece = kFirstPiece + kBackwardGroups;
  static constexpr bool kHasSecondPiece = kSecondPiece < P::kConfig.pieces();

  STRETTO_DEVICE void sweep(Sum& sum, int steps) {
    this->wait_for_keys_and_values();
    step<true>(sum);
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) step<false>(sum);
    this->release_values();
    if constexpr (kHasSecondPiece) {
      Piece piece = fresh_accumulator<kPanelColumns>();
      this->start_piece(piece, kSecondPiece);
      finish_piece<0>(piece, true);
    }
    this->release_keys();
  }

  template <bool kIsFirst>
  STRETTO_DEVICE void step(Sum& sum) {
    if constexpr (kRole == WideRole::Values) {
      step_of_values<kHasSecondPiece && !kIsFirst>(sum, !kIsFirst);
    } else {
      step_of_keys<kHasSecondPiece && !kIsFirst>(sum, !kIsFirst);
    }
  }

  template <bool kOwesPiece>
  STRETTO_DEVICE void step_of_values(Sum& sum, bool adds) {
    Scores scores = fresh_accumulator<kQueries>();
    Piece owed = fresh_accumulator<kPanelColumns>();
    Rounded probabilities;
    this->open_query();
    this->start_scores(scores);
    const float4 statistics = this->load_first_statistics();
    if constexpr (kOwesPiece) this->start_piece(owed, kSecondPiece);
    wait_for_products<kOwesPiece ? 1 : 0>(scores);
    this->compute_probabilities(scores, probabilities, statistics);
    publish_weights(scores);
    this->release_query();
    this->open_grad_out();
    this->start_grad_value(sum, probabilities, adds);
    if constexpr (kOwesPiece) finish_piece<1>(owed, true);
    this->note_step();
    wait_for_products<0>(sum, probabilities);
    this->release_grad_out();
    Piece piece = fresh_accumulator<kPanelColumns>();
    this->start_piece(piece, kFirstPiece);
    finish_piece<0>(piece, !kHasSecondPiece);
  }

  template <bool kOwesPiece>
  STRETTO_DEVICE void step_of_keys(Sum& sum, bool adds) {
    Scores gradients = fresh_accumulator<kQueries>();
    Piece owed = fresh_accumulator<kPanelColumns>();
    if constexpr (kOwesPiece) this->start_piece(owed, kSecondPiece);
    this->open_grad_out();
    this->start_grad_probabilities(gradients);
    if constexpr (kOwesPiece) finish_piece<1>(owed, true);
    wait_for_products<0>(gradients);
    this->release_grad_out();
    this->open_query();
    Scores weights;
    Rounded unused;
    Rounded grad_scores;
    take_weights(weights);
    this->compute_grad_scores(weights, gradients, unused, grad_scores);
    this->publish_grad_scores(grad_scores);
    Piece piece = fresh_accumulator<kPanelColumns>();
    this->start_piece(piece, kFirstPiece);
    this->start_grad_key(sum, grad_scores, adds);
    finish_piece<1>(piece, !kHasSecondPiece);
    wait_for_products<0>(sum, grad_scores);
    this->release_query();
  }

  template <int kPending>
  STRETTO_DEVICE void finish_piece(Piece& piece, bool is_last_of_step) {
    wait_for_products<kPending>(piece);
    if (is_last_of_step) this->release_grad_scores();
    this->write_piece(piece, 0);
  }

  STRETTO_DEVICE void publish_weights(const Scores& weights) {
    shared().weights_ring.acquire(weights_position_);
    store_registers(weights, shared().weights);
    shared().weights_ring.publish_as_warp(0);
    weights_position_.step();
  }
  STRETTO_DEVICE void take_weights(Scores& weights) {
    shared().weights_ring.wait(weights_position_);
    weights = load_registers<kQueries>(shared().weights);
    shared().weights_ring.release_as_warp(0);
    weights_position_.step();
  }

  RingPosition<1> weights_position_;
};

}  // namespace stretto::device::attention
