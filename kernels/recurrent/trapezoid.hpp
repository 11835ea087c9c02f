// The pieces of work around the recurrence in stretto::RotatingRecurrence. See sequences.hpp.
//
// Each step is divided between its own token and the one before. So a token's key and value enter the state
// once, with both of their shares as beta, while its own output sees only the first.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

inline float sigmoid_of(float x) { return 1 / (1 + ::expf(-x)); }

struct Trapezoid {
  Sequences sequences;
  int heads;
  View steps;
  View divisions;

  /// A token of one head. Its span is empty if it lies outside all sequences.
  struct Place {
    Span span;
    int token;
    int head;
  };
  [[nodiscard]] constexpr Place place_of(Index index) const {
    const auto token = static_cast<int>(index % sequences.tokens);
    const auto member = static_cast<int>(index / sequences.tokens / heads);
    const int sequence = sequences.find(member, token);
    Place place{{member, 0, 0}, token, static_cast<int>(index / sequences.tokens % heads)};
    if (sequence >= 0) place.span = sequences.span(sequence);
    return place;
  }

  /// Reads the token that is `distance` later, or zero if its sequence has none.
  template <class Elements>
  static float read(const View& view, const Place& place, int distance = 0) {
    const int token = place.token + distance;
    if (token < place.span.first || token >= place.span.end) return 0;
    return Optional<Elements>::load(view, place.span.batch, token, place.head);
  }
  template <class Elements>
  static void write(float value, const View& view, const Place& place) {
    Optional<Elements>::store(value, view, place.span.batch, place.token, place.head);
  }
};

/// For each head and token.
struct DivideSteps : Trapezoid {
  static constexpr const char* kName = "DivideSteps";

  View beta;
  View own_beta;
  View wide_steps;  // A copy in fp32, so that its gradient is not rounded.

  template <class Elements>
  void at(Index index) const {
    const Place place = place_of(index);
    const float own = sigmoid_of(read<Elements>(divisions, place)) * read<Elements>(steps, place);
    const float of_next = sigmoid_of(-read<Elements>(divisions, place, 1)) * read<Elements>(steps, place, 1);
    write<Elements>(own + of_next, beta, place);
    write<Elements>(own, own_beta, place);
    write<Elements>(read<Elements>(steps, place), wide_steps, place);
  }
};

/// For each head and token.
struct GradDivisions : Trapezoid {
  static constexpr const char* kName = "GradDivisions";

  View grad_beta;
  View grad_own_beta;
  View grad_turning;  // The part of a step's gradient that comes through the angles.
  View grad_steps;
  View grad_divisions;

  template <class Elements>
  void at(Index index) const {
    const Place place = place_of(index);
    const float of_own = read<Elements>(grad_beta, place) + read<Elements>(grad_own_beta, place);
    const float of_earlier = read<Elements>(grad_beta, place, -1);
    const float division = read<Elements>(divisions, place);
    const float own = sigmoid_of(division);
    const float earlier = sigmoid_of(-division);
    write<Elements>(of_own * own + of_earlier * earlier + read<Elements>(grad_turning, place), grad_steps,
                    place);
    write<Elements>((of_own - of_earlier) * read<Elements>(steps, place) * own * earlier, grad_divisions,
                    place);
  }
};

/// For each run of columns. It multiplies the outputs by the SiLU of their gates, and finds the gradients of
/// that product. All three results may be absent.
struct GateOutputs {
  static constexpr const char* kName = "GateOutputs";
  static constexpr int kRun = 8;

  Sequences sequences;
  int rank;
  int heads;
  int columns;
  View ungated;
  View gate;
  View grad_out;
  View out;
  View grad_ungated;
  View grad_gate;

  template <class Elements>
  void at(Index index) const {
    const int runs = ceil_div(columns, kRun);
    const int rows = sequences.tokens * rank;
    const int column = static_cast<int>(index % runs) * kRun;
    const auto head = static_cast<int>(index / runs % heads);
    const auto row = static_cast<int>(index / runs / heads % rows);
    const auto member = static_cast<int>(index / runs / heads / rows);
    const bool is_inside = sequences.find(member, row / rank) >= 0;
    // NOLINTNEXTLINE(readability-suspicious-call-argument): here a View's tokens come before its heads.
    const auto offset_in = [&](const View& view) { return view.offset(member, row, head, column); };
    const auto count_in = [&](const View& view) {
      return is_inside && view.data != nullptr ? columns - column : 0;
    };
    float x[kRun];
    float z[kRun];
    float upstream[kRun];
    Elements::load(ungated, offset_in(ungated), count_in(ungated), x);
    Elements::load(gate, offset_in(gate), count_in(gate), z);
    Elements::load(grad_out, offset_in(grad_out), count_in(grad_out), upstream);
    float results[3][kRun];
    for (int i = 0; i < kRun; ++i) {
      const float open = sigmoid_of(z[i]);
      results[0][i] = x[i] * z[i] * open;
      results[1][i] = upstream[i] * z[i] * open;
      results[2][i] = upstream[i] * x[i] * open * (1 + z[i] * (1 - open));
    }
    const auto store = [&](const View& view, int result) {
      if (view.data != nullptr) Elements::store(view, offset_in(view), columns - column, results[result]);
    };
    store(out, 0);
    store(grad_ungated, 1);
    store(grad_gate, 2);
  }
};

}  // namespace stretto::abi::recurrent
