// The general path of stretto::Recurrence: one token after another, in fp32, for any sizes and any card.
//
// A team of threads takes one head of one sequence at a time, and keeps its state in scratch memory. The
// backward pass first saves the state at the start of each segment of about sqrt(T) tokens. It then takes the
// segments from the last to the first, and computes the states of each again.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

/// The arguments of a Recurrence, or their gradients.
struct RecurrenceViews {
  View query;
  View key;
  View value;
  View log_decay;
  View beta;
  View own_beta;
  View skip;
  View initial_state;
};

struct TokenLoopParams {
  Sequences sequences;
  int heads;
  int group;  // The heads that share a query and a key.
  int rank;
  int key_size;
  int value_size;
  bool decays_by_channel;
  bool is_delta_rule;
  bool normalizes;
  float scale;
  RecurrenceViews in;
  // In the backward pass these two are their gradients.
  View out;
  View final_state;

  int segment;                // The tokens of a segment. It is zero in the forward pass.
  RecurrenceViews gradients;  // Those of the query and the key have all H heads, and SumHeads adds them up.
  int teams;
  float* scratch;

  [[nodiscard]] constexpr Index items() const { return sequences.with_outside() * heads; }
  [[nodiscard]] constexpr Index state_floats() const { return Index{key_size} * value_size; }
  [[nodiscard]] constexpr Index token_floats() const {
    return Index{rank} * (4 * Index{key_size} + 4 * Index{value_size} + 2 * Index{rank} + 4) +
           2 * Index{key_size};
  }
  /// A team's scratch memory.
  [[nodiscard]] constexpr Index team_floats() const {
    const Index saved = segment == 0 ? 0 : 1 + segment + ceil_div(sequences.tokens, segment);
    return token_floats() + (1 + saved) * state_floats();
  }
};

/// `Team` is an `Elements` that also has `for_each(count, function)`, which divides the calls among its
/// threads and then waits for all of them.
template <class Team>
class TokenLoop {
 public:
  TokenLoop(const TokenLoopParams& params, int team)
      : p_(params), team_(team), rows_(params.rank), k_(params.key_size), v_(params.value_size) {
    float* next = params.scratch + team * params.team_floats();
    const auto take = [&next](Index count) { return (next += count) - count; };
    units_ = take(Index{2} * rows_ * k_);
    grad_units_ = take(Index{2} * rows_ * k_);
    inverse_norms_ = take(Index{2} * rows_);
    along_units_ = take(Index{2} * rows_);
    residuals_ = take(Index{rows_} * v_);
    grad_out_ = take(Index{rows_} * v_);
    read_gradients_ = take(Index{rows_} * v_);
    grad_residuals_ = take(Index{rows_} * v_);
    scores_ = take(Index{rows_} * rows_);
    grad_scores_ = take(Index{rows_} * rows_);
    decays_ = take(k_);
    grad_decays_ = take(k_);
    state_ = take(params.state_floats());
    later_states_ = next;
  }

  void run() {
    for (Index item = team_; item < p_.items(); item += p_.teams) {
      sequence_ = static_cast<int>(item / p_.heads);
      head_ = static_cast<int>(item % p_.heads);
      if (sequence_ == p_.sequences.count) {
        clear_outside();
        continue;
      }
      span_ = p_.sequences.span(sequence_);
      load_state(p_.in.initial_state, state_);
      if (p_.segment > 0) {
        backward();
      } else {
        for (int token = span_.first; token < span_.end; ++token) advance(token, p_.out, nullptr);
        store_state(state_, p_.final_state);
      }
    }
  }

 private:
  using Io = Optional<Team>;

  static float dot(const float* x, Index x_stride, const float* y, int count) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += x[i * x_stride] * y[i];
    return sum;
  }
  /// A decay of zero clears even a NaN.
  static float decayed(float value, float decay) { return decay == 0 ? 0.0F : value * decay; }

  [[nodiscard]] float skipped(float value) const { return skip_ == 0 ? 0.0F : skip_ * value; }
  [[nodiscard]] float upstream(int token, int row, int column) const {
    return Io::load(p_.out, span_.batch, token * rows_ + row, head_, column);
  }

  [[nodiscard]] const float* query(int row) const { return units_ + Index{row} * k_; }
  [[nodiscard]] const float* key(int row) const { return query(rows_ + row); }
  /// A row of a matrix that is as wide as a value.
  template <class Float>
  [[nodiscard]] Float* row_of(Float* matrix, Index row) const {
    return matrix + row * v_;
  }
  [[nodiscard]] float* state_at(Index number) const { return later_states_ + number * p_.state_floats(); }

  void load_state(const View& from, float* to) const {
    Team::for_each(k_ * v_, [&](int i) { to[i] = Io::load(from, sequence_, head_, i / v_, i % v_); });
  }
  void store_state(const float* from, const View& to) const {
    Team::for_each(k_ * v_, [&](int i) { Io::store(from[i], to, sequence_, head_, i / v_, i % v_); });
  }
  void copy_state(const float* from, float* to) const {
    Team::for_each(k_ * v_, [&](int i) { to[i] = from[i]; });
  }

  /// Reads a token's queries, keys, decays and betas, and the scores between its own rows.
  void load_token(int token) {
    beta_ = Io::load(p_.in.beta, span_.batch, token, head_);
    own_beta_ = p_.in.own_beta.data != nullptr ? Io::load(p_.in.own_beta, span_.batch, token, head_) : beta_;
    skip_ = Io::load(p_.in.skip, span_.batch, token, head_);
    Team::for_each(2 * rows_ * k_, [&](int i) {
      const int row = i / k_;
      units_[i] = Io::load(row < rows_ ? p_.in.query : p_.in.key, span_.batch, token * rows_ + row % rows_,
                           head_ / p_.group, i % k_);
      if (row == 0) decays_[i] = expf(Io::load(p_.in.log_decay, span_.batch, token, head_, i));
    });
    if (p_.normalizes) {
      Team::for_each(2 * rows_, [&](int row) {
        inverse_norms_[row] = 1 / sqrtf(dot(query(row), 1, query(row), k_) + kNormEps);
      });
      Team::for_each(2 * rows_ * k_, [&](int i) { units_[i] *= inverse_norms_[i / k_]; });
    }
    Team::for_each(rows_ * rows_, [&](int i) { scores_[i] = dot(query(i / rows_), 1, key(i % rows_), k_); });
  }

  /// What each row of the token would add to one column of the decayed state.
  void find_residuals(int token, const float* state, int column) const {
    for (int row = 0; row < rows_; ++row) {
      const float known = p_.is_delta_rule ? dot(state + column, v_, key(row), k_) : 0.0F;
      residuals_[row * v_ + column] =
          Io::load(p_.in.value, span_.batch, token * rows_ + row, head_, column) - known;
    }
  }

  /// Moves the state past a token. `out` may be absent, and `saved` gets the decayed state unless it is null.
  void advance(int token, const View& out, float* saved) {
    load_token(token);
    Team::for_each(v_, [&](int column) {
      for (int i = 0; i < k_; ++i) {
        float& element = state_[i * v_ + column];
        element = decayed(element, decays_[i]);
        if (saved != nullptr) saved[i * v_ + column] = element;
      }
      find_residuals(token, state_, column);
      for (int row = 0; row < rows_ && out.data != nullptr; ++row) {
        const float own = dot(residuals_ + column, v_, scores_ + Index{row} * rows_, rows_);
        const float read = dot(state_ + column, v_, query(row), k_) + own_beta_ * own;
        Io::store(p_.scale * read + skipped(residuals_[row * v_ + column]), out, span_.batch,
                  token * rows_ + row, head_, column);
      }
      for (int row = 0; row < rows_; ++row) {
        const float written = beta_ * residuals_[row * v_ + column];
        for (int i = 0; i < k_; ++i) state_[i * v_ + column] += key(row)[i] * written;
      }
    });
  }

  void backward() {
    float* grad_state = state_at(0);
    const int segments = ceil_div(span_.end - span_.first, p_.segment);
    const auto start_of = [&](int segment) { return state_at(1 + Index{p_.segment} + segment); };
    for (int segment = 0; segment < segments; ++segment) {
      copy_state(state_, start_of(segment));
      for (int i = 0; i < p_.segment && segment < segments - 1; ++i)
        advance(span_.first + segment * p_.segment + i, {}, nullptr);
    }
    load_state(p_.final_state, grad_state);
    for (int segment = segments - 1; segment >= 0; --segment) {
      const int first = span_.first + segment * p_.segment;
      const int count = span_.end - first < p_.segment ? span_.end - first : p_.segment;
      copy_state(start_of(segment), state_);
      for (int i = 0; i < count; ++i) advance(first + i, {}, state_at(1 + i));
      for (int i = count - 1; i >= 0; --i) retreat(first + i, state_at(1 + i), grad_state);
    }
    store_state(grad_state, p_.gradients.initial_state);
  }

  /// Moves the state's gradient back past a token, whose decayed state is `state`.
  void retreat(int token, const float* state, float* grad_state) {
    load_token(token);
    Team::for_each(v_, [&](int column) { retreat_column(token, state, grad_state, column); });
    Team::for_each(rows_ * rows_, [&](int i) {
      grad_scores_[i] = dot(row_of(grad_out_, i / rows_), 1, row_of(residuals_, i % rows_), v_);
    });
    Team::for_each(k_, [&](int channel) {
      retreat_channel(row_of(state, channel), row_of(grad_state, channel), channel);
    });

    const RecurrenceViews& d = p_.gradients;
    Team::for_each(2 * rows_, [&](int row) {
      along_units_[row] = dot(query(row), 1, grad_units_ + Index{row} * k_, k_);
      if (row > 0) return;
      const float own = dot(scores_, 1, grad_scores_, rows_ * rows_);
      const float later = dot(read_gradients_, 1, residuals_, rows_ * v_);
      Io::store(own, d.own_beta, span_.batch, token, head_);
      Io::store(p_.in.own_beta.data != nullptr ? later : later + own, d.beta, span_.batch, token, head_);
      float of_skip = 0;
      for (int i = 0; i < rows_ * v_ && d.skip.data != nullptr; ++i)
        of_skip += upstream(token, i / v_, i % v_) * residuals_[i];
      Io::store(of_skip, d.skip, span_.batch, token, head_);
      float total = 0;
      for (int channel = 0; channel < k_; ++channel) total += grad_decays_[channel];
      if (!p_.decays_by_channel) Io::store(total, d.log_decay, span_.batch, token, head_);
    });
    Team::for_each(2 * rows_ * k_, [&](int i) {
      const int row = i / k_;
      const float gradient = p_.normalizes
                                 ? inverse_norms_[row] * (grad_units_[i] - units_[i] * along_units_[row])
                                 : grad_units_[i];
      Io::store(gradient, row < rows_ ? d.query : d.key, span_.batch, token * rows_ + row % rows_, head_,
                i % k_);
      if (row == 0 && p_.decays_by_channel)
        Io::store(grad_decays_[i], d.log_decay, span_.batch, token, head_, i);
    });
  }

  /// The sums over a column of the state, which give the value its gradient.
  void retreat_column(int token, const float* state, const float* grad_state, int column) const {
    find_residuals(token, state, column);
    for (int row = 0; row < rows_; ++row)
      grad_out_[row * v_ + column] = p_.scale * upstream(token, row, column);
    for (int row = 0; row < rows_; ++row) {
      const float later = read_gradients_[row * v_ + column] = dot(grad_state + column, v_, key(row), k_);
      float own = 0;
      for (int reader = 0; reader < rows_; ++reader)
        own += scores_[reader * rows_ + row] * grad_out_[reader * v_ + column];
      const float gradient = grad_residuals_[row * v_ + column] = beta_ * later + own_beta_ * own;
      Io::store(gradient + skipped(upstream(token, row, column)), p_.gradients.value, span_.batch,
                token * rows_ + row, head_, column);
    }
  }

  /// The sums over a row of the state, which give the query, the key and the decay their gradients.
  void retreat_channel(const float* state, float* grad_state, int channel) const {
    for (int row = 0; row < rows_; ++row) {
      float of_query = 0;
      float of_key = 0;
      for (int other = 0; other < rows_; ++other) {
        of_query += grad_scores_[row * rows_ + other] * key(other)[channel];
        of_key += grad_scores_[other * rows_ + row] * query(other)[channel];
      }
      const float known = p_.is_delta_rule ? dot(state, 1, row_of(grad_residuals_, row), v_) : 0.0F;
      grad_units_[row * k_ + channel] = dot(state, 1, row_of(grad_out_, row), v_) + own_beta_ * of_query;
      grad_units_[(rows_ + row) * k_ + channel] =
          beta_ * dot(grad_state, 1, row_of(residuals_, row), v_) + own_beta_ * of_key - known;
    }
    for (int row = 0; row < rows_; ++row) {
      const float reading = query(row)[channel];
      const float erasing = p_.is_delta_rule ? key(row)[channel] : 0.0F;
      for (int i = 0; i < v_; ++i)
        grad_state[i] += reading * grad_out_[row * v_ + i] - erasing * grad_residuals_[row * v_ + i];
    }
    const float decay = decays_[channel];
    grad_decays_[channel] = decay == 0 ? 0.0F : dot(state, 1, grad_state, v_);
    for (int i = 0; i < v_; ++i) grad_state[i] = decayed(grad_state[i], decay);
  }

  void clear_outside() const {
    const RecurrenceViews& d = p_.gradients;
    Team::for_each(p_.sequences.tokens_outside(), [&](int index) {
      const int token = p_.sequences.outside(index);
      const auto clear = [&](const View& view, int rows, int columns) {
        for (int i = 0; i < rows * columns; ++i)
          Io::store(0, view, 0, token * rows + i / columns, head_, i % columns);
      };
      clear(p_.segment > 0 ? d.value : p_.out, rows_, v_);
      clear(d.query, rows_, k_);
      clear(d.key, rows_, k_);
      clear(d.log_decay, 1, p_.decays_by_channel ? k_ : 1);
      clear(d.beta, 1, 1);
      clear(d.own_beta, 1, 1);
      clear(d.skip, 1, 1);
    });
  }

  const TokenLoopParams& p_;
  int team_;
  int rows_;
  int k_;
  int v_;
  int sequence_ = 0;
  int head_ = 0;
  Span span_{};
  float beta_ = 0;
  float own_beta_ = 0;
  float skip_ = 0;

  // The current token's values, with a row for each of its rows.
  float* units_;  // Its queries and then its keys, normalised if the call says so.
  float* grad_units_;
  float* inverse_norms_;
  float* along_units_;  // Each unit times its gradient.
  float* residuals_;
  float* grad_out_;        // Times the scale.
  float* read_gradients_;  // What each key reads from the state's gradient.
  float* grad_residuals_;
  float* scores_;
  float* grad_scores_;
  float* decays_;
  float* grad_decays_;

  float* state_;
  float* later_states_;  // The state's gradient, a segment's decayed states, and the start of each segment.
};

/// Adds up the gradients of the heads that share a query or a key, in the order of the heads.
struct SumHeads {
  static constexpr const char* kName = "SumHeads";

  const float* of_heads;  // Contiguous.
  View gradient;
  int rows;
  int groups;
  int group;
  int size;

  template <class Elements>
  void at(Index index) const {
    const auto column = static_cast<int>(index % size);
    const Index line = index / size;
    float sum = 0;
    for (int head = 0; head < group; ++head) sum += of_heads[(line * group + head) * size + column];
    Optional<Elements>::store(sum, gradient, static_cast<int>(line / groups / rows),
                              static_cast<int>(line / groups % rows), static_cast<int>(line % groups),
                              column);
  }
};

}  // namespace stretto::abi::recurrent
