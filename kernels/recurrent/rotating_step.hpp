// The pieces of work of stretto::RotatingStep. See sequences.hpp.
#pragma once

#include "kernels/recurrent/rotation.hpp"
#include "kernels/recurrent/trapezoid.hpp"

namespace stretto::abi::recurrent {

struct RotatingStepProblem {
  /// What a step carries on to the next.
  struct States {
    View angles;
    View matrix;
    View key;
    View value;
  };

  int heads;
  int group;
  int rank;
  int key_size;
  int value_size;
  int angles;
  bool are_adjacent;
  View rows[kSides];
  View biases[kSides];
  View value;
  View log_decay;
  View steps;
  View divisions;
  View rates;
  View skip;
  View gate;
  View value_weights;
  View gate_weights;
  View out_weights;
  States before;
  States after;
  View out;

  // The functions below read and write through an `Io` that is like Optional.

  /// One of a head's `rank` rows.
  struct Place {
    int member;
    int head;
    int row;
  };

  [[nodiscard]] constexpr int channel_of(int pair, int second) const {
    return are_adjacent ? 2 * pair + second : pair + second * (key_size / 2);
  }

  /// Calls `use(channel, query, key)` for both channels of a pair, once they have turned. If it `stores`, it
  /// also writes the new key and angle.
  template <class Io, class Use>
  void turn_pair(const Place& place, int pair, bool stores, const Use& use) const {
    const auto [member, head, row] = place;
    float biased[kSides][2];
    for (int i = 0; i < 2 * kSides; ++i) {
      const int channel = channel_of(pair, i % 2);
      biased[i / 2][i % 2] = Io::load(rows[i / 2], member, row, head / group, channel) +
                             Io::load(biases[i / 2], head, row, channel);
    }
    const bool turns = pair < angles;
    const float earlier = Io::load_if(turns, before.angles, member, head, pair);
    const float rate = Io::load_if(turns, rates, member, head, pair);
    const float turn = kPi * Io::load_if(turns, steps, member, head) * ::tanhf(rate);
    const auto angle = static_cast<float>(within_a_turn(double{earlier} + turn));
    if (stores && turns && row == 0) Io::store(angle, after.angles, member, head, pair);
    float sine = 0;
    float cosine = 0;
    ::sincosf(angle, &sine, &cosine);
    for (int i = 0; i < 2; ++i) {
      const float of_other = i == 0 ? -sine : sine;
      const float key = biased[1][i] * cosine + biased[1][1 - i] * of_other;
      if (stores) Io::store(key, after.key, member, row, head, channel_of(pair, i));
      use(channel_of(pair, i), biased[0][i] * cosine + biased[0][1 - i] * of_other, key);
    }
  }

  /// What one value channel of a row needs.
  struct alignas(16) Factors {
    float of_last_key;  // These two add to the state.
    float of_key;
    float skipped;  // It is added to the output,
    float of_out;   // and then this multiplies the sum.
  };
  template <class Io>
  [[nodiscard]] Factors factors_of(const Place& place, int column) const {
    const auto weight = [&](const View& view) {
      return Io::load(view, place.head, place.row, column) + (view.data != nullptr ? 0.0F : 1.0F);
    };
    const auto [member, head, row] = place;
    const float step = Io::load(steps, member, head);
    const float division = Io::load(divisions, member, head);
    const float up = weight(value_weights);
    const float own = Io::load(value, member, head, column) * up;
    const float last = Io::load(before.value, member, head, column) * up;
    const float z = Io::load(gate, member, head, column) * weight(gate_weights);
    const float skipped = Io::load(skip, head) * own;
    const float down = weight(out_weights);
    return {sigmoid_of(-division) * step * last, sigmoid_of(division) * step * own, skipped,
            down * (gate.data != nullptr ? z * sigmoid_of(z) : 1.0F)};
  }
};

/// For each member, head, row and pair.
struct TurnToken : RotatingStepProblem {
  static constexpr const char* kName = "TurnToken";

  View queries;  // Scratch memory, which is like the new key.

  template <class Elements>
  void at(Index index) const {
    const Index rest = index / (key_size / 2);
    const Place place{static_cast<int>(rest / rank / heads), static_cast<int>(rest / rank % heads),
                      static_cast<int>(rest % rank)};
    turn_pair<Optional<Elements>>(
        place, static_cast<int>(index % (key_size / 2)), true, [&](int channel, float query, float /*key*/) {
          Optional<Elements>::store(query, queries, place.member, place.row, place.head, channel);
        });
  }
};

/// For each member, head and value channel.
struct StepMatrix : TurnToken {
  static constexpr const char* kName = "StepMatrix";

  template <class Elements>
  void at(Index index) const {
    using Io = Optional<Elements>;
    const auto column = static_cast<int>(index % value_size);
    const auto head = static_cast<int>(index / value_size % heads);
    const auto member = static_cast<int>(index / value_size / heads);
    const float decay = ::expf(Io::load(log_decay, member, head));
    for (int row = 0; row < rank; ++row) {
      const Factors factors = factors_of<Io>({member, head, row}, column);
      for (int i = 0; i < key_size; ++i) {
        const float last = factors.of_last_key * Io::load(before.key, member, row, head, i);
        const float kept = row == 0 ? last + Io::load(before.matrix, member, head, column, i) : last;
        const float so_far = row == 0 ? 0 : Io::load(after.matrix, member, head, column, i);
        Io::store(so_far + (decay != 0 ? decay * kept : 0) +
                      factors.of_key * Io::load(after.key, member, row, head, i),
                  after.matrix, member, head, column, i);
      }
    }
    float total = 0;
    for (int row = 0; row < rank; ++row) {
      const Factors factors = factors_of<Io>({member, head, row}, column);
      float read = factors.skipped;
      for (int i = 0; i < key_size; ++i)
        read += Io::load(after.matrix, member, head, column, i) * Io::load(queries, member, row, head, i);
      total += read * factors.of_out;
    }
    Io::store(total, out, member, head, column);
    Io::store(Io::load(value, member, head, column), after.value, member, head, column);
  }
};

// The tuned kernel takes so many value channels in a block.
constexpr int kRotatingStepRows = 64;
constexpr int kMaxStepRank = 8;

}  // namespace stretto::abi::recurrent
