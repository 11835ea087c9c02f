// Launches the general path of linear attention.
#include "backend/recurrent.hpp"

#include <algorithm>

#include "cuda/launcher.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using abi::recurrent::kThreads;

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
  const std::string& reason = general.reason;
  launcher.launch(source, "one token after another, in fp32 (general path: " + reason + ")", {teams}, params);
  if (launcher.is_dry_run()) detail::reports_of(launcher.context())->back().fallback_reason = reason;
}

}  // namespace stretto::cuda
