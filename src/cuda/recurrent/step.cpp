// Launches the decoding kernels of linear attention, which run on any card.
#include "backend/recurrent.hpp"
#include "cuda/recurrent/plan.hpp"
#include "kernels/recurrent/step_abi.hpp"
#include "support/arithmetic.hpp"

namespace stretto::cuda {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.

/// Smaller states would leave most threads idle.
constexpr int kMinSize = 32;

/// Whether a state is absent, or each four of its columns are one aligned vector of fp32.
bool has_whole_columns(const abi::View& state) {
  constexpr int kAlignment = 16;
  if (state.data == nullptr && state.column_stride == 0) return true;
  return state.dtype == DType::Float32 && reinterpret_cast<uintptr_t>(state.data) % kAlignment == 0 &&
         state.column_stride == 1 && state.row_stride % 4 == 0 && state.head_stride % 4 == 0 &&
         state.batch_stride % 4 == 0;
}

bool takes_sizes(const Launcher& launcher, int key_size, int value_size) {
  return !launcher.context().force_general_path && std::min(key_size, value_size) >= kMinSize &&
         key_size <= kMaxStepKeySize;
}

}  // namespace

bool launch(Launcher& launcher, const detail::RecurrenceStepParams& step) {
  const StepParams& params = step.token;
  const Sequences& sequences = params.sequences;
  const bool is_whole = has_whole_columns(params.in.initial_state);
  if (!takes_sizes(launcher, params.key_size, params.value_size) || params.value_size % 4 != 0 ||
      sequences.count == 0 || params.rank != 1 || !has_whole_columns(params.final_state) ||
      (!is_whole && params.in.initial_state.dtype != DType::Float32))
    return false;
  const auto source = [](const char* function) {
    constexpr int kResident = 3;
    return recurrent::source_of("step", "step", "StepParams", function, kStepThreads, kResident, 0);
  };
  static const std::array sources = {source("step<false>"), source("step<true>")};
  launcher.launch(sources.at(is_whole ? 1 : 0), "a block for each 64 columns of each state",
                  {params.items() * abi::ceil_div(params.value_size, kStepColumns)}, params);
  return true;
}

bool launch(Launcher& launcher, const detail::StateUpdateParams& params) {
  const UpdateState& call = params.update.work;
  if (!takes_sizes(launcher, call.key_size, call.value_size) || call.key_size % 4 != 0 ||
      call.value_size % abi::kWarpLanes != 0 || params.update.count == 0 || call.a.row_stride != 0 ||
      !has_whole_columns(call.state))
    return false;
  static const KernelSource source =
      source_calling("recurrent_update_state", "recurrent/step",
                     "recurrent::ForEach<abi::recurrent::UpdateState>", "recurrent::update_state", kThreads);
  launcher.launch(source, "a warp for each 32 rows of each state", {ceil_div(params.update.count, kThreads)},
                  params.update);
  return true;
}

}  // namespace stretto::cuda
