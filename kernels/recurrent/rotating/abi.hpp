// What the host and the Hopper kernels of stretto::RotatingRecurrence share.
//
// The equations are those of kernels/recurrent/abi.hpp without the delta rule. But each head has queries and
// keys of its own, which would be far larger than all arguments together. So a block makes them in shared
// memory, and does all of one head's work on them there.
#pragma once

#include "kernels/recurrent/abi.hpp"
#include "kernels/recurrent/rotation.hpp"

namespace stretto::abi::recurrent {

/// Only the first panel of the keys turns.
constexpr int kMaxAngles = kPanelSize / 2;
/// Two blocks share an SM, and each computes while the other waits.
constexpr int kRotatingResident = 2;
constexpr int kRotatingSharedBytes = 112 * 1024;

struct alignas(16) RotatingGates {
  float exponent[kChunkTokens];  // G, as a power of two.
  float beta[kChunkTokens];
  float own_beta[kChunkTokens];
  float skip[kChunkTokens];
  float read[kChunkTokens];   // exp(G)
  float write[kChunkTokens];  // Beta times E(last, j).
  float step[kChunkTokens];
  bool is_clamped[kChunkTokens];
};

/// Four words of each thread of a warp group, for each of `kCount`.
template <int kCount>
struct ThreadWords {
  struct alignas(16) Four {
    unsigned at[4];
  };
  Four at[kCount][kWarpGroupThreads];
};

/// A chunk's angles, as fractions of a turn in 16 bits.
using ChunkAngles = ThreadWords<2>;

struct AngleGradients {
  ThreadWords<4> own;          // In fp32.
  float of_later[kMaxAngles];  // The sums over all later chunks.
};

/// One head's dQ and dK, in bf16. A thread's four words are eight channels of a token.
constexpr int kRunsOfPanel = 4;
constexpr int kGradientRuns = kSides * kKeyPanels * kRunsOfPanel;
using HeadGradients = ThreadWords<kGradientRuns>;

/// Scratch memory, with a record for each head of each slot. The forward pass has only the first.
struct RotatingRecords {
  RotatingGates* gates;
  ChunkAngles* angles;
  AngleGradients* grad_angles;
  KeyTile* states;
  HeadSums<1>* sums;
  HeadGradients* gradients;
};

struct RotatingConfig {
  DType rates;  // bf16 or fp32.
  bool is_gated;
};

/// In the backward pass, `out` and the four states are gradients, and the first ones are those of the final
/// states.
struct RotatingParams {
  TensorMap rows[kSides];
  TensorMap value;
  TensorMap gate;
  TensorMap out;
  ChunkedProblem problem;
  RotatingRecords records;
  int angles;
  View rates;  // Their rows are contiguous and aligned.
  View biases[kSides];
  View first_angles;  // These four may be absent. The two matrices are fp32.
  View last_angles;
  View first_state;
  View last_state;
};

struct RotatingGradientParams {
  RotatingParams scan;
  TensorMap grad_value;
  TensorMap grad_gate;
  float* bias_sums[kSides];  // [sequence, warp, head, channel]
};

struct RotatingGateParams {
  ChunkedProblem problem;
  RotatingGates* records;
  Index count;
  View log_decay;
  View steps;
  View divisions;
  View skip;
};

struct FinishGatesParams {
  ChunkedProblem problem;
  RotatingRecords records;
  int angles;
  View rates;
  View grad_rates;    // Like the rates. It may be absent.
  View grad_turning;  // In fp32. See GradDivisions.
  GateViews gradients;
};

struct SumHeadsParams {
  ChunkedProblem problem;
  HeadGradients* of_heads;
  View gradients[kSides];
};

}  // namespace stretto::abi::recurrent
