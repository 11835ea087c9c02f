// The attention kernels' orders that were written by hand. docs/schedules.md describes the notation.
#pragma once

#include "kernels/sm90/schedule.hpp"

namespace stretto::cuda::attention::tables {

using abi::schedule::Table;

// ---- The orders that were tuned on a GPU.

/// A group starts S for one block and P V for the block before, and runs the softmax under those products and
/// under the other groups'.
constexpr Table kForward = {
    "open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima wait(output) "
    "low_exponentials high_exponentials round rescale store_output@1"};

/// An item's first S does not wait for dO.
constexpr const char* kBackwardPrologue =
    "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
    "wait(grad_probabilities) grad_scores publish_grad_scores";
/// An item's last piece comes before its last dK, so that the next item's keys are loaded under that product.
constexpr const char* kBackwardDrain =
    "open_grad_scores@2 piece@2 wait(piece) release_grad_scores@2 open_sum@2 write_piece@2 "
    "grad_value@1 open_grad_scores@1 piece@1 grad_key@1 wait(grad_value) wait(piece) release_keys@1 "
    "release_grad_out@1 release_grad_scores@1 open_sum@1 write_piece@1 wait(grad_key) release_query@1";

/// One group starts its five products while the other computes P and dS. Without the turns a step takes 8%
/// longer. A piece of dQ needs the dS of both groups, so it lags by one more stage. It is written under the
/// products for dV and dK, which leave half of shared memory's bandwidth free.
constexpr Table kBackwardPieceFirst = {
    "open_grad_scores@2 take_turn piece@2 grad_value@1 grad_key@1 open_sum@2 wait(piece) write_piece@2 "
    "open_query open_grad_out load_statistics wait(grad_value) wait(grad_key) scores grad_probabilities "
    "pass_turn release_grad_out@1 release_query@1 wait(scores) probabilities wait(grad_probabilities) "
    "grad_scores publish_grad_scores",
    kBackwardPrologue, kBackwardDrain};

/// Like kBackwardPieceFirst, but the piece is written under the product for S.
constexpr Table kBackwardPieceLast = {
    "take_turn grad_value@1 grad_key@1 open_grad_scores@2 piece@2 wait(grad_value) wait(grad_key) open_query "
    "scores wait(piece) open_sum@2 write_piece@2 load_statistics open_grad_out grad_probabilities pass_turn "
    "wait(scores) probabilities wait(grad_probabilities) grad_scores publish_grad_scores",
    kBackwardPrologue, kBackwardDrain};

/// With wide heads a second piece waits for the next step, which gives the group's buffer time to empty.
constexpr Table kValues = {
    "open_query scores load_statistics reopen_grad_scores@1 second_piece@1 wait(scores) probabilities "
    "publish_weights release_query open_grad_out grad_value wait(second_piece) open_second_sum@1 "
    "write_second_piece@1 note_step wait(grad_value) open_grad_scores piece wait(piece) open_sum write_piece "
    "release_keys@1"};
constexpr Table kKeysWithOnePiece = {
    "open_grad_out grad_probabilities wait(grad_probabilities) open_query take_weights grad_scores "
    "publish_grad_scores open_grad_scores piece grad_key wait(piece) open_sum write_piece wait(grad_key)"};
constexpr Table kKeysWithTwoPieces = {
    "reopen_grad_scores@1 second_piece@1 open_grad_out grad_probabilities wait(second_piece) "
    "open_second_sum@1 write_second_piece@1 wait(grad_probabilities) open_query take_weights grad_scores "
    "publish_grad_scores open_grad_scores piece grad_key wait(piece) open_sum write_piece wait(grad_key) "
    "release_keys@1"};

// ---- FlashAttention-3's orders.

/// The exponentials run before the wait for P V.
constexpr Table kFa3Forward = {
    "open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima low_exponentials "
    "high_exponentials fence wait(output) round rescale store_output@1"};

/// Iterations do not overlap, and the groups take no turns.
constexpr Table kFa3Backward = {
    "open_query scores load_statistics open_grad_out grad_probabilities wait(scores) probabilities "
    "wait(grad_probabilities) grad_scores publish_grad_scores grad_value open_grad_scores piece "
    "wait(grad_value) grad_key wait(piece) open_sum write_piece wait(grad_key)"};

// ---- The serial orders, which wait for each product as soon as it is issued.

constexpr Table kSerialForward = {
    "store_statistics@1 store_output@1 open_keys scores wait(scores) maxima low_exponentials "
    "high_exponentials round rescale output wait(output)"};
constexpr Table kSerialBackward = {
    "open_query load_statistics scores wait(scores) probabilities open_grad_out grad_probabilities "
    "wait(grad_probabilities) grad_scores publish_grad_scores grad_value wait(grad_value) grad_key "
    "wait(grad_key) open_grad_scores piece wait(piece) open_sum write_piece"};
constexpr Table kSerialValues = {
    "open_query load_statistics scores wait(scores) probabilities publish_weights note_step open_grad_out "
    "grad_value wait(grad_value) open_grad_scores piece wait(piece) open_sum write_piece reopen_grad_scores "
    "second_piece wait(second_piece) open_second_sum write_second_piece"};
constexpr Table kSerialKeysWithOnePiece = {
    "open_grad_out grad_probabilities wait(grad_probabilities) open_query take_weights grad_scores "
    "publish_grad_scores grad_key wait(grad_key) open_grad_scores piece wait(piece) open_sum write_piece"};
constexpr Table kSerialKeysWithTwoPieces = {
    "open_grad_out grad_probabilities wait(grad_probabilities) open_query take_weights grad_scores "
    "publish_grad_scores grad_key wait(grad_key) open_grad_scores piece wait(piece) open_sum write_piece "
    "reopen_grad_scores second_piece wait(second_piece) open_second_sum write_second_piece"};

}  // namespace stretto::cuda::attention::tables
