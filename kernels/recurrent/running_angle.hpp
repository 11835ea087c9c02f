// The work of stretto::RunningAngle, for each angle of each sequence. See sequences.hpp.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

/// The backward pass is the same sum over the gradients, from the last token to the first and with no period.
struct SumAngles {
  static constexpr const char* kName = "SumAngles";

  Sequences sequences;
  int heads;
  int angles;
  bool is_backward;
  View terms;
  View first_sum;
  View sums;
  View last_sum;

  [[nodiscard]] constexpr Index count() const { return sequences.with_outside() * heads * angles; }

  template <class Elements>
  void at(Index index) const {
    using Io = Optional<Elements>;
    constexpr double kTurn = 6.283185307179586;
    const auto angle = static_cast<int>(index % angles);
    const auto head = static_cast<int>(index / angles % heads);
    const auto sequence = static_cast<int>(index / angles / heads);
    if (sequence == sequences.count) {
      for (int i = 0; i < sequences.tokens_outside(); ++i)
        Io::store(0, sums, 0, sequences.outside(i), head, angle);
      return;
    }
    const Span span = sequences.span(sequence);
    double sum = Io::load(first_sum, sequence, head, angle);
    for (int done = 0; done < span.end - span.first; ++done) {
      const int token = is_backward ? span.end - 1 - done : span.first + done;
      sum += Io::load(terms, span.batch, token, head, angle);
      if (!is_backward) sum -= kTurn * ::floor(sum / kTurn);
      Io::store(static_cast<float>(sum), sums, span.batch, token, head, angle);
    }
    Io::store(static_cast<float>(sum), last_sum, sequence, head, angle);
  }
};

}  // namespace stretto::abi::recurrent
