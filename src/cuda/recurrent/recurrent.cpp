// Launches the general path of linear attention.
#include "backend/recurrent.hpp"

#include <algorithm>

#include "cuda/launcher.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

using abi::recurrent::kThreads;

/// In a dry run, says why the last kernel took the place of a tuned one.
void report_reason(const Launcher& launcher, const std::string& reason) {
  if (!launcher.is_dry_run() || reason.empty()) return;
  detail::KernelReport& report = detail::reports_of(launcher.context())->back();
  report.configuration += " (general path: " + reason + ")";
  report.fallback_reason = reason;
}

}  // namespace

void launch(Launcher& launcher, const detail::RecurrentWorkParams& params) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  if (params.count == 0) return;
  std::visit(
      [&]<class Work>(const Work& work) {
        static const KernelSource source =
            source_calling(text("recurrent_", Work::kName).c_str(), "recurrent/general",
                           text("recurrent::ForEach<abi::recurrent::", Work::kName, '>').c_str(),
                           "recurrent::for_each_index", kThreads);
        launcher.launch(source, "a thread for each element",
                        {std::min(ceil_div(params.count, kThreads), kMaxBlocks)},
                        abi::recurrent::ForEach<Work>{work, params.count});
        report_reason(launcher, params.reason);
      },
      params.work);
}

void launch(Launcher& launcher, const detail::GeneralRecurrenceParams& general) {
  constexpr int64_t kTeamsPerSm = 4;
  constexpr int64_t kScratchFloats = int64_t{1} << 28;
  abi::recurrent::TokenLoopParams params = general.loop;
  const int64_t teams = std::min<int64_t>(
      params.items(),
      std::clamp<int64_t>(kScratchFloats / params.team_floats(), 1, kTeamsPerSm * launcher.sm_count()));
  if (teams == 0) return;
  const detail::Buffer scratch = launcher.allocate(DType::Float32, 1, teams * params.team_floats());
  params.teams = static_cast<int>(teams);
  params.scratch = static_cast<float*>(scratch.data);
  static const KernelSource source =
      source_calling("recurrent_token_loop", "recurrent/general", "recurrent::TokenLoopParams",
                     "recurrent::token_loop", kThreads);
  launcher.launch(source, "one token after another, in fp32", {teams}, params);
  report_reason(launcher, general.reason);
}

}  // namespace stretto::cuda
