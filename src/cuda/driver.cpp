#include "cuda/driver.hpp"

#include <cstring>

#include "support/library.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

Driver load_driver() {
  const Library library({"libcuda.so.1"}, "Install NVIDIA's driver, or keep the tensors on the CPU.");
  Driver loaded{};
#define STRETTO_QUOTED(name) #name
#define STRETTO_LOAD(name) loaded.name = library.function<decltype(::name)>({STRETTO_QUOTED(name)});
  STRETTO_DRIVER_FUNCTIONS(STRETTO_LOAD)
#undef STRETTO_LOAD
#undef STRETTO_QUOTED
  loaded.cuEventElapsedTime =
      library.function<decltype(::cuEventElapsedTime)>({"cuEventElapsedTime_v2", "cuEventElapsedTime"});
  return loaded;
}

DeviceInfo query_device(int index) {
  expect(driver().cuInit(0), "start the CUDA driver");
  CUdevice device = 0;
  expect(driver().cuDeviceGet(&device, index), text("find CUDA device ", index).c_str());
  const auto attribute = [device](CUdevice_attribute name) {
    int value = 0;
    expect(driver().cuDeviceGetAttribute(&value, name, device), "query the device");
    return value;
  };
  DeviceInfo info;
  expect(driver().cuDevicePrimaryCtxRetain(&info.context, device), "open the device");
  info.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  return info;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

void expect(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  driver().cuGetErrorString(status, &reason);
  throw std::runtime_error(text("Stretto could not ", action, ": ", reason, " (CUDA error ", status, ")."));
}

std::string driver_version() {
  int version = 0;
  expect(driver().cuDriverGetVersion(&version), "read the driver's version");
  return text(version / 1000, '.', version % 1000 / 10);
}

const DeviceInfo& device_info(int index) {
  static Memo<DeviceInfo> devices;
  return devices.get(std::to_string(index), [index] { return query_device(index); });
}

DeviceScope::DeviceScope(int index) {
  CUcontext wanted = device_info(index).context;
  CUcontext current = nullptr;
  expect(driver().cuCtxGetCurrent(&current), "read the current device");
  pushed_ = current != wanted;
  if (pushed_) expect(driver().cuCtxPushCurrent(wanted), "switch to the device");
}

DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

void synchronize(int device_index) {
  const DeviceScope scope(device_index);
  expect(driver().cuCtxSynchronize(), "wait for the device");
}

void* allocate_pinned(int device_index, size_t bytes) {
  const DeviceScope scope(device_index);
  // Without the relaxed mode, this allocation would end any graph capture that is under way.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().cuThreadExchangeStreamCaptureMode(&mode);
  void* memory = nullptr;
  const CUresult status =
      driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  driver().cuThreadExchangeStreamCaptureMode(&mode);
  expect(status, "allocate pinned memory");
  return std::memset(memory, 0, bytes);
}

}  // namespace stretto::cuda
