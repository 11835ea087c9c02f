// Launches the decoding kernels of linear attention, which run on any card.
#include "backend/recurrent.hpp"
#include "cuda/recurrent/plan.hpp"
#include "kernels/recurrent/step_abi.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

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

const KernelSource& step_source(bool is_whole, Decays decays) {
  static Memo<KernelSource> sources;
  std::string key;
  add_to_key(key, is_whole, decays);
  return sources.get(key, [&] {
    constexpr int kResident = 3;
    return recurrent::source_of("step", "step", "StepParams",
                                text("step<", is_whole, ", ", recurrent::name_of(decays), ">"), kStepThreads,
                                kResident, 0);
  });
}

}  // namespace

bool launch(Launcher& launcher, const detail::RecurrenceStepParams& step) {
  const StepParams params{step.token, recurrent::gate_of(step.call)};
  const Sequences& sequences = params.sequences;
  const bool is_whole = has_whole_columns(params.in.initial_state);
  if (!takes_sizes(launcher, params.key_size, params.value_size) || params.value_size % 4 != 0 ||
      sequences.count == 0 || params.rank != 1 || !recurrent::has_readable_gate(step.call) ||
      !has_whole_columns(params.final_state) ||
      (!is_whole && params.in.initial_state.dtype != DType::Float32))
    return false;
  launcher.launch(step_source(is_whole, recurrent::decays_of(step.call)),
                  "a block for each 64 columns of each state",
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

bool launch(Launcher& launcher, const detail::RotatingStepParams& params) {
  const RotatingStepProblem& step = params.problem;
  if (!takes_sizes(launcher, step.key_size, step.value_size) || step.key_size % 4 != 0 ||
      step.rank > kMaxStepRank || params.batch * step.heads == 0 || !has_whole_columns(step.before.matrix) ||
      !has_whole_columns(step.after.matrix))
    return false;
  constexpr int kResident = 4;
  static const KernelSource source = recurrent::source_of(
      "rotating_step", "rotating/step", "RotatingStepProblem", "rotating_step", kThreads, kResident, 0);
  launcher.launch(source, "a block for each 64 rows of each state",
                  {params.batch * step.heads * abi::ceil_div(step.value_size, kRotatingStepRows)}, step);
  return true;
}

}  // namespace stretto::cuda
