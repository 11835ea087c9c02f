// The CUDA driver, loaded on first use, and what Stretto knows about each device.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace stretto::cuda {

#define STRETTO_DRIVER_FUNCTIONS(X) \
  X(cuInit)                         \
  X(cuDriverGetVersion)             \
  X(cuGetErrorString)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDeviceGetName)                \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuCtxGetCurrent)                \
  X(cuCtxGetDevice)                 \
  X(cuCtxGetId)                     \
  X(cuCtxPushCurrent)               \
  X(cuCtxPopCurrent)                \
  X(cuCtxSynchronize)               \
  X(cuModuleLoadData)               \
  X(cuModuleGetFunction)            \
  X(cuFuncSetAttribute)             \
  X(cuOccupancyMaxActiveClusters)   \
  X(cuLaunchKernelEx)               \
  X(cuTensorMapEncodeTiled)         \
  X(cuMemAlloc)                     \
  X(cuMemAllocAsync)                \
  X(cuMemAllocManaged)              \
  X(cuMemFree)                      \
  X(cuMemFreeAsync)                 \
  X(cuMemHostAlloc)                 \
  X(cuMemsetD32Async)               \
  X(cuMemcpyDtoHAsync)              \
  X(cuMemcpyHtoDAsync)              \
  X(cuEventCreate)                  \
  X(cuEventDestroy)                 \
  X(cuEventRecord)                  \
  X(cuEventSynchronize)             \
  X(cuStreamCreate)                 \
  X(cuStreamDestroy)                \
  X(cuStreamGetId)                  \
  X(cuStreamSynchronize)            \
  X(cuThreadExchangeStreamCaptureMode)

/// The driver's entry points. cuda.h renames some of them to versioned names by macro, both here and at the
/// call sites.
struct Driver {
#define STRETTO_DRIVER_MEMBER(function) decltype(&::function) function;  // NOLINT(bugprone-macro-parentheses)
  STRETTO_DRIVER_FUNCTIONS(STRETTO_DRIVER_MEMBER)
#undef STRETTO_DRIVER_MEMBER
  decltype(&::cuEventElapsedTime) cuEventElapsedTime;  // Drivers before 12.8 have only its first version.
  /// The first version of cuStreamGetCaptureInfo, which every driver has.
  CUresult (*get_capture_info)(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id);
};

const Driver& driver();

/// Throws unless `status` is success. `action` completes "Stretto could not ...".
void expect(CUresult status, const char* action);

/// The newest CUDA that the driver supports, such as "13.0". It needs no device.
std::string driver_version();

struct DeviceInfo {
  CUcontext primary_context = nullptr;
  uint64_t primary_context_id = 0;
  std::string name;
  int architecture = 0;  // 90 for Hopper.
  int sm_count = 0;
  bool pages_on_demand = false;  // Whether unified memory takes up room only once it is touched.
};

const DeviceInfo& device_info(int index);

/// Makes a device current for its lifetime, and then restores the previous context. If a context of that
/// device is current already, such as a green context, it is kept, because the default stream belongs to it.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  /// Kernels, library handles and memory belong to one context. No two contexts ever have the same id.
  [[nodiscard]] uint64_t context_id() const { return context_id_; }

 private:
  uint64_t context_id_ = 0;
  bool pushed_ = false;
};

void synchronize(int device_index);

/// Zeroed device memory that lasts as long as the current context. It is ready on return, for any stream.
void* allocate_zeroed(size_t bytes);

/// Zeroed host memory that every device can write, for the rest of the process.
void* allocate_pinned(int device_index, size_t bytes);

/// Memory that takes up no room until a kernel writes it, and that spills to the host if the device is full.
/// It is null if the system has no such memory. Freeing it waits for the device.
std::shared_ptr<void> allocate_on_demand(int device_index, size_t bytes);

/// The id of the graph capture that the stream is part of, if any.
std::optional<uint64_t> capture_id(CUstream stream);

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace stretto::cuda
