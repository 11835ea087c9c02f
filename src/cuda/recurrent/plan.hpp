// Decides whether the chunked kernels can take a recurrence, and writes their sources.
#pragma once

#include <optional>
#include <string>

#include "cuda/launcher.hpp"
#include "kernels/recurrent/abi.hpp"
#include "stretto/recurrent.hpp"

namespace stretto::cuda::recurrent {

/// A kernel that passes its parameter to `function`. At least `resident` of its blocks fit an SM's registers.
KernelSource source_of(const char* name, const char* header, const char* params_type,
                       const std::string& function, int threads, int resident, int shared_bytes);

/// Why the call must take the general path, if it must.
std::optional<std::string> fallback_reason(const Launcher& launcher, const Recurrence& call);

abi::recurrent::Rule rule_of(const Recurrence& call);
abi::recurrent::Decays decays_of(const Recurrence& call);
const char* name_of(abi::recurrent::Rule rule);
const char* name_of(abi::recurrent::Decays decays);
/// Whether a kernel can read the vectors of the call's gate. That holds if it has none.
bool has_readable_gate(const Recurrence& call);
abi::recurrent::DecayGateView gate_of(const Recurrence& call);

/// The segments to cut each sequence into.
int count_segments(const Recurrence& call, int sequences);

struct MainloopPlan {
  abi::recurrent::MainloopConfig config;
  KernelSource source;
  std::string description;
};

/// All plans give the same bits.
const MainloopPlan& plan_mainloop(const Launcher& launcher, const abi::recurrent::ChunkedProblem& problem,
                                  abi::recurrent::Pass pass, bool summarizes, abi::recurrent::Rule rule);

/// The blocks of the prepare kernel that share an SM.
constexpr int resident_in_prepare(abi::recurrent::Rule rule) {
  return rule == abi::recurrent::Rule::Plain ? 4 : 3;
}
const KernelSource& prepare_source(const Recurrence& call);
const KernelSource& chain_source();
const KernelSource& gradients_source(const Recurrence& call);

}  // namespace stretto::cuda::recurrent
