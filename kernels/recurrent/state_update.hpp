// The work of stretto::StateUpdate, for each value channel. See sequences.hpp.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

struct UpdateState {
  static constexpr const char* kName = "UpdateState";

  int heads;
  int group;
  int key_size;
  int value_size;
  bool dt_softplus;
  View x;
  View dt;
  View a;
  View b;
  View c;
  View d;
  View z;
  View dt_bias;
  View state;
  View out;

  [[nodiscard]] float step_size(float biased) const {
    constexpr float kLinearAbove = 20;
    return dt_softplus && biased <= kLinearAbove ? log1pf(expf(biased)) : biased;
  }
  [[nodiscard]] float gated(float total, float gate) const {
    return z.data != nullptr ? total * gate / (1 + expf(-gate)) : total;
  }

  template <class Elements>
  void at(Index index) const {
    using Io = Optional<Elements>;
    const auto column = static_cast<int>(index % value_size);
    const auto head = static_cast<int>(index / value_size % heads);
    const auto batch = static_cast<int>(index / value_size / heads);
    const float step = step_size(Io::load(dt, batch, head, column) + Io::load(dt_bias, head, column));
    const float input = Io::load(x, batch, head, column);
    float total = Io::load(d, head, column) * input;
    for (int i = 0; i < key_size; ++i) {
      const float element =
          expf(step * Io::load(a, head, column, i)) * Io::load(state, batch, head, column, i) +
          step * input * Io::load(b, batch, head / group, i);
      Io::store(element, state, batch, head, column, i);
      total += element * Io::load(c, batch, head / group, i);
    }
    Io::store(gated(total, Io::load(z, batch, head, column)), out, batch, head, column);
  }
};

}  // namespace stretto::abi::recurrent
