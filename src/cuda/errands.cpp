#include "cuda/errands.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

constexpr int64_t kBlocksOnAMultiprocessor = 8;

/// A kernel that hands its one parameter to a function of kernels/experts/.
KernelSource source_of(const char* name, const char* header, const char* type, const char* function,
                       int threads) {
  return {text("stretto_", name),
          text("#include <kernels/experts/", header, ".cuh>\n\nusing namespace stretto;\n\n",
               "extern \"C\" __global__ void __launch_bounds__(", threads, ") stretto_", name,
               "(const __grid_constant__ abi::", type, " job) {\n  device::", function, "(job);\n}\n"),
          threads};
}

template <class Job>
void launch(Launcher& launcher, const KernelSource& source, const char* description, Job job, int64_t items,
            int64_t most_blocks) {
  const Kernel* kernel = launcher.load(source, detail::KernelReport::Kind::Map, description);
  if (kernel == nullptr) return;
  std::array<void*, 1> arguments = {&job};
  kernel->launch(launcher.stream(), std::clamp<int64_t>(ceil_div(items, source.threads), 1, most_blocks), 1,
                 arguments);
}

void carry_out(Launcher& launcher, const abi::Routing& routing) {
  constexpr int kThreads = abi::kRoutingWarps * abi::kWarpLanes;
  static const std::array steps = {
      source_of("count_routes", "routing", "Routing", "RouteSorter::count", kThreads),
      source_of("place_routes", "routing", "Routing", "RouteSorter::place", kThreads)};
  // Even with few routes, the groups' padding is work for several blocks.
  const int64_t items = std::max<int64_t>(routing.routes, int64_t{routing.groups} * abi::kWarpLanes);
  for (const KernelSource& step : steps)
    launch(launcher, step, "a warp for each stretch of routes", routing, items, abi::kMostRoutingBlocks);
}

void carry_out(Launcher& launcher, const abi::Meeting& meeting) {
  static const KernelSource source = source_of("meet", "meeting", "Meeting", "meet", 1);
  launch(launcher, source, "one thread", meeting, 1, 1);
}

void carry_out(Launcher& launcher, const abi::RowMove& move) {
  const auto source_for = [](const char* function) {
    return source_of("move_rows", "move_rows", "RowMove", function, abi::kMapThreads);
  };
  static const std::array<std::pair<int64_t, KernelSource>, 3> by_unit = {
      {{16, source_for("move_rows<uint4>")},
       {4, source_for("move_rows<unsigned>")},
       {2, source_for("move_rows<unsigned short>")}}};
  const auto offsets = static_cast<int64_t>(reinterpret_cast<uintptr_t>(move.local)) | move.local_pitch |
                       move.row_bytes | move.remote.offset | move.remote.pitch;
  for (const auto& [unit, source] : by_unit) {
    if (offsets % unit != 0) continue;
    return launch(launcher, source, "a thread for each piece of a row", move,
                  move.rows * move.row_bytes / unit, kBlocksOnAMultiprocessor * launcher.multiprocessors());
  }
}

void carry_out(Launcher& launcher, const abi::Placement& placement) {
  static const KernelSource source =
      source_of("place_saved", "placement", "Placement", "place", abi::kMapThreads);
  launch(launcher, source, "a thread for each row", placement, placement.pass_rows,
         kBlocksOnAMultiprocessor * launcher.multiprocessors());
}

}  // namespace

void perform(Launcher& launcher, const detail::Errand& errand) {
  std::visit([&](const auto& job) { carry_out(launcher, job); }, errand);
}

}  // namespace stretto::cuda
