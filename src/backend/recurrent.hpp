// The kernels of linear attention. Their arguments have been checked.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <variant>

#include "backend/launch.hpp"
#include "backend/view.hpp"
#include "kernels/recurrent/rotating_step.hpp"
#include "kernels/recurrent/rotation_gradients.hpp"
#include "kernels/recurrent/short_convolution_abi.hpp"
#include "kernels/recurrent/state_update.hpp"
#include "kernels/recurrent/token_loop.hpp"
#include "kernels/recurrent/trapezoid.hpp"
#include "stretto/recurrent.hpp"

namespace stretto::detail {

/// Calls a piece of work for each index below `count`.
struct RecurrentWorkParams {
  std::variant<abi::recurrent::CheckBoundaries, abi::recurrent::CountRows, abi::recurrent::SumHeads,
               abi::recurrent::ConvolveToken, abi::recurrent::ConvolveState, abi::recurrent::GradInput,
               abi::recurrent::GradTaps, abi::recurrent::SumTaps, abi::recurrent::SumTurns,
               abi::recurrent::ScanChunks, abi::recurrent::Turn, abi::recurrent::GradAngles,
               abi::recurrent::GradRates, abi::recurrent::GradSteps, abi::recurrent::GradRows,
               abi::recurrent::GradBias, abi::recurrent::ZeroOutside, abi::recurrent::DivideSteps,
               abi::recurrent::GradDivisions, abi::recurrent::GateOutputs, abi::recurrent::UpdateState,
               abi::recurrent::TurnToken, abi::recurrent::StepMatrix>
      work;
  int64_t count;
  /// Why a tuned kernel does not do this work, if there is one that could.
  std::string reason = {};  // NOLINT(*-member-init)
};

// The decoding kernels. Their `launch` returns whether it took the call.
struct RecurrenceStepParams {
  Recurrence call;
  abi::recurrent::TokenLoopParams token;  // Each sequence has one, and they are not packed.
};

struct StateUpdateParams {
  abi::recurrent::ForEach<abi::recurrent::UpdateState> update;
};

struct RotatingStepParams {
  abi::recurrent::RotatingStepProblem problem;
  int64_t batch;
};

/// The tuned gated norm. Its `launch` returns whether it took the call.
struct HeadNormParams {
  GatedNorm call;
  Matrix y;  // In the backward pass, its gradient.
  bool is_backward;
  GatedNormGradients gradients;
};

// The chunked kernels. Their `launch` either runs them, or returns why the token loop must run instead.
struct ChunkedForwardParams {
  Recurrence call;
  abi::recurrent::Sequences sequences;
  RecurrenceOutputs outputs;
};

struct ChunkedBackwardParams {
  Recurrence call;
  abi::recurrent::Sequences sequences;
  RecurrenceUpstream upstream;
  RecurrenceGradients gradients;
};

/// Its `launch` runs nothing, and returns whether the chunked kernels would take the call.
struct ChunkedQuestion {
  Recurrence call;
};

// Mamba-3's own kernels. Their `launch` returns whether it took the call.
struct RotatingForwardParams {
  RotatingRecurrence call;
  abi::recurrent::Sequences sequences;
  RotatingRecurrenceOutputs outputs;
};

struct RotatingBackwardParams {
  RotatingRecurrence call;
  RotatingRecurrenceUpstream upstream;
  RotatingRecurrenceGradients gradients;
  /// The kernels fill its three fp32 inputs, in place of the gradients of the steps and their divisions.
  abi::recurrent::GradDivisions divisions;
};

/// The tuned convolution. Its `launch` either runs it, or returns why the general path must run instead.
struct ShortConvolution {
  abi::recurrent::ShortConvolutionParams params;
  bool is_backward;
  bool has_state;
  /// If the weight or the bias needs a gradient. The device gives it its partial sums.
  std::optional<abi::recurrent::SumTaps> sum_taps;
};

/// The device chooses the token loop's teams, and gives them their scratch memory.
struct GeneralRecurrenceParams {
  abi::recurrent::TokenLoopParams loop;
  std::string reason;
};

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::RecurrentWorkParams& params);
bool launch(Launcher& launcher, const detail::RecurrenceStepParams& step);
bool launch(Launcher& launcher, const detail::StateUpdateParams& params);
std::optional<std::string> launch(Launcher& launcher, const detail::ChunkedForwardParams& params);
std::optional<std::string> launch(Launcher& launcher, const detail::ChunkedBackwardParams& params);
bool launch(Launcher& launcher, const detail::RotatingStepParams& params);
bool launch(Launcher& launcher, const detail::HeadNormParams& params);
bool launch(Launcher& launcher, const detail::ChunkedQuestion& question);
bool launch(Launcher& launcher, const detail::RotatingForwardParams& params);
bool launch(Launcher& launcher, const detail::RotatingBackwardParams& params);
std::optional<std::string> launch(Launcher& launcher, const detail::ShortConvolution& call);
void launch(Launcher& launcher, const detail::GeneralRecurrenceParams& general);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::RecurrentWorkParams& params);
bool launch(Host host, const detail::RecurrenceStepParams& step);
bool launch(Host host, const detail::StateUpdateParams& params);
std::optional<std::string> launch(Host host, const detail::ChunkedForwardParams& params);
std::optional<std::string> launch(Host host, const detail::ChunkedBackwardParams& params);
bool launch(Host host, const detail::RotatingStepParams& params);
bool launch(Host host, const detail::HeadNormParams& params);
bool launch(Host host, const detail::ChunkedQuestion& question);
bool launch(Host host, const detail::RotatingForwardParams& params);
bool launch(Host host, const detail::RotatingBackwardParams& params);
std::optional<std::string> launch(Host host, const detail::ShortConvolution& call);
void launch(Host host, const detail::GeneralRecurrenceParams& general);
}  // namespace stretto::cpu
