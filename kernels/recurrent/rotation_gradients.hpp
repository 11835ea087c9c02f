// The pieces of work of the backward pass of stretto::Rotation. See rotation.hpp.
#pragma once

#include "kernels/recurrent/rotation.hpp"

namespace stretto::abi::recurrent {

/// The scratch memory of the backward pass. Its views are fp32.
struct RotationBackward : RotationProblem {
  View token_angles;
  /// First the gradients of those, and after GradRates each angle's share of its step's gradient.
  View grad_angles;
  double* grad_chunk_sums;
  View bias_sums[kSides];  // [slot, head, rank, channel]
};

/// For each slot, head and bundle. It fills the scratch memory.
struct GradAngles : RotationBackward {
  static constexpr const char* kName = "GradAngles";

  template <class Elements>
  void at(Index index) const {
    const Walk walk = walk_of(index, bundles());
    double sums[kBundle] = {};
    for (int row = 0; row < rank; ++row) take_row<Elements>(walk, row, sums);
    store_sums(grad_chunk_sums, walk, sums);
  }

 private:
  template <class Elements>
  void take_row(const Walk& walk, int row, double (&sums)[kBundle]) const {
    Pairs grad_biases[kSides] = {};
    for_each_token<Elements>(walk, [&](int token, const PerPair& reduced, const Turning& turning) {
      PerPair own = {};
      for (int side = 0; side < kSides; ++side) {
        const Pairs gradient = turning.applied(
            load<Elements>(turned[side], walk.member, token * rank + row, walk.head, walk.pair), -1);
        grad_biases[side].add(gradient);
        if (walk.pair >= angles) continue;
        const Pairs input = biased<Elements>(side, walk, token, row);
        for (int i = 0; i < kBundle; ++i)
          own[i] += input.first[i] * gradient.second[i] - input.second[i] * gradient.first[i];
      }
      if (walk.pair >= angles) return;
      PerPair all = {};
      if (row > 0) load_angles<Elements>(grad_angles, walk, token, all);
      for (int i = 0; i < kBundle; ++i) {
        sums[i] += own[i];
        all[i] += own[i];
      }
      store_angles<Elements>(grad_angles, walk, token, all);
      store_angles<Elements>(token_angles, walk, token, reduced);
    });
    for (int side = 0; side < kSides; ++side)
      store<Elements>(grad_biases[side], bias_sums[side], static_cast<int>(walk.slot), walk.head, row,
                      walk.pair);
  }
};

/// For each slot, head and turning bundle.
struct GradRates : RotationBackward {
  static constexpr const char* kName = "GradRates";

  View gradient;

  template <class Elements>
  void at(Index index) const {
    const Walk walk = walk_of(index, turning_bundles());
    double sums[kBundle];
    load_sums(grad_chunk_sums, walk, sums);
    for (int token = walk.end - 1; token >= walk.first; --token) {
      PerPair own;
      PerPair shares;
      load_angles<Elements>(rates, walk, token, own);
      load_angles<Elements>(grad_angles, walk, token, shares);
      const float step = Optional<Elements>::load(steps, walk.member, token, walk.head);
      for (int i = 0; i < kBundle; ++i) {
        sums[i] += shares[i];
        const float bounded = ::tanhf(own[i]);
        const float grad_turn = kPi * static_cast<float>(sums[i]);
        own[i] = grad_turn * step * (1 - bounded * bounded);
        shares[i] = grad_turn * bounded;
      }
      store_angles<Elements>(gradient, walk, token, own);
      store_angles<Elements>(grad_angles, walk, token, shares);
    }
  }
};

/// For each token and head.
struct GradSteps : RotationBackward {
  static constexpr const char* kName = "GradSteps";

  View gradient;

  template <class Elements>
  void at(Index index) const {
    const auto head = static_cast<int>(index % heads);
    const auto token = static_cast<int>(index / heads % sequences.tokens);
    const auto member = static_cast<int>(index / heads / sequences.tokens);
    float total = 0;
    for (int pair = sequences.find(member, token) < 0 ? angles : 0; pair < angles; pair += kBundle) {
      PerPair shares;
      // NOLINTNEXTLINE(readability-suspicious-call-argument): here a View's tokens come before its heads.
      Elements::load(grad_angles, grad_angles.offset(member, token, head, pair), angles - pair, shares);
      for (const float share : shares) total += share;
    }
    Optional<Elements>::store(total, gradient, member, token, head);
  }
};

/// For each row, group and bundle of the queries and the keys. It sums over the group's heads.
struct GradRows : RotationBackward {
  static constexpr const char* kName = "GradRows";

  View gradients[kSides];

  template <class Elements>
  void at(Index index) const {
    const int groups = heads / group;
    const int all_rows = sequences.tokens * rank;
    const auto pair = static_cast<int>(index % bundles()) * kBundle;
    const auto own = static_cast<int>(index / bundles() % groups);
    const auto row = static_cast<int>(index / bundles() / groups % all_rows);
    const auto member = static_cast<int>(index / bundles() / groups / all_rows);
    const int end = sequences.find(member, row / rank) < 0 ? 0 : (own + 1) * group;
    Pairs sums[kSides] = {};
    for (int head = own * group; head < end; ++head) {
      Turning turning;
      if (pair < angles) {
        PerPair reduced;
        Elements::load(token_angles, token_angles.offset(member, row / rank, head, pair), angles - pair,
                       reduced);
        turning.set(reduced);
      }
      for (int side = 0; side < kSides; ++side)
        sums[side].add(turning.applied(load<Elements>(turned[side], member, row, head, pair), -1));
    }
    for (int side = 0; side < kSides; ++side)
      store<Elements>(sums[side], gradients[side], member, row, own, pair);
  }
};

/// For each element of a bias. It adds up the slots.
struct GradBias {
  static constexpr const char* kName = "GradBias";

  const float* sums;
  Index slots;
  int heads;
  int rank;
  int channels;
  View gradient;

  template <class Elements>
  void at(Index index) const {
    double total = 0;
    constexpr int kAtOnce = 32;  // So many loads are in flight.
    for (Index first = 0; first < slots; first += kAtOnce) {
      float some[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i)
        some[i] = first + i < slots ? sums[(first + i) * heads * rank * channels + index] : 0;
      for (const float each : some) total += each;
    }
    Optional<Elements>::store(static_cast<float>(total), gradient, static_cast<int>(index / channels / rank),
                              static_cast<int>(index / channels % rank), static_cast<int>(index % channels));
  }
};

}  // namespace stretto::abi::recurrent
