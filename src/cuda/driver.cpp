#include "cuda/driver.hpp"

#include <array>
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
  loaded.get_capture_info =
      library.function<std::remove_pointer_t<decltype(loaded.get_capture_info)>>({"cuStreamGetCaptureInfo"});
  return loaded;
}

uint64_t id_of(CUcontext context) {
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  expect(driver().cuCtxGetId(context, &id), "identify the context");
  return id;
}

/// While it exists, this thread may allocate and synchronize without invalidating a graph capture in
/// progress.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

bool current_context_is_on(int device_index) {
  CUdevice current = 0;
  CUdevice wanted = 0;
  expect(driver().cuCtxGetDevice(&current), "read the current device");
  expect(driver().cuDeviceGet(&wanted, device_index), "find the device");
  return current == wanted;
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
  expect(driver().cuDevicePrimaryCtxRetain(&info.primary_context, device), "open the device");
  info.primary_context_id = id_of(info.primary_context);
  std::array<char, 256> name{};
  expect(driver().cuDeviceGetName(name.data(), name.size(), device), "query the device");
  info.name = name.data();
  info.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  info.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.pages_on_demand = attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0;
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
  const DeviceInfo& device = device_info(index);
  CUcontext current = nullptr;
  expect(driver().cuCtxGetCurrent(&current), "read the current context");
  context_id_ = device.primary_context_id;
  if (current == device.primary_context) return;
  if (current != nullptr && current_context_is_on(index)) {
    context_id_ = id_of(current);
    return;
  }
  expect(driver().cuCtxPushCurrent(device.primary_context), "switch to the device");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

void synchronize(int device_index) {
  const DeviceScope scope(device_index);
  expect(driver().cuCtxSynchronize(), "wait for the device");
}

void* allocate_zeroed(size_t bytes) {
  const RelaxedCapture relaxed;
  CUdeviceptr memory = 0;
  expect(driver().cuMemAlloc(&memory, bytes), "allocate memory");
  // A new stream is not part of any capture, and does not wait for the caller's work.
  CUstream stream = nullptr;
  expect(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  const std::unique_ptr<CUstream_st, decltype(Driver::cuStreamDestroy)> owner(stream,
                                                                              driver().cuStreamDestroy);
  expect(driver().cuMemsetD32Async(memory, 0, bytes / sizeof(uint32_t), stream), "clear memory");
  expect(driver().cuStreamSynchronize(stream), "clear memory");
  return reinterpret_cast<void*>(memory);  // NOLINT(performance-no-int-to-ptr): the driver's are integers.
}

void* allocate_pinned(int device_index, size_t bytes) {
  // Memory is freed with its context, and only the primary context is sure to last.
  const RelaxedCapture relaxed;
  expect(driver().cuCtxPushCurrent(device_info(device_index).primary_context), "switch to the device");
  void* memory = nullptr;
  const CUresult status =
      driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
  expect(status, "allocate pinned memory");
  return std::memset(memory, 0, bytes);
}

std::shared_ptr<void> allocate_on_demand(int device_index, size_t bytes) {
  const DeviceInfo& device = device_info(device_index);
  if (!device.pages_on_demand) return nullptr;
  const RelaxedCapture relaxed;
  expect(driver().cuCtxPushCurrent(device.primary_context), "switch to the device");
  CUdeviceptr memory = 0;
  const CUresult status = driver().cuMemAllocManaged(&memory, bytes, CU_MEM_ATTACH_GLOBAL);
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
  if (status != CUDA_SUCCESS) return nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  return {reinterpret_cast<void*>(memory), [](void* each) { driver().cuMemFree(address_of(each)); }};
}

std::optional<uint64_t> capture_id(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  expect(driver().get_capture_info(stream, &status, &id), "query the stream");
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? std::nullopt : std::optional(id);
}

}  // namespace stretto::cuda
