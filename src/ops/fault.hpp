// Faults that only a kernel can see. It writes them to host memory, where the next call finds them.
#pragma once

#include <array>

#include "kernels/experts/meeting.hpp"
#include "stretto/run.hpp"

namespace stretto::detail {

/// Where a program's two per-row results report a label or index that is out of range: the index, which
/// is then never zero, and the size of the range. On a GPU all devices and threads share one place.
std::array<Result, 2> index_fault(const Context& context, int64_t rows);

/// Where a meeting of ranks reports what went wrong.
abi::PeerFault* peer_fault(const Context& context);

/// Throws and clears what a GPU has reported so far, if anything. Costs one read of host memory otherwise.
void throw_device_fault();

/// The CPU has finished by the time a call returns, so it throws at once.
void throw_cpu_fault();

}  // namespace stretto::detail
