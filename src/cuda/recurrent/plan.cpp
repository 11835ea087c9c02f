#include "cuda/recurrent/plan.hpp"

#include <algorithm>
#include <array>

#include "backend/view.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda::recurrent {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.

constexpr int kMinSize = 32;

MainloopConfig config_for(const Launcher& launcher, const ChunkedProblem& problem, Pass pass, bool summarizes,
                          Rule rule) {
  MainloopConfig config{pass, summarizes, rule, 1, 1};
  // Two warp groups share the loads of Q and K, but each runs faster on an SM of its own.
  if (config.all_panels(problem) <= launcher.sm_count()) return config;
  if (config.state_panels(problem) % 2 == 0) {
    config.groups = 2;
  } else if (problem.group % 2 == 0 && rule != Rule::DeltaByChannel) {
    config.groups = config.heads = 2;
  }
  return config;
}

// The prepare kernel and that of the gradients depend on the same parts of a call.
std::string key_of(const Recurrence& call) {
  std::string key;
  add_to_key(key, rule_of(call), decays_of(call), call.rank);
  return key;
}

std::string run_of(const char* kernel, const Recurrence& call) {
  return text(kernel, "<", name_of(rule_of(call)), ", ", name_of(decays_of(call)), ", ", call.rank, ">::run");
}

}  // namespace

KernelSource source_of(const char* name, const char* header, const char* params_type,
                       const std::string& function, int threads, int resident, int shared_bytes) {
  return {.name = text("stretto_recurrent_", name),
          .text = text("#include <kernels/recurrent/", header, ".cuh>\n\n",
                       "using namespace stretto::device::recurrent;\n\n",
                       "extern \"C\" __global__ void __launch_bounds__(", threads, ", ", resident,
                       ") stretto_recurrent_", name, "(const __grid_constant__ ", params_type,
                       " params) {\n  ", function, "(params);\n}\n"),
          .threads = threads,
          .shared_bytes = shared_bytes,
          .kind = "recurrent"};
}

std::optional<std::string> fallback_reason(const Launcher& launcher, const Recurrence& call) {
  if (launcher.context().force_general_path) return "the general path is forced";
  if (launcher.architecture() != kHopper)
    return text("the GPU is sm_", launcher.architecture(), ", not Hopper");
  if (call.value.dtype != DType::BFloat16) return text("the values are ", call.value.dtype, ", not bfloat16");
  if (call.log_decay.sizes[3] > 1 && !call.is_delta_rule)
    return "each key channel has its own decay, but there is no delta rule";
  if (call.decay_rate &&
      (call.log_decay.sizes[3] == 1 || call.log_decay.dtype != DType::BFloat16 || !has_readable_gate(call)))
    return "the gate must run before the kernels";
  if (kMaxChunkedRank % call.rank != 0 || (call.is_delta_rule && call.rank > 1))
    return text("the rank is ", call.rank, call.is_delta_rule ? ", not 1" : ", not 1, 2, 4 or 8");
  if (const int64_t size = call.key.sizes[3]; size % 8 != 0 || size < kMinSize || size > kKeySize)
    return text("the key size ", size, " is not a multiple of 8 from ", kMinSize, " to ", kKeySize);
  if (const int64_t size = call.value.sizes[3]; size % 8 != 0 || size < kMinSize)
    return text("the value size ", size, " is not a multiple of 8 from ", kMinSize, " on");
  if (call.value.elements() == 0 || (call.cu_seqlens && call.cu_seqlens->sizes[0] == 1))
    return "there are no tokens or no sequences";
  return std::nullopt;
}

Rule rule_of(const Recurrence& call) {
  if (!call.is_delta_rule) return Rule::Plain;
  return call.log_decay.sizes[3] > 1 ? Rule::DeltaByChannel : Rule::Delta;
}

Decays decays_of(const Recurrence& call) {
  if (!call.decay_rate) return Decays::Given;
  return call.lower_bound ? Decays::Bounded : Decays::Softplus;
}

const char* name_of(Rule rule) {
  constexpr std::array kNames = {"Rule::Plain", "Rule::Delta", "Rule::DeltaByChannel"};
  return kNames.at(static_cast<size_t>(rule));
}

const char* name_of(Decays decays) {
  constexpr std::array kNames = {"Decays::Given", "Decays::Softplus", "Decays::Bounded"};
  return kNames.at(static_cast<size_t>(decays));
}

bool has_readable_gate(const Recurrence& call) {
  return std::ranges::all_of(
      std::array{call.decay_rate, call.decay_bias}, [](const std::optional<Tensor>& vector) {
        return !vector ||
               (vector->dtype == DType::Float32 && (vector->strides[0] == 1 || vector->sizes[0] == 1));
      });
}

DecayGateView gate_of(const Recurrence& call) {
  return {static_cast<const float*>(detail::view_of(call.decay_rate).data),
          static_cast<const float*>(detail::view_of(call.decay_bias).data),
          static_cast<float>(call.lower_bound.value_or(0))};
}

int count_segments(const Recurrence& call, int sequences) {
  // The summaries cost about twice the pass that they speed up. The count changes the rounding, so it does
  // not depend on the card.
  constexpr int64_t kMaxPanels = kDefaultSmCount / 4;
  constexpr int64_t kMinSegments = 4;
  constexpr int64_t kMinTokens = int64_t{16} * kChunkTokens;
  const auto& [batch, tokens, heads, value_size] = call.value.sizes;
  const int64_t panels = sequences * heads * ceil_div(value_size, kPanelSize);
  const int64_t segments =
      std::min(2 * int64_t{kDefaultSmCount} / panels, batch * tokens / sequences / kMinTokens);
  return panels <= kMaxPanels && segments >= kMinSegments ? static_cast<int>(segments) : 1;
}

const MainloopPlan& plan_mainloop(const Launcher& launcher, const ChunkedProblem& problem, Pass pass,
                                  bool summarizes, Rule rule) {
  static Memo<MainloopPlan> plans;
  const MainloopConfig config = config_for(launcher, problem, pass, summarizes, rule);
  std::string key;
  add_to_key(key, pass, summarizes, rule, config.groups, config.heads);
  return plans.get(key, [&]() -> MainloopPlan {
    constexpr std::array kNames = {"outputs", "states", "reverse"};
    constexpr std::array kEnumerators = {"Outputs", "States", "Reverse"};
    const auto index = static_cast<size_t>(pass);
    int stages = 4;
    while (config.shared_bytes(stages) > kMaxSharedBytes) --stages;
    const std::string function =
        text("Mainloop<MainloopConfig{Pass::", kEnumerators.at(index), summarizes ? ", true, " : ", false, ",
             name_of(rule), ", ", config.groups, ", ", config.heads, "}, ", stages, ">::run");
    return {config,
            source_of(summarizes ? "summaries" : kNames.at(index), "mainloop", "MainloopParams", function,
                      config.threads(), 1, config.shared_bytes(stages)),
            text("chunks of ", kChunkTokens, " in ", stages, " stages; a block takes ",
                 config.groups / config.heads * kPanelSize, " value channels of ",
                 config.heads > 1 ? "two heads" : "one head")};
  });
}

const KernelSource& prepare_source(const Recurrence& call) {
  static Memo<KernelSource> sources;
  return sources.get(key_of(call), [&] {
    constexpr std::array kBytes = {sizeof(PrepareStorage<Rule::Plain>), sizeof(PrepareStorage<Rule::Delta>),
                                   sizeof(ChannelPrepareStorage)};
    const Rule rule = rule_of(call);
    return source_of("prepare", "prepare", "PrepareParams", run_of("Prepare", call), abi::kWarpGroupThreads,
                     resident_in_prepare(rule), static_cast<int>(kBytes.at(static_cast<size_t>(rule))));
  });
}

const KernelSource& chain_source() {
  static const KernelSource source =
      source_of("chain", "chain", "ChainParams", "chain_segments", kChainThreads, 1, 0);
  return source;
}

const KernelSource& gradients_source(const Recurrence& call) {
  static Memo<KernelSource> sources;
  return sources.get(key_of(call), [&] {
    return source_of("gradients", "gradients", "GradientParams", run_of("Gradients", call), kGradientThreads,
                     1, kGradientSharedBytes);
  });
}

}  // namespace stretto::cuda::recurrent
