// What the sampler and the top-k kernel are told about their rows. stretto/sampling.hpp gives the meaning of
// the options.
#pragma once

#include "kernels/common/abi.hpp"

namespace stretto::abi::sampling {

constexpr int kThreads = 1024;
constexpr int kWordBits = 32;
constexpr int kNoToken = -1;
/// The rows of logits are aligned and padded to this many.
constexpr int kGroupTokens = 4;

using Bits = unsigned long long;

struct Adjustment {
  int token;
  float bias;
  float repetition;
  float penalty;
};

struct Row {
  Bits seed;
  int position;
  int token;  // It is kNoToken unless the token is given.
  /// It is zero for a row that takes its likeliest token.
  float inverse_temperature;
  int top_k;
  float top_p;
  float log_min_p;
  int first_adjustment;
  int adjustments;
  int alternatives;
  int first_allowed_word;  // It is negative if every token is allowed.
  float gain;              // For the kernels of the log-probabilities.
};

/// A row-major fp32 matrix.
struct Floats {
  float* data;
  Index pitch;

  [[nodiscard]] constexpr float* row(Index index) const { return data + index * pitch; }
};

struct Params {
  const Row* rows;
  const Adjustment* adjustments;
  const unsigned* allowed;
  int vocabulary;
  /// A logit is `factor * tanh(raw * inverse_cap)`, or `factor * raw` if `inverse_cap` is zero.
  float inverse_cap;
  float factor;
  Floats raw;
  /// Scratch memory of the same shape, for rows with adjustments or forbidden tokens.
  Floats adjusted;

  /// These two are columns. A token is exact in fp32.
  Floats tokens;
  Floats raw_of_tokens;
  /// Each alternative is a pair: its token, and its logit minus the largest.
  Floats alternatives;
};

/// The rows of one block of the top-k kernel.
constexpr int kTopKRows = 4;

/// An fp32 matrix of any layout.
struct Strided {
  const float* data;
  Index row_stride;
  Index column_stride;

  [[nodiscard]] constexpr float at(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
};

struct TopK {
  const int* row_count;
  int k;  // It is at most `vocabulary`.
  int vocabulary;
  int blocks;
  int block_tokens;
  Floats raw;
  /// For each row and block, the largest logit and the first token that has it.
  Strided largest;
  Strided first_largest;
  /// Dense scratch memory of the same shape.
  Bits* candidates;

  /// The results have a row for each of the k places, and a column for each row of `raw`.
  Index* tokens;
  Index tokens_pitch;
  Floats raw_of_tokens;
};

}  // namespace stretto::abi::sampling
