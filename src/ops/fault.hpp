// Faults that only a kernel can see. It writes them to host memory, where the next call finds them.
#pragma once

#include "stretto/context.hpp"

namespace stretto::detail {

/// A bad label is never zero, so it is its own flag.
struct LabelFault {
  float label;
  float vocabulary;
};

/// Where kernels of this context report. On a GPU, all devices and threads share one in pinned memory.
LabelFault* label_fault(const Context& context);

/// Throws and clears what a GPU has reported so far, if anything. Costs one read of host memory otherwise.
void throw_device_fault();

/// The CPU has finished by the time a call returns, so it throws at once.
void throw_cpu_fault();

}  // namespace stretto::detail
