// Errors that only a kernel can detect. The kernel writes them to pinned host memory, where the next call
// finds them.
//
// By then the host may have queued an optimizer step. So that step reads `flag_device_fault` on the device,
// and either skips itself or is undone.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "kernels/attention/mod_abi.hpp"
#include "kernels/attention/pages.hpp"
#include "kernels/moe/peer_barrier.hpp"
#include "kernels/moe/routing.hpp"
#include "stretto/run.hpp"

namespace stretto::detail {

/// Where a kernel reports a label or index, or an expert id, that is out of range. All GPUs and threads share
/// one location for each.
abi::RangeFault* index_fault(const Context& context);
abi::RangeFault* expert_fault(const Context& context);
/// Where a bad entry of attention's `cu_seqlens` is reported.
abi::attention::BoundaryFault* boundary_fault(const Context& context);
/// Where an index outside a mod's table, or a bad entry of a BlockMask, is reported.
abi::attention::BadIndex* mod_fault(const Context& context);
/// Where a bad entry of a paged cache's tables is reported. It spoils no gradient, so `flag_device_fault`
/// ignores it.
abi::attention::PageFault* page_fault(const Context& context);

/// Two per-row results, for the bad value and the size, which write to `fault` wherever they are not zero.
std::array<Result, 2> results_for(abi::RangeFault* fault, int64_t rows);

/// A per-row result that reports a temperature that is not positive, wherever it is not zero.
Result temperature_fault(const Context& context, int64_t rows);

/// A per-row result that reports a gradient at padding that was skipped, wherever it is not zero.
Result padding_fault(const Context& context, int64_t rows);

/// Where the peer barrier reports its errors.
abi::PeerFault* peer_fault(const Context& context);

/// Throws and clears any fault that a GPU has reported so far. If there is none, it costs one read of host
/// memory.
void throw_device_fault();

/// Sets what `throw_device_fault` calls before it throws. The GPUs are idle then, and the fault is cleared.
void before_throwing_device_fault(std::function<void()> action);

/// Throws and clears any fault that the CPU back end has just found. Call it after the kernels that check.
void throw_cpu_fault();

/// Whether any kernel that can report a fault has been queued on a GPU.
bool may_have_device_fault();

/// Queues a kernel that sets the 1 x 1 `flag` to one if a fault has been reported but not yet thrown, and
/// otherwise to zero. If the 1 x 1 `elsewhere` is not zero, that is reported as a fault of another rank.
void flag_device_fault(const Context& context, const std::optional<Matrix>& elsewhere, const Matrix& flag);

/// How many peer barrier errors this process has thrown.
int peer_faults_thrown();

}  // namespace stretto::detail
