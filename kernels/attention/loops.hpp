// What each operation of attention's two loops reads and writes, which decides the orders that are legal.
// Host and device code share this file.
#pragma once

#include "kernels/attention/abi.hpp"
#include "kernels/sm90/schedule.hpp"

namespace stretto::abi::attention {

/// An iteration is one block of keys. To open a buffer is to wait until it has been filled.
struct ForwardLoop {
  enum Operation {
    OpenKeys,
    Scores,
    Maxima,
    LowExponentials,
    HighExponentials,
    Round,
    Rescale,
    Output,
    ReleaseKeys,
    ReleaseValues,
    StoreStatistics,
    StoreOutput,
  };

  static constexpr schedule::Loop describe() {
    using schedule::Kind;
    using schedule::Occurs;
    using schedule::set_of;
    enum Buffer { K, V, S, P, O, Softmax, Correction, Factors };
    schedule::Loop loop;
    loop.joins_tiles = true;
    loop.buffers[K] = {"keys"};
    loop.buffers[V] = {"values"};
    loop.buffers[S] = {"scores", 1, true};
    loop.buffers[P] = {"probabilities"};
    loop.buffers[O] = {"output"};
    loop.buffers[Softmax] = {"softmax"};
    loop.buffers[Correction] = {"correction"};
    loop.buffers[Factors] = {"factors", 1, true};
    // The columns are the name, the kind, what it reads, what it writes and its last possible stage.
    auto& at = loop.operations;
    at[OpenKeys] = {"open_keys", Kind::Plain, 0, set_of(K)};
    at[Scores] = {"scores", Kind::Product, set_of(K), set_of(S)};
    at[Maxima] = {"maxima", Kind::Plain, 0, set_of(S, Softmax, Correction)};
    at[LowExponentials] = {"low_exponentials", Kind::Plain, set_of(Correction), set_of(S, Softmax)};
    at[HighExponentials] = {"high_exponentials", Kind::Plain, 0, set_of(S, Softmax)};
    at[Round] = {"round", Kind::Plain, set_of(S), set_of(P)};
    at[Rescale] = {"rescale", Kind::Plain, set_of(Correction), set_of(O), 1, Occurs::ExceptFirst};
    at[Output] = {"output", Kind::Product, set_of(P, O), set_of(O, V), 1};
    at[ReleaseKeys] = {"release_keys", Kind::Release, 0, set_of(K)};
    at[ReleaseValues] = {"release_values", Kind::Release, 0, set_of(V), 1};
    at[StoreStatistics] = {"store_statistics", Kind::Plain, set_of(Softmax),
                           set_of(Factors),    1,           Occurs::OnlyLast};
    at[StoreOutput] = {"store_output", Kind::Plain, set_of(Factors), set_of(O), 1, Occurs::OnlyLast};
    return loop;
  }
};

/// With heads wider than 128, one group cannot hold both dK and dV, so both work on the same 64 keys. The
/// first computes P and keeps dV, and hands its weights to the second, which computes dS and keeps dK.
enum class BackwardRole { Both, Values, Keys };

constexpr BackwardRole role_of(const BackwardConfig& config, int group) {
  if (!config.is_wide()) return BackwardRole::Both;
  return group == 0 ? BackwardRole::Values : BackwardRole::Keys;
}

/// An iteration is one block of queries of one head. A group computes one piece of its dQ, or two.
struct BackwardLoop {
  enum Operation {
    OpenQuery,
    OpenGradOut,
    LoadStatistics,
    Scores,
    GradProbabilities,
    Probabilities,
    PublishWeights,
    TakeWeights,
    GradScores,
    PublishGradScores,
    NoteStep,
    GradValue,
    GradKey,
    OpenGradScores,
    Piece,
    OpenSum,
    WritePiece,
    ReopenGradScores,
    SecondPiece,
    OpenSecondSum,
    WriteSecondPiece,
    ReleaseKeys,
    ReleaseGradOut,
    ReleaseGradScores,
    ReleaseQuery,
  };

  static constexpr schedule::Loop describe(const BackwardConfig& config, int group) {
    using schedule::Kind;
    using schedule::kMaxStages;
    using schedule::set_of;
    constexpr auto kAlways = schedule::Occurs::Always;
    enum Buffer { K, Q, DO, Flags, Finishes, LogSums, S, DP, P, DS, DV, DK, Written, Opened, DQ, DQ2, Sum };
    const BackwardRole role = role_of(config, group);
    schedule::Loop loop;
    loop.may_take_turns = role == BackwardRole::Both;
    loop.buffers[K] = {"keys", kMaxStages};  // All iterations read the same keys.
    loop.buffers[Q] = {"query", min(config.query_stages, 2)};
    loop.buffers[DO] = {"grad_out", min(config.gradient_stages, 2)};
    loop.buffers[Flags] = {"flags"};
    loop.buffers[Finishes] = {"finishes", kMaxStages};
    loop.buffers[LogSums] = {"log_sums", 1, true};
    loop.buffers[S] = {"scores", 1, true};
    loop.buffers[DP] = {"grad_probabilities", 1, true};
    loop.buffers[P] = {"probabilities"};
    loop.buffers[DS] = {"grad_scores"};
    loop.buffers[DV] = {"grad_value"};
    loop.buffers[DK] = {"grad_key"};
    // A group may have written dS to both slots of its ring, but reads only the older one.
    loop.buffers[Written] = {"written_grad_scores", 2};
    loop.buffers[Opened] = {"opened_grad_scores"};
    loop.buffers[DQ] = {"piece", 1, true};
    loop.buffers[DQ2] = {"second_piece", 1, true};
    loop.buffers[Sum] = {"sum"};

    // The columns are the name, the kind, what it reads, what it writes and its last possible stage.
    auto& at = loop.operations;
    at[OpenQuery] = {"open_query", Kind::Plain, 0, set_of(Q, Flags)};
    at[OpenGradOut] = {"open_grad_out", Kind::Plain, 0, set_of(DO)};
    if (role != BackwardRole::Keys) {
      at[LoadStatistics] = {"load_statistics", Kind::Plain, set_of(Q), set_of(LogSums)};
      at[Scores] = {"scores", Kind::Product, set_of(K, Q), set_of(S)};
      at[Probabilities] = {"probabilities", Kind::Plain, set_of(Q, Flags, LogSums), set_of(S, P)};
      at[GradValue] = {"grad_value", Kind::Product, set_of(P, DO, DV), set_of(DV), 1, kAlways, OpenGradOut};
    }
    if (role != BackwardRole::Values) {
      at[GradProbabilities] = {"grad_probabilities", Kind::Product, set_of(DO), set_of(DP)};
      // Unless registers are to spare, this is also where P is rounded.
      at[GradScores] = {"grad_scores", Kind::Plain, set_of(Q, S, DP), set_of(P, DS)};
      at[PublishGradScores] = {"publish_grad_scores", Kind::Plain, set_of(DS, Flags),
                               set_of(Written, Finishes), 1};
      at[GradKey] = {"grad_key", Kind::Product, set_of(DS, Q, DK), set_of(DK), 1, kAlways, OpenQuery};
    }
    if (role == BackwardRole::Values) {
      at[PublishWeights] = {"publish_weights", Kind::Plain, set_of(S), set_of(Written)};
      at[NoteStep] = {"note_step", Kind::Plain, set_of(Flags), set_of(Finishes), 1};
    }
    if (role == BackwardRole::Keys) at[TakeWeights] = {"take_weights", Kind::Plain, 0, set_of(S)};

    const int noting = role == BackwardRole::Values ? NoteStep : PublishGradScores;
    at[OpenGradScores] = {"open_grad_scores", Kind::Plain, set_of(Written), set_of(Opened), 2};
    at[Piece] = {"piece", Kind::Product, set_of(K, Opened), set_of(DQ), 2};
    at[OpenSum] = {"open_sum", Kind::Plain, 0, set_of(Sum), 2};
    at[WritePiece] = {"write_piece", Kind::Plain, set_of(DQ, Finishes), set_of(Sum), 2, kAlways, noting};
    if (group + kBackwardGroups < config.pieces()) {
      at[ReopenGradScores] = {"reopen_grad_scores", Kind::Plain, set_of(Opened), set_of(DQ2), 2};
      at[SecondPiece] = {"second_piece", Kind::Product, set_of(K, Opened), set_of(DQ2), 2};
      at[OpenSecondSum] = {"open_second_sum", Kind::Plain, 0, set_of(Sum), 2};
      at[WriteSecondPiece] = {
          "write_second_piece", Kind::Plain, set_of(DQ2, Finishes), set_of(Sum), 2, kAlways, noting};
    }
    at[ReleaseKeys] = {"release_keys", Kind::Release, 0, set_of(K), 2, schedule::Occurs::OnlyLast};
    at[ReleaseGradOut] = {"release_grad_out", Kind::Release, 0, set_of(DO), 1, kAlways, OpenGradOut};
    at[ReleaseGradScores] = {"release_grad_scores", Kind::Release, 0, set_of(Written, Opened), 2};
    at[ReleaseQuery] = {"release_query", Kind::Release, 0, set_of(Q), 1, kAlways, OpenQuery};
    return loop;
  }
};

}  // namespace stretto::abi::attention
