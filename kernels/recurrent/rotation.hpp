// The pieces of work of stretto::Rotation. See sequences.hpp.
//
// An angle is a running sum along its sequence. SumTurns adds up each chunk, ScanChunks finds where each
// chunk starts, and a thread then walks a few pairs of channels through one chunk. The backward pass does the
// same from the end, with the gradients of the angles. All of these sums are in fp64.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

/// The pairs of channels that one piece of work takes, which are called a bundle.
constexpr int kBundle = 4;
/// The queries and the keys.
constexpr int kSides = 2;
constexpr float kPi = 3.14159265358979F;  // NOLINT(modernize-use-std-numbers): NVRTC lacks that header.

using PerPair = float[kBundle];

struct Pairs {
  PerPair first;
  PerPair second;

  constexpr void add(const Pairs& other) {
    for (int i = 0; i < kBundle; ++i) {
      first[i] += other.first[i];
      second[i] += other.second[i];
    }
  }
};

struct Turning {
  PerPair cosines = {1, 1, 1, 1};
  PerPair sines = {};

  void set(const PerPair& angles) {
    for (int i = 0; i < kBundle; ++i) ::sincosf(angles[i], &sines[i], &cosines[i]);
  }
  /// A `direction` of -1 turns the pairs back.
  [[nodiscard]] constexpr Pairs applied(const Pairs& pairs, float direction) const {
    Pairs turned = {};
    for (int i = 0; i < kBundle; ++i) {
      turned.first[i] = pairs.first[i] * cosines[i] - direction * sines[i] * pairs.second[i];
      turned.second[i] = pairs.second[i] * cosines[i] + direction * sines[i] * pairs.first[i];
    }
    return turned;
  }
};

inline double within_a_turn(double angle) {
  constexpr double kTurn = 6.283185307179586;
  return angle - kTurn * ::floor(angle * (1 / kTurn));
}

struct RotationProblem {
  Sequences sequences;
  int heads;
  int group;  // The heads that share a query and a key.
  int pairs;
  int angles;  // The first so many pairs turn.
  int rank;
  bool are_adjacent;
  View rows[kSides];
  View biases[kSides];  // [1, head, rank, channel]
  View rates;
  View steps;
  View turned[kSides];  // In the backward pass, their gradients.
  double* chunk_sums;   // [slot, head, angle]

  [[nodiscard]] constexpr int bundles() const { return ceil_div(pairs, kBundle); }
  [[nodiscard]] constexpr int turning_bundles() const { return ceil_div(angles, kBundle); }

  /// A bundle of one head in one chunk.
  struct Walk {
    Index slot;
    int head;
    int pair;  // Its first.
    int member;
    int first;
    int end;
  };
  [[nodiscard]] constexpr Walk walk_of(Index index, int bundles_of_head) const {
    const Index slot = index / bundles_of_head / heads;
    const Chunk chunk = sequences.chunk_in(static_cast<int>(slot));
    return {slot,
            static_cast<int>(index / bundles_of_head % heads),
            static_cast<int>(index % bundles_of_head) * kBundle,
            chunk.span.batch,
            chunk.first,
            chunk.tokens() > kChunkTokens ? chunk.first + kChunkTokens : chunk.span.end};
  }

  [[nodiscard]] constexpr Index sum_at(Index slot, int head, int angle) const {
    return (slot * heads + head) * angles + angle;
  }
  constexpr void load_sums(const double* all, const Walk& walk, double (&sums)[kBundle]) const {
    for (int i = 0; i < kBundle; ++i)
      sums[i] = walk.pair + i < angles && walk.first < walk.end
                    ? all[sum_at(walk.slot, walk.head, walk.pair + i)]
                    : 0;
  }
  constexpr void store_sums(double* all, const Walk& walk, const double (&sums)[kBundle]) const {
    for (int i = 0; i < kBundle; ++i) {
      if (walk.pair + i < angles) all[sum_at(walk.slot, walk.head, walk.pair + i)] = sums[i];
    }
  }

  // NOLINTBEGIN(readability-suspicious-call-argument): here a View's tokens come before its heads.
  /// An absent tensor reads as zero.
  template <class Elements>
  [[nodiscard]] Pairs load(const View& view, int member, int row, int head, int pair) const {
    Pairs found = {};
    if (view.data == nullptr) return found;
    if (are_adjacent) {
      float channels[2 * kBundle];
      Elements::load(view, view.offset(member, row, head, 2 * pair), 2 * (pairs - pair), channels);
      for (Index i = 0; i < kBundle; ++i) {
        found.first[i] = channels[2 * i];
        found.second[i] = channels[2 * i + 1];
      }
    } else {
      Elements::load(view, view.offset(member, row, head, pair), pairs - pair, found.first);
      Elements::load(view, view.offset(member, row, head, pairs + pair), pairs - pair, found.second);
    }
    return found;
  }

  template <class Elements>
  void store(const Pairs& values, const View& view, int member, int row, int head, int pair) const {
    if (view.data == nullptr) return;
    if (are_adjacent) {
      float channels[2 * kBundle];
      for (Index i = 0; i < kBundle; ++i) {
        channels[2 * i] = values.first[i];
        channels[2 * i + 1] = values.second[i];
      }
      Elements::store(view, view.offset(member, row, head, 2 * pair), 2 * (pairs - pair), channels);
    } else {
      Elements::store(view, view.offset(member, row, head, pair), pairs - pair, values.first);
      Elements::store(view, view.offset(member, row, head, pairs + pair), pairs - pair, values.second);
    }
  }
  // NOLINTEND(readability-suspicious-call-argument)

  /// These two are for a tensor with a value for each angle of each head and token.
  template <class Elements>
  void load_angles(const View& view, const Walk& walk, int token, PerPair& values) const {
    Elements::load(view, view.offset(walk.member, token, walk.head, walk.pair), angles - walk.pair, values);
  }
  template <class Elements>
  void store_angles(const View& view, const Walk& walk, int token, const PerPair& values) const {
    if (view.data != nullptr)
      Elements::store(view, view.offset(walk.member, token, walk.head, walk.pair), angles - walk.pair,
                      values);
  }

  /// Adds a token's turns to the sums.
  template <class Elements>
  void advance(const Walk& walk, int token, double (&sums)[kBundle]) const {
    PerPair own;
    load_angles<Elements>(rates, walk, token, own);
    const float step = kPi * Optional<Elements>::load(steps, walk.member, token, walk.head);
    for (int i = 0; i < kBundle; ++i) sums[i] += walk.pair + i < angles ? step * ::tanhf(own[i]) : 0;
  }

  /// Calls `use(token, angles, turning)` for each token of a walk.
  template <class Elements, class Use>
  void for_each_token(const Walk& walk, const Use& use) const {
    double sums[kBundle];
    load_sums(chunk_sums, walk, sums);
    PerPair reduced = {};
    Turning turning;
    for (int token = walk.first; token < walk.end; ++token) {
      if (walk.pair < angles) {
        advance<Elements>(walk, token, sums);
        for (int i = 0; i < kBundle; ++i) reduced[i] = static_cast<float>(within_a_turn(sums[i]));
        turning.set(reduced);
      }
      use(token, reduced, turning);
    }
  }

  /// A query or a key with its head's bias.
  template <class Elements>
  [[nodiscard]] Pairs biased(int side, const Walk& walk, int token, int row) const {
    Pairs sum = load<Elements>(rows[side], walk.member, token * rank + row, walk.head / group, walk.pair);
    sum.add(load<Elements>(biases[side], 0, walk.head, row, walk.pair));
    return sum;
  }
};

/// For each slot, head and turning bundle.
struct SumTurns : RotationProblem {
  static constexpr const char* kName = "SumTurns";

  template <class Elements>
  void at(Index index) const {
    const Walk walk = walk_of(index, turning_bundles());
    double sums[kBundle] = {};
    for (int token = walk.first; token < walk.end; ++token) advance<Elements>(walk, token, sums);
    store_sums(chunk_sums, walk, sums);
  }
};

/// For each sequence, head and angle. It replaces each chunk's sum by that of all before it, or after it.
struct ScanChunks : RotationProblem {
  static constexpr const char* kName = "ScanChunks";

  bool is_backward;
  double* sums;
  View first_sum;
  View last_sum;

  template <class Elements>
  void at(Index index) const {
    const auto angle = static_cast<int>(index % angles);
    const auto head = static_cast<int>(index / angles % heads);
    const auto sequence = static_cast<int>(index / angles / heads);
    const Span span = sequences.span(sequence);
    const int chunks = ceil_div(span.end - span.first, kChunkTokens);
    double sum = Optional<Elements>::load(first_sum, sequence, head, angle);
    for (int done = 0; done < chunks; ++done) {
      double& own = sums[sum_at(sequences.first_slot(sequence) + (is_backward ? chunks - 1 - done : done),
                                head, angle)];
      const double before = sum;
      sum = is_backward ? sum + own : within_a_turn(sum + own);
      own = before;
    }
    Optional<Elements>::store(static_cast<float>(sum), last_sum, sequence, head, angle);
  }
};

/// For each slot, head and bundle.
struct Turn : RotationProblem {
  static constexpr const char* kName = "Turn";

  template <class Elements>
  void at(Index index) const {
    const Walk walk = walk_of(index, bundles());
    for_each_token<Elements>(walk, [&](int token, const PerPair& /*angles*/, const Turning& turning) {
      for (int row = 0; row < rank; ++row) {
        for (int side = 0; side < kSides; ++side)
          store<Elements>(turning.applied(biased<Elements>(side, walk, token, row), 1), turned[side],
                          walk.member, token * rank + row, walk.head, walk.pair);
      }
    });
  }
};

/// For each token and head. It clears the tokens of a pack that lie outside all sequences.
struct ZeroOutside {
  static constexpr const char* kName = "ZeroOutside";

  Sequences sequences;
  View target;
  int rank;
  int heads;
  int columns;

  template <class Elements>
  void at(Index index) const {
    const auto token = static_cast<int>(index / heads);
    if (token >= sequences.starts[0] && token < sequences.starts[sequences.count]) return;
    for (int i = 0; i < rank * columns; ++i)
      Optional<Elements>::store(0, target, 0, token * rank + i / columns, static_cast<int>(index % heads),
                                i % columns);
  }
};

}  // namespace stretto::abi::recurrent
