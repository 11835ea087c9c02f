// Programmatic dependent launch: from Hopper on, a kernel starts up while the one before it winds down.
#pragma once

#include "kernels/math.cuh"

namespace stretto::device {

/// Every thread calls this before it touches global memory.
/// No kernel releases the next before it ends, because that measured slower than not overlapping at all.
STRETTO_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace stretto::device
