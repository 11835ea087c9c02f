// The kernels of linear attention. Their arguments have been checked.
#pragma once

#include <cmath>
#include <variant>

#include "backend/launch.hpp"
#include "backend/view.hpp"
#include "kernels/recurrent/convolution.hpp"
#include "kernels/recurrent/running_angle.hpp"
#include "kernels/recurrent/state_update.hpp"
#include "kernels/recurrent/token_loop.hpp"

namespace stretto::detail {

/// Calls a piece of work for each index below `count`.
struct RecurrentWorkParams {
  std::variant<abi::recurrent::CheckBoundaries, abi::recurrent::SumHeads, abi::recurrent::ConvolveToken,
               abi::recurrent::ConvolveState, abi::recurrent::GradInput, abi::recurrent::GradTaps,
               abi::recurrent::SumTaps, abi::recurrent::SumAngles, abi::recurrent::UpdateState>
      work;
  int64_t count;
};

}  // namespace stretto::detail

// The device chooses the token loop's teams, and gives them their scratch memory.
namespace stretto::cuda {
void launch(Launcher& launcher, const detail::RecurrentWorkParams& params);
void launch(Launcher& launcher, abi::recurrent::TokenLoopParams params);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::RecurrentWorkParams& params);
void launch(Host host, abi::recurrent::TokenLoopParams params);
}  // namespace stretto::cpu
