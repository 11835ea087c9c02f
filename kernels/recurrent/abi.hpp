// What the host and the chunked Hopper kernels of stretto::Recurrence share.
//
// In a chunk, Q, K, V and O have a row for each token, S is the state before it, and G is the running sum of
// the log decays. With E(i, j) = exp(G(i) - G(j)), and with the norms and the scale folded into Q and K:
//
//     P = (Q Kᵀ ∘ E) diag(beta) for j <= i     N = (K Kᵀ ∘ E) diag(beta) for j < i
//     T = inverse(I + N)                       M = P T
//     R = V - exp(G) K S                       Z = T R
//     O = exp(G) Q S + M R                     S' = exp(G(last)) S + Kᵀ diag(beta E(last, j)) Z
//
// Z has each token's residual. Without the delta rule, Z and R are V, and M is P. With a decay for each key
// channel, exp(G) and E(last, j) are applied to copies of Q and K, and E to each term of their products.
//
// At a rank above one, each row counts as a token here. Only a token's first row decays, and in P all its
// rows see each other, with the own beta.
//
// A few long sequences would leave most SMs idle, so each is then cut into segments. A segment maps its first
// state S to A S + B. Its summary [B | A] is the last state of a run from [0 | I] on the values [V | 0].
#pragma once

#include "kernels/recurrent/decay_gate_abi.hpp"
#include "kernels/recurrent/sequences.hpp"
#include "kernels/sm90/abi.hpp"

namespace stretto::abi::recurrent {

/// A panel has 64 rows of 64 values in 16 bits, under the 128-byte swizzle.
constexpr int kPanelSize = 64;
/// Narrower keys are padded with zeros.
constexpr int kKeySize = 128;
constexpr int kKeyPanels = kKeySize / kPanelSize;
constexpr int kGroupWarps = kWarpGroupThreads / kWarpLanes;

/// The rows of a token must lie in one block of 8 x 8.
constexpr int kMaxChunkedRank = 8;

/// The length of the axis of tokens in a pack's tensor maps. Every sequence ends where that axis does.
constexpr int kPackedRows = 1 << 30;

enum class Rule {
  Plain,           // Mamba
  Delta,           // Gated DeltaNet
  DeltaByChannel,  // Kimi Delta Attention
};

template <int kPanels = 1>
struct Tile {
  char bytes[kPanels * kPanelSize * kSwizzleBytes];
};
using Panel = Tile<>;
/// A chunk's queries or keys, or the transpose of 64 columns of a state.
using KeyTile = Tile<kKeyPanels>;

/// M or T, in blocks of 16 x 16 under the 32-byte swizzle. Each column of blocks begins at the diagonal. In
/// shared memory the matrix takes a panel, and the columns begin with their zeros.
struct LowerBlocks {
  static constexpr int kSide = 4;
  static constexpr int kBlockBytes = sizeof(Panel) / kSide / kSide;

  static constexpr int offset_of(int row, int column) {
    return (row + column * (2 * kSide - 1 - column) / 2) * kBlockBytes;
  }

  char bytes[kSide * (kSide + 1) / 2 * kBlockBytes];
};

/// What the mainloop multiplies each token's products by.
struct alignas(16) Factors {
  float query[kChunkTokens];  // For reading the state with the query.
  float key[kChunkTokens];    // For reading it with the key. It is negative.
  float write[kChunkTokens];  // For adding to it.
  float decay;                // Of the whole chunk.
};

// With a decay for each channel, the factors and the gates have none, and these two records have it instead.
struct alignas(16) ChannelDecays {
  float at[kKeySize];  // Of the whole chunk.
};

struct DecayedKeys {
  KeyTile keys;          // Times exp(G).
  KeyTile written_keys;  // Times E(last, j).
  KeyTile queries;       // Times exp(G).
};

struct alignas(16) Gates {
  float exponent[kChunkTokens];  // G, as a power of two.
  float beta[kChunkTokens];
  float own_beta[kChunkTokens];
  float query_norm[kChunkTokens];  // These two are reciprocals, and are one if the call does not normalise.
  float key_norm[kChunkTokens];
  bool is_clamped[kChunkTokens];
};

/// Scratch memory, with a record for each head of each slot. A pointer is null if no pass needs it.
struct Records {
  Factors* factors;
  Gates* gates;
  LowerBlocks* mixing;   // M
  LowerBlocks* inverse;  // T
  ChannelDecays* channel_decays;
  DecayedKeys* decayed_keys;
  // These two have a tile for each panel of the values.
  KeyTile* states;       // S
  KeyTile* grad_states;  // The gradient of S'.
};

struct ChunkedProblem {
  Sequences sequences;
  int heads;
  int group;  // The heads that share a query and a key.
  int key_size;
  int value_size;
  bool normalizes;
  float scale;
  int segments;  // Of each sequence.

  [[nodiscard]] constexpr int key_heads() const { return heads / group; }
  [[nodiscard]] constexpr int value_panels() const { return ceil_div(value_size, kPanelSize); }

  [[nodiscard]] constexpr Index record(Index slot, int head) const { return slot * heads + head; }
};

/// The numbers that each head has for each token, or their gradients.
struct GateViews {
  View log_decay;
  View beta;
  View own_beta;
  View skip;
};

/// An item of the prepare kernel is a chunk and up to this many heads of one group.
constexpr int prepared_heads(Rule rule) { return rule == Rule::DeltaByChannel ? 1 : 4; }

/// Divides numbers below 2 to the 31 by a multiplication.
struct Divisor {
  unsigned value;
  unsigned multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    int shift = 0;
    while ((Index{1} << shift) < value) ++shift;
    const Index multiplier = (((Index{1} << shift) - value) << 32) / value + 1;
    return {static_cast<unsigned>(value), static_cast<unsigned>(multiplier), shift};
  }
  /// Replaces `number` by the quotient, and returns the remainder.
  constexpr int take_from(unsigned& number) const {
    const unsigned whole = number;
    number = (static_cast<unsigned>(Index{whole} * multiplier >> 32) + whole) >> shift;
    return static_cast<int>(whole - number * value);
  }
};

struct PrepareParams {
  TensorMap query;
  TensorMap key;
  ChunkedProblem problem;
  GateViews gates;
  DecayGateView gate;
  Records records;
  unsigned items;
  // The items of a group, the groups, and the chunks of a member of the batch.
  Divisor parts;
  Divisor key_heads;
  Divisor chunks;
};

/// What the prepare kernel multiplies one head's scores by.
struct alignas(16) ScoreFactors {
  float exponent[kChunkTokens];  // G, as a power of two.
  float weights[kChunkTokens];   // Beta times the key's norm.
  float own_weights[kChunkTokens];
  float skips[kChunkTokens];
  /// The weights, decayed up to the last token before each warp's own, and zero from there on.
  float earlier[kGroupWarps][kChunkTokens - kChunkTokens / kGroupWarps];
};

template <Rule kRule>
struct PrepareStorage {
  Panel operands[2 * kKeyPanels];  // Q and K.
  /// For the inverse, and for M and T on their way out.
  Panel workspace[kRule == Rule::Plain ? 1 : 4];
  ScoreFactors heads[prepared_heads(kRule)];
  float squares[2][kChunkTokens];  // Each query's and each key's product with itself.
  float own_scores[kChunkTokens];
  unsigned long long barrier;

  constexpr void write_sums(int token, float query_square, float key_square, float own_score) {
    squares[0][token] = query_square;
    squares[1][token] = key_square;
    own_scores[token] = own_score;
  }
};

struct ChannelPrepareStorage {
  PrepareStorage<Rule::DeltaByChannel> common;
  alignas(16) float totals[kGroupWarps][kKeySize];  // Each warp's share of G.
  /// In pairs of bf16, the square roots of the decays from one warp's keys to another's readers. The decays
  /// themselves could underflow where they matter.
  unsigned moves[kGroupWarps][kGroupWarps][kKeySize / 2];
};

enum class Pass {
  Outputs,  // The forward pass.
  States,   // The same, but it stores each chunk's S and Z instead of O.
  Reverse,  // From the last chunk to the first. It stores dV, and the gradient of each S'.
};

struct MainloopConfig {
  Pass pass;
  bool summarizes;  // It then stores only the last state. The pass is not `Outputs`.
  Rule rule;
  int groups;  // The warp groups with a state, each of which takes one panel of the values.
  int heads;   // The heads that those panels belong to.

  [[nodiscard]] constexpr int threads() const { return (1 + groups) * kWarpGroupThreads; }
  [[nodiscard]] constexpr bool reads_queries() const { return pass != Pass::States; }
  [[nodiscard]] constexpr bool stores_states() const { return pass != Pass::Outputs && !summarizes; }
  [[nodiscard]] constexpr bool stores_rows() const {
    return (pass != Pass::States || rule != Rule::Plain) && !summarizes;
  }
  [[nodiscard]] constexpr bool is_by_channel() const { return rule == Rule::DeltaByChannel; }

  [[nodiscard]] constexpr int state_panels(const ChunkedProblem& problem) const {
    return problem.value_panels() + (summarizes ? kKeyPanels : 0);
  }
  [[nodiscard]] constexpr Index all_panels(const ChunkedProblem& problem) const {
    return Index{problem.sequences.count} * problem.segments * problem.heads * state_panels(problem);
  }

  // A stage begins with K and Q, or with DecayedKeys. The values, M and T follow. These count panels.
  [[nodiscard]] constexpr int written_keys_at() const { return is_by_channel() ? kKeyPanels : 0; }
  [[nodiscard]] constexpr int query_at() const { return written_keys_at() + kKeyPanels; }
  [[nodiscard]] constexpr int values_at() const { return query_at() + (reads_queries() ? kKeyPanels : 0); }
  [[nodiscard]] constexpr int mixing_at() const { return values_at() + groups; }
  [[nodiscard]] constexpr int inverse_at() const { return mixing_at() + (reads_queries() ? heads : 0); }
  [[nodiscard]] constexpr int stage_panels() const {
    return inverse_at() + (rule != Rule::Plain ? heads : 0);
  }
  [[nodiscard]] constexpr int staging_panels() const { return stores_states() ? groups * kKeyPanels : 0; }

  [[nodiscard]] constexpr int vector_bytes() const {
    return heads * int{sizeof(Factors)} + (is_by_channel() ? int{sizeof(ChannelDecays)} : 0);
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return stage_panels() * int{sizeof(Panel)} + vector_bytes();
  }
  [[nodiscard]] constexpr int loaded_bytes() const {
    return stage_bytes() - (stage_panels() - mixing_at()) * int{sizeof(Panel) - sizeof(LowerBlocks)};
  }
  [[nodiscard]] constexpr int shared_bytes(int stages) const {
    constexpr int kBarrierBytes = 16;
    return staging_panels() * int{sizeof(Panel)} + stages * (stage_bytes() + kBarrierBytes);
  }
};

/// In the reverse pass, `value`, `out` and the two states are dO, dV and the states' gradients.
struct MainloopParams {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  TensorMap out;
  ChunkedProblem problem;
  Records records;
  View first_state;  // These two are fp32, have a state for each segment, and may be absent.
  View last_state;
};

constexpr int kChainThreads = 4 * kKeySize;
/// Each block reads all of every A, so narrower ones would be bound by L2.
constexpr int kChainColumns = 16;

/// All four tensors are fp32 states.
struct ChainParams {
  ChunkedProblem problem;
  bool is_reverse;
  View summaries;    // Their columns are contiguous, and kKeySize apart.
  View starts;       // For each segment.
  View first_state;  // These two are for each sequence, and may be absent.
  View last_state;
};

/// Each entry is the derivative of the loss by a factor on some paths through a chunk.
template <int kReaders>
struct alignas(16) HeadSums {
  /// Reading the state with the queries, or with the keys.
  struct Reader {
    float from_state[kChunkTokens];   // The paths from S to a token.
    float from_tokens[kChunkTokens];  // Those from earlier tokens to it.
    /// Those from a token to each warp's later ones, without its beta and its key's norm.
    float to_tokens[kGroupWarps][kChunkTokens];
  };

  Reader readers[kReaders];
  float to_state[kChunkTokens];  // From a token to S', without its beta.
  float own_beta[kChunkTokens];
  float skip[kChunkTokens];
  float past_chunk[kGroupWarps];  // From S to S', without the decay.
};

struct GradientParams {
  TensorMap query;
  TensorMap key;
  TensorMap residual;
  TensorMap grad_out;
  TensorMap grad_value;
  TensorMap grad_query;
  TensorMap grad_key;
  TensorMap raw_decay;  // These two are used only with a gate.
  TensorMap grad_raw_decay;
  ChunkedProblem problem;
  int slots;
  /// One for each group. With a decay for each channel, each head is an item and has its own dQ and dK.
  int items_of_slot;
  View log_decay;  // In fp32, or before a gate in bf16. It is read only with a decay for each channel.
  DecayGateView gate;
  float* rate_sums;  // These two are [slot, head, channel].
  float* bias_sums;
  Records records;
  GateViews gradients;
  bool has_own_beta;
};

constexpr int kGradientThreads = 3 * kWarpGroupThreads;
constexpr int kGradientSharedBytes = 226 * 1024;

/// The columns that a thread of the copy takes.
constexpr int kCopiedColumns = 8;

/// Copies a tensor of four dimensions into another dtype or layout. An absent source is zero.
struct CopyParams {
  View from;
  View to;
  int sizes[3];  // Of all but the first axis.
  int parts;     // So many adjacent entries along the source's third axis are summed.
  Index runs;    // Of kCopiedColumns.
};

/// Clears the tokens that lie outside all sequences of a pack.
struct ClearOutsideParams {
  struct Target {
    View view;
    int heads;
    int columns;
  };
  static constexpr int kTargets = 7;

  Sequences sequences;
  Target targets[kTargets];
};

}  // namespace stretto::abi::recurrent
