// Finds a chunk's angles, and turns its queries and keys by them, in one warp group.
//
// A thread takes 16 adjacent channels of each panel, in the two rows that it has in an accumulator, and
// treats them as its pairs of columns. That permutes the channels of a panel. Products do not notice, as the
// queries, the keys and the state all have the same order.
#pragma once

#include "kernels/common/view.cuh"
#include "kernels/recurrent/products.cuh"
#include "kernels/recurrent/rotating/abi.hpp"
#include "kernels/recurrent/transfers.cuh"
#include "kernels/recurrent/wide_products.cuh"

namespace stretto::device::recurrent {

constexpr int kPanelPairs = Operand<>::kPairs;
constexpr int kOwnAngles = kPanelPairs / 2;

STRETTO_DEVICE int lane_in_row() { return lane_index() % 4; }
STRETTO_DEVICE int first_own_angle() { return kOwnAngles * lane_in_row(); }
/// The angle of the columns that `sum_over_columns` gives a lane.
STRETTO_DEVICE int summed_angle() { return first_own_angle() + Fragment::lane_row(); }

/// A value for each angle of each warp.
struct alignas(16) WarpAngles {
  float at[kGroupWarps][kMaxAngles];

  /// The sum over the warps from `first` to before `end`, for the angle with the lane's index.
  STRETTO_DEVICE float sum(int first = 0, int end = kGroupWarps) const {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kGroupWarps; ++warp)
      total += select(warp >= first && warp < end, at[warp][lane_index()], 0.0F);
    return total;
  }
};

/// A value for each of a thread's pairs in the first panel.
struct Angles {
  float at[kPanelPairs];

  /// Replaces each by its sum with those of the warp's later tokens.
  STRETTO_DEVICE void add_later_tokens() {
#pragma unroll
    for (int distance = 4; distance < abi::kWarpLanes; distance *= 2) {
#pragma unroll
      for (float& own : at) {
        const float later = __shfl_down_sync(kAllLanes, own, distance);
        if (lane_index() + distance < abi::kWarpLanes) own += later;
      }
    }
#pragma unroll
    for (int pair = 0; pair < kPanelPairs; pair += 2)
      at[pair] += __shfl_sync(kAllLanes, at[pair + 1], lane_in_row());
  }

  /// Each must be a sum over the earlier tokens, or else over the later ones. It shares those over all.
  template <bool kFromEarlier>
  STRETTO_DEVICE void share_totals(WarpAngles& totals) const {
    if (Fragment::lane_row() != (kFromEarlier ? 7 : 0)) return;
    const float* own = at + (kFromEarlier ? 1 : 0);
    auto* to = reinterpret_cast<float4*>(totals.at[warp_in_group()] + first_own_angle());
    to[0] = {own[0], own[2], own[4], own[6]};
    to[1] = {own[8], own[10], own[12], own[14]};
  }

  /// Each lane brings the term for the angle with its index.
  STRETTO_DEVICE void add_from_lanes(float term) {
#pragma unroll
    for (int angle = 0; angle < kOwnAngles; ++angle) {
      const float own = __shfl_sync(kAllLanes, term, first_own_angle() + angle);
      at[2 * angle] += own;
      at[2 * angle + 1] += own;
    }
  }

  /// The cosine and the sine.
  STRETTO_DEVICE float2 direction(int pair) const { return {__cosf(at[pair]), __sinf(at[pair])}; }
};

STRETTO_DEVICE float2 turned(float2 pair, float2 direction) {
  return {pair.x * direction.x - pair.y * direction.y, pair.y * direction.x + pair.x * direction.y};
}

/// The derivative by an angle that turns `pair`, given the pair's gradient.
STRETTO_DEVICE float cross(float2 pair, float2 gradient) { return pair.x * gradient.y - pair.y * gradient.x; }

/// A thread's rates in one chunk: `kAngles` adjacent ones of each of `kTokens` tokens, with their steps.
/// Nothing waits for their loads until they are used.
template <DType kDType, int kTokens, int kAngles>
class Rates {
 public:
  /// A chunk without tokens gives zeros.
  template <class Params>
  STRETTO_DEVICE void load(const Params& params, const Chunk& chunk, int head, abi::Index record) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const Vector* from = address(params.rates, chunk, head, token);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) rows_[token][i] = load_if(exists(params, chunk, token), from + i);
      steps_[token] =
          load_if(chunk.tokens() > 0, params.records.gates[record].step + first_token() + token * kApart);
    }
  }

  /// The hyperbolic tangent of a rate.
  STRETTO_DEVICE float bounded(int token, int angle) const {
    const auto* words = reinterpret_cast<const unsigned*>(rows_[token]);
    float rate;
    if constexpr (kDType == DType::Float32) {
      rate = __uint_as_float(words[angle]);
    } else {
      rate = angle % 2 == 0 ? unpack<kDType>(words[angle / 2]).x : unpack<kDType>(words[angle / 2]).y;
    }
    return 1 - 2 * FastMath::reciprocal(1 + power_of_two(2 * kLog2E * rate));
  }
  STRETTO_DEVICE float full_turn(int token) const { return kPi * steps_[token]; }

  static STRETTO_DEVICE void store(const Angles& values, const abi::View& view,
                                   const FinishGatesParams& params, const Chunk& chunk, int head) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto word = [&](int i) {
        if constexpr (kDType == DType::Float32) {
          return __float_as_uint(values.at[2 * i + half]);
        } else {
          return pack<kDType>(values.at[4 * i + half], values.at[4 * i + 2 + half]);
        }
      };
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        store_if(view.data != nullptr && exists(params, chunk, half), address(view, chunk, head, half) + i,
                 {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)});
      }
    }
  }

 private:
  static constexpr int kBytes = kAngles * size_of(kDType);
  using Vector = cute::conditional_t<(kBytes < 16), uint2, uint4>;
  static constexpr int kVectors = kBytes / sizeof(Vector);
  static constexpr int kApart = kBlock / kTokens;

  // Two tokens are the thread's rows of an accumulator, and four are its rows of a right operand.
  static STRETTO_DEVICE int first_token() {
    return kTokens == 2 ? row_of(0) : kBlock * warp_in_group() + lane_in_row();
  }
  static STRETTO_DEVICE int first_angle() {
    return kAngles * (kTokens == 2 ? lane_in_row() : Fragment::lane_row());
  }
  template <class Params>
  static STRETTO_DEVICE bool exists(const Params& params, const Chunk& chunk, int token) {
    return first_token() + token * kApart < chunk.tokens() && first_angle() < params.angles;
  }
  static STRETTO_DEVICE Vector* address(const abi::View& view, const Chunk& chunk, int head, int token) {
    const abi::Index first = view.offset(chunk.span.batch, chunk.first + first_token(), head) + first_angle();
    return reinterpret_cast<Vector*>(static_cast<char*>(view.data) +
                                     (first + token * kApart * view.head_stride) * size_of(kDType));
  }

  Vector rows_[kTokens][kVectors];
  float steps_[kTokens];
};

template <DType kDType>
using RatesOfPairs = Rates<kDType, 2, kOwnAngles>;
template <DType kDType>
using RatesToSum = Rates<kDType, 4, 4>;

/// How far each token has turned since the warp's first one began. The tensor cores multiply the turns by a
/// triangle of ones, in two parts that together have 21 bits.
template <DType kDType>
STRETTO_DEVICE Angles sum_turns(const RatesToSum<kDType>& rates) {
  const auto one_if = [](bool condition) { return __float_as_uint(condition ? 1.0F : 0.0F); };
  const unsigned near = one_if(lane_in_row() <= Fragment::lane_row());
  const unsigned far = one_if(lane_in_row() + 4 <= Fragment::lane_row());
  const uint4 triangle[2] = {{near, one_if(true), far, one_if(true)}, {0, near, 0, far}};
  Angles angles;
#pragma unroll
  for (int angle = 0; angle < 4; ++angle) {
    float turns[4];
#pragma unroll
    for (int token = 0; token < 4; ++token)
      turns[token] = rates.full_turn(token) * rates.bounded(token, angle);
    float2 sums[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto part = [&](int token) { return part_of(turns[token], i >= 2); };
      add_wide_product(sums[0], sums[1], triangle[i % 2], part(i % 2 * 2), part(i % 2 * 2 + 1));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      angles.at[2 * angle + half] = sums[half].x;
      angles.at[2 * (angle + 4) + half] = sums[half].y;
    }
  }
  return angles;
}

/// The thread's own four words.
template <int kCount>
STRETTO_DEVICE uint4* own_words(ThreadWords<kCount>& words, int index) {
  return reinterpret_cast<uint4*>(words.at[index]) + threadIdx.x;
}

/// A thread's share of ChunkAngles. A word has one angle of both its rows.
class ShortAngles {
 public:
  static STRETTO_DEVICE void store(const Angles& angles, ChunkAngles& record) {
    const auto word = [&](int i) {
      return __byte_perm(__float2int_rn(angles.at[2 * i] * (1 / kUnit)),
                         __float2int_rn(angles.at[2 * i + 1] * (1 / kUnit)), 0x5410);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i)
      __stwb(own_words(record, i),
             make_uint4(word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)));
  }
  STRETTO_DEVICE void load(bool exists, ChunkAngles& record) {
#pragma unroll
    for (int i = 0; i < 2; ++i) words_[i] = load_if(exists, own_words(record, i));
  }

  /// The cosine and the sine. A `sign` of -1 turns back.
  STRETTO_DEVICE float2 direction(int pair, float sign = 1) const {
    // As the low bits of a power of two, an integer needs no conversion. The two signs use different powers,
    // or the compiler would keep each one in a register of its own.
    const float power = sign > 0 ? 0x1p23F : 0x1p22F;
    const unsigned word = reinterpret_cast<const unsigned*>(words_)[pair / 2];
    const float raised =
        __uint_as_float(__byte_perm(word, __float_as_uint(power), pair % 2 == 0 ? 0x7610 : 0x7632));
    const float unit = sign * kUnit * (0x1p23F / power);
    const float angle = fmaf(raised, unit, -power * unit);
    return {__cosf(angle), __sinf(angle)};
  }

 private:
  static constexpr float kUnit = 2 * kPi / (1 << 16);

  uint4 words_[2];
};

/// A head's biases, in an order that gives the lanes of a row different banks.
struct Biases {
  float4 at[kSides][kKeyPanels][kOwnAngles / 2][4];

  /// Each thread of the warp group loads one channel.
  STRETTO_DEVICE void load(const RotatingParams& params, int head) {
    const int channel = static_cast<int>(threadIdx.x);
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const abi::View& view = params.biases[side];
      float4& four = at[side][channel / kPanelSize][channel / 4 % 4][channel / 16 % 4];
      (&four.x)[channel % 4] =
          PendingElement(view, view.offset(head, 0, channel), channel < params.problem.key_size).value();
    }
  }
};

/// Adds the biases to the warp's rows of the sides from `kFirstSide` on, and turns them. `panels` has those
/// sides one after the other.
template <int kFirstSide, class AnyAngles>
STRETTO_DEVICE void turn_rows(Panel* panels, const Biases& biases, const AnyAngles& angles) {
  float2 directions[kPanelPairs];
#pragma unroll
  for (int pair = 0; pair < kPanelPairs; ++pair) directions[pair] = angles.direction(pair);
#pragma unroll
  for (int index = 0; index < (kSides - kFirstSide) * kKeyPanels; ++index) {
    const int panel = index % kKeyPanels;
    uint4 rows[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* row =
          reinterpret_cast<const uint4*>(panels[index].bytes + row_of(i / 2) * abi::kSwizzleBytes);
      rows[i / 2][i % 2] = row[(2 * lane_in_row() + i % 2) ^ Fragment::lane_row()];
    }
    __syncwarp();
    Operand<>::of([&](int pair) {
      const int angle = pair / 2;
      const float4 bias = biases.at[kFirstSide + index / kKeyPanels][panel][angle / 2][lane_in_row()];
      const float2 biased = plus(unpack<kBFloat16>(reinterpret_cast<const unsigned*>(rows[pair % 2])[angle]),
                                 angle % 2 == 0 ? float2{bias.x, bias.y} : float2{bias.z, bias.w});
      return panel == 0 ? turned(biased, directions[pair]) : biased;
    }).store(panels + index);
  }
}

/// E for a pair of a Triangle. It is zero in the earlier blocks that do not count.
STRETTO_DEVICE float2 decays_in_triangle(const RotatingGates& gates, int pair, bool is_own) {
  const float own =
      select(is_own || pair / 4 < warp_in_group(), gates.exponent[row_of(pair)], identity<Combine::Max>());
  return power_of_two(
      minus({own, own}, at_columns(gates.exponent + (is_own ? kBlock * warp_in_group() : 0), pair)));
}

/// Stores the warp's rows of a lower triangle, given the functions for the pairs of its two parts. The
/// earlier blocks that do not count must be zero.
template <class Earlier, class Own>
STRETTO_DEVICE void store_triangle(Panel* panel, Earlier earlier, Own own) {
  Operand<>::of([&](int pair) {
    return pair < Triangle::kEarlierPairs ? earlier(pair) : float2{};
  }).store(panel);
  Block::of(own).store(panel, warp_in_group(), warp_in_group());
}

/// One head of one sequence, which is a block's work.
class OwnHead {
 public:
  STRETTO_DEVICE explicit OwnHead(const RotatingParams& params)
      : params_(params),
        sequence_(static_cast<int>(blockIdx.x / params.problem.heads)),
        head_(static_cast<int>(blockIdx.x % params.problem.heads)),
        span_(params.problem.sequences.span(sequence_)),
        first_slot_(static_cast<int>(params.problem.sequences.first_slot(sequence_))),
        chunks_(__shfl_sync(kAllLanes, abi::ceil_div(span_.end - span_.first, kChunkTokens), 0)) {}

 protected:
  /// It has no tokens if the sequence has no such chunk.
  STRETTO_DEVICE Chunk chunk_at(int index) const {
    return {span_, index >= 0 && index < chunks_ ? span_.first + index * kChunkTokens : span_.end};
  }
  STRETTO_DEVICE ChunkRows rows_at(int index) const { return {params_.problem.sequences, chunk_at(index)}; }
  STRETTO_DEVICE abi::Index record_at(int index) const {
    return params_.problem.record(first_slot_ + index, head_);
  }
  STRETTO_DEVICE void load_keys(int side, int index, Panel* to, Barrier& full) const {
    rows_at(index).load_keys(params_.rows[side], head_ / params_.problem.group, to, full);
  }

  /// Loads the first state, and returns the first angle with the lane's index.
  STRETTO_DEVICE float begin() {
    state_.clear();
    for_each_in(params_.first_state, [](float& own, const float& in_memory) { own = in_memory; });
    const abi::View& view = params_.first_angles;
    return PendingElement(view, view.offset(sequence_, head_, lane_index()), lane_index() < params_.angles)
        .value();
  }
  STRETTO_DEVICE void end(float angle) {
    for_each_in(params_.last_state, [](float own, float& in_memory) { in_memory = own; });
    const abi::View& view = params_.last_angles;
    if (view.data != nullptr && threadIdx.x < params_.angles)
      store_element(view, view.offset(sequence_, head_, lane_index()), angle);
  }

  /// Returns the state as it was.
  STRETTO_DEVICE Operand<kKeySize> round_and_decay(const RotatingGates& gates) {
    const auto rounded = Operand<kKeySize>::rounded(state_);
    const float decay = gates.read[kChunkTokens - 1];
    state_.assign([&](int pair) { return times(state_[pair], decay); });
    state_.fence();
    return rounded;
  }

  const RotatingParams& params_;
  int sequence_;
  int head_;
  Span span_;
  int first_slot_;
  int chunks_;
  Accumulator<kKeySize> state_;  // Its rows are the value channels. In the backward pass it is a gradient.

 private:
  /// Calls `visit(own, in_memory)` for each element that the thread's state and the tensor both have.
  template <class Visit>
  STRETTO_DEVICE void for_each_in(const abi::View& view, Visit visit) {
    if (view.data == nullptr) return;
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      const int channel = panel * kPanelSize + 2 * first_own_angle();
      float* next = static_cast<float*>(view.data) + view.offset(sequence_, head_, channel, row_of(0));
#pragma unroll
      for (int i = 0; i < 2 * kOwnAngles; ++i, next += view.row_stride) {
        asm volatile("" : "+l"(next));  // Otherwise each address is multiplied out.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (channel + i < params_.problem.key_size && row_of(half) < params_.problem.value_size)
            visit(state_.at[2 * (panel * kPanelPairs + i / 2 * 2 + half) + i % 2],
                  next[8 * half * view.column_stride]);
        }
      }
    }
  }
};

}  // namespace stretto::device::recurrent
