// The CUDA driver, loaded on first use, and what Stretto knows about each device.
#pragma once

#include <cuda.h>

#include <string>

namespace stretto::cuda {

#define STRETTO_DRIVER_FUNCTIONS(X) \
  X(cuInit)                         \
  X(cuDriverGetVersion)             \
  X(cuGetErrorString)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuCtxGetCurrent)                \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuCtxSynchronize)               \
  X(cuModuleLoadData)               \
  X(cuModuleGetFunction)            \
  X(cuFuncSetAttribute)             \
  X(cuOccupancyMaxActiveClusters)   \
  X(cuLaunchKernelEx)               \
  X(cuTensorMapEncodeTiled)         \
  X(cuMemAllocAsync)                \
  X(cuMemFreeAsync)                 \
  X(cuMemHostAlloc)                 \
  X(cuMemsetD32Async)               \
  X(cuMemcpyDtoHAsync)              \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventRecord)                  \
  X(cuEventSynchronize)             \
  X(cuStreamIsCapturing)            \
  X(cuStreamSynchronize)            \
  X(cuThreadExchangeStreamCaptureMode)

/// cuda.h turns some of these names into versioned ones, here and where they are called alike.
struct Driver {
#define STRETTO_DRIVER_MEMBER(function) decltype(&::function) function;  // NOLINT(bugprone-macro-parentheses)
  STRETTO_DRIVER_FUNCTIONS(STRETTO_DRIVER_MEMBER)
#undef STRETTO_DRIVER_MEMBER
  decltype(&::cuEventElapsedTime) cuEventElapsedTime;  // Drivers before 12.8 have only its first version.
};

const Driver& driver();

/// Throws unless `status` is success. `action` completes "Stretto could not ...".
void expect(CUresult status, const char* action);

/// The newest CUDA that the driver supports, such as "13.0". It needs no device.
std::string driver_version();

struct DeviceInfo {
  CUcontext context = nullptr;
  int architecture = 0;  // 90 for Hopper.
  int multiprocessors = 0;
};

const DeviceInfo& device_info(int index);

/// Makes a device current for its lifetime, and then restores what was current before.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool pushed_ = false;
};

void synchronize(int device_index);

/// Zeroed host memory that every device can write, for the rest of the process.
void* allocate_pinned(int device_index, size_t bytes);

}  // namespace stretto::cuda
