// Draws one row's token, as the largest of the logits plus Gumbel noise. Host and device code share this
// file.
//
// No filter sorts. Top-k bisects for its threshold. Top-p draws, and if the likelier tokens already have
// enough probability, it draws again among those. The noise stays the same, so the result is the winner among
// the tokens that the filter keeps. Every reduction is over integers, so its order does not matter.
#pragma once

#include "kernels/sampling/philox.hpp"
#include "kernels/sampling/ranks.hpp"

namespace stretto::abi::sampling {

/// `Team` has the functions `exp`, `log`, `log1p` and `tanh`. Its `for_each`, `sum` and `max` take a count
/// and a function, divide the calls among the team's threads, and wait for all of them. Its
/// `nearby_max` returns its argument, or a larger one of another thread's.
template <class Team>
class Sampler {
 public:
  constexpr Sampler(const Params& params, Index index)
      : params_(params), row_(params.rows[index]), index_(index), raw_(params.raw.row(index)) {}

  constexpr void run() {
    list_alternatives();
    const int token = row_.token == kNoToken ? draw() : row_.token;
    Team::for_each(1, [&](int /*first*/) {
      *params_.tokens.row(index_) = static_cast<float>(token);
      *params_.raw_of_tokens.row(index_) = token == kNoToken ? 0 : raw_[token];
    });
  }

 private:
  static constexpr float kMinusInfinity = __builtin_bit_cast(float, kSign | kInfinityBits);
  static_assert(kGroupTokens == kPhiloxWords);
  /// The noise lies between -2.9 and 22.9, so a token this far below the likeliest never wins.
  static constexpr float kHopelessGap = -26;
  /// The fixed-point probability of the likeliest token. 2^24 of them still fit 64 bits.
  static constexpr float kLargestMass = 0x1p39F;

  static constexpr bool is_finite(float value) {
    return (__builtin_bit_cast(unsigned, value) & ~kSign) < kInfinityBits;
  }

  [[nodiscard]] constexpr float scaled(float raw) const {
    return params_.factor * (params_.inverse_cap == 0 ? raw : Team::tanh(raw * params_.inverse_cap));
  }
  [[nodiscard]] constexpr float plain_logit(int token) const { return scaled(raw_[token]); }
  [[nodiscard]] constexpr float logit(int token) const {
    return adjusted_ != nullptr ? adjusted_[token] : plain_logit(token);
  }

  /// Passes over a row take this many tokens at once, with one load.
  struct alignas(kGroupTokens * sizeof(float)) Group {
    float at[kGroupTokens];
  };
  [[nodiscard]] constexpr int groups() const { return ceil_div(params_.vocabulary, kGroupTokens); }
  /// Tokens past the vocabulary get minus infinity.
  [[nodiscard]] Group logits_of(int group) const {
    Group logits = reinterpret_cast<const Group*>(adjusted_ != nullptr ? adjusted_ : raw_)[group];
    for (int i = 0; i < kGroupTokens; ++i) {
      const float value = adjusted_ != nullptr ? logits.at[i] : scaled(logits.at[i]);
      logits.at[i] = group * kGroupTokens + i < params_.vocabulary ? value : kMinusInfinity;
    }
    return logits;
  }
  template <class Function>
  [[nodiscard]] constexpr Bits sum_over_logits(Function function) const {
    return Team::sum(groups(), [&](int group) {
      Bits total = 0;
      for (const float value : logits_of(group).at) total += function(value);
      return total;
    });
  }

  /// The comparison keeps a fused multiply-add from giving the likeliest token a gap.
  [[nodiscard]] constexpr float gap_of(float logit) const {
    return logit == largest_ ? 0 : (logit - largest_) * row_.inverse_temperature;
  }

  constexpr void list_alternatives() {
    float* const pairs = params_.alternatives.row(index_);
    Bits previous = 0;
    float largest = 0;
    for (int place = 0; place < row_.alternatives; ++place) {
      previous = Team::max(params_.vocabulary, [&](int token) {
        const Bits rank = rank_of(raw_[token], token);
        return place == 0 || rank < previous ? rank : 0;
      });
      const int token = token_in(previous);
      if (place == 0) largest = plain_logit(token);
      Team::for_each(1, [&](int /*first*/) {
        pairs[Index{2} * place] = static_cast<float>(token);
        pairs[Index{2} * place + 1] = plain_logit(token) == largest ? 0 : plain_logit(token) - largest;
      });
    }
  }

  [[nodiscard]] constexpr bool is_allowed(int token) const {
    return row_.first_allowed_word < 0 ||
           (params_.allowed[row_.first_allowed_word + token / kWordBits] >> token % kWordBits & 1U) != 0;
  }

  constexpr void adjust() {
    float* const adjusted = params_.adjusted.row(index_);
    Team::for_each(params_.vocabulary, [&](int token) {
      adjusted[token] = is_allowed(token) ? plain_logit(token) : kMinusInfinity;
    });
    Team::for_each(row_.adjustments, [&](int index) {
      const Adjustment change = params_.adjustments[row_.first_adjustment + index];
      const float biased = adjusted[change.token] + change.bias;
      adjusted[change.token] =
          (biased > 0 ? biased / change.repetition : biased * change.repetition) - change.penalty;
    });
    adjusted_ = adjusted;
  }

  constexpr int draw() {
    if (row_.adjustments > 0 || row_.first_allowed_word >= 0) adjust();
    const Bits likeliest = Team::max(groups(), [&](int group) {
      const Group logits = logits_of(group);
      Bits best = 0;
      for (int i = 0; i < kGroupTokens; ++i) {
        const Bits rank = rank_of(logits.at[i], group * kGroupTokens + i);
        best = rank > best ? rank : best;
      }
      return best;
    });
    largest_ = value_of(key_in(likeliest));
    if (!is_finite(largest_)) return kNoToken;
    if (row_.inverse_temperature == 0) return token_in(likeliest);

    const unsigned lowest = lowest_key_of_top_k();
    int token = winner_from(lowest);
    if (row_.top_p >= 1) return token;
    const float enough = row_.top_p * static_cast<float>(mass_from(lowest));
    while (logit(token) != largest_) {
      const unsigned above = key_of(logit(token)) + 1;
      if (static_cast<float>(mass_from(above)) < enough) break;
      token = winner_from(above);
    }
    return token;
  }

  /// Tokens with a lower key than this are not among the k likeliest, or are hopeless.
  [[nodiscard]] constexpr unsigned lowest_key_of_top_k() const {
    if (row_.top_k == 0) return 0;
    const auto wanted = static_cast<Bits>(row_.top_k);
    unsigned low = key_of(largest_ + 2 * kHopelessGap / row_.inverse_temperature);
    unsigned high = key_of(largest_);
    while (low < high) {
      const unsigned middle = high - (high - low) / 2;
      const Bits count =
          sum_over_logits([&](float value) -> Bits { return key_of(value) >= middle ? 1 : 0; });
      if (count == wanted) return middle;
      if (count > wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  [[nodiscard]] constexpr Bits mass_from(unsigned lowest) const {
    return sum_over_logits([&](float value) {
      return key_of(value) >= lowest ? static_cast<Bits>(Team::exp(gap_of(value)) * kLargestMass) : 0;
    });
  }

  /// A bound that spares most tokens their two logarithms. The noise is below -log(uniform), and a number's
  /// bits never exceed its binary logarithm in fixed point.
  static constexpr float noise_at_most(float uniform) {
    constexpr float kLn2 = 0.6931472F;  // NOLINT(*-use-std-numbers): device code has no <numbers>.
    constexpr float kRoundingSlack = 0.01F;
    return (127 - static_cast<float>(__builtin_bit_cast(int, uniform)) * 0x1p-23F) * kLn2 + kRoundingSlack;
  }

  [[nodiscard]] constexpr int winner_from(unsigned lowest) const {
    const float min_gap = row_.log_min_p > kHopelessGap ? row_.log_min_p : kHopelessGap;
    unsigned to_beat = 0;  // The key of a score that some token has.
    return token_in(Team::max(groups(), [&](int group) {
      const Group logits = logits_of(group);
      const Words random =
          philox(row_.seed, {{static_cast<unsigned>(group), static_cast<unsigned>(row_.position), 0, 0}});
      Bits best = 0;
      for (int word = 0; word < kPhiloxWords; ++word) {
        const int token = group * kPhiloxWords + word;
        const float value = logits.at[word];
        const float gap = gap_of(value);
        const float uniform = open_uniform(random.at[word]);
        if (key_of(value) >= lowest && gap >= min_gap && key_of(gap + noise_at_most(uniform)) >= to_beat) {
          const Bits rank = rank_of(gap - Team::log(-Team::log1p(-uniform)), token);
          best = rank > best ? rank : best;
        }
        to_beat = Team::nearby_max(key_in(best) > to_beat ? key_in(best) : to_beat);
      }
      return best;
    }));
  }

  const Params& params_;
  Row row_;
  Index index_;
  const float* raw_;
  const float* adjusted_ = nullptr;
  float largest_ = 0;
};

}  // namespace stretto::abi::sampling
