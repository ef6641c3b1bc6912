#include "Driver.h"

#include "Failure.h"

#include <dlfcn.h>

#include <mutex>

namespace tilewright {
namespace {

constexpr int kDriverVersion = 13000;
constexpr int kPortableClusterBlocks = 8;

std::mutex loading;
Resolver chosenResolver;
std::array<std::atomic<Device *>, kMostDevices> devices;

Driver findDriver() {
  Resolver resolve = chosenResolver;
  if (!resolve) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
      throw Failure("there is no NVIDIA driver: ", dlerror());
    resolve = reinterpret_cast<Resolver>(dlsym(library, "cuGetProcAddress_v2"));
  }
  Driver driver{};
#define TILEWRIGHT_RESOLVE(name)                                                                   \
  if (resolve)                                                                                     \
    resolve(#name, reinterpret_cast<void **>(&driver.name), kDriverVersion,                        \
            CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);                                           \
  if (!driver.name)                                                                                \
    throw Failure("the NVIDIA driver is too old for CUDA 13, which needs release 580 or later");
  TILEWRIGHT_DRIVER_FUNCTIONS(TILEWRIGHT_RESOLVE)
#undef TILEWRIGHT_RESOLVE
  return driver;
}

} // namespace

void useDriver(Resolver resolver) {
  chosenResolver = resolver;
  for (auto &device : devices)
    device = nullptr;
}

Device &Device::numbered(int64_t ordinal) {
  if (ordinal < 0 || ordinal >= kMostDevices)
    throw Failure("there is no GPU ", ordinal);
  if (Device *known = devices[ordinal].load(std::memory_order_acquire))
    return *known;
  auto made = std::make_unique<Device>();
  Device &device = *made;
  device.driver = findDriver(), device.ordinal = ordinal;
  TILEWRIGHT_CALL(device, cuInit, 0);
  TILEWRIGHT_CALL(device, cuDeviceGet, &device.handle, ordinal);
  const std::pair<int *, CUdevice_attribute> attributes[] = {
      {&device.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {&device.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {&device.smCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {&device.sharedBytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN}};
  for (auto [field, key] : attributes)
    TILEWRIGHT_CALL(device, cuDeviceGetAttribute, field, key, device.handle);
  char name[256];
  TILEWRIGHT_CALL(device, cuDeviceGetName, name, sizeof name, device.handle);
  device.label = joined("GPU ", ordinal, " (", name, ", sm_", device.major, device.minor, ")");
  Device *other = nullptr;
  return devices[ordinal].compare_exchange_strong(other, &device) ? *made.release() : *other;
}

void Device::fail(CUresult status, std::string_view what, std::string_view subject) const {
  const char *name = nullptr, *text = nullptr;
  driver.cuGetErrorName(status, &name);
  driver.cuGetErrorString(status, &text);
  throw Failure(what, subject, " failed with ", name ? name : "an unknown error", ": ",
                text ? text : "");
}

CUcontext Device::context() {
  CUcontext found = primary.load(std::memory_order_acquire);
  if (!found) {
    TILEWRIGHT_CALL(*this, cuDevicePrimaryCtxRetain, &found, handle);
    primary = found;
  }
  return found;
}

Current::Current(Device &device) {
  CUcontext present;
  TILEWRIGHT_CALL(device, cuCtxGetCurrent, &present);
  if (present != device.context()) {
    TILEWRIGHT_CALL(device, cuCtxPushCurrent, device.context());
    pushed = &device;
  }
}

Current::~Current() {
  CUcontext popped;
  if (pushed)
    pushed->driver.cuCtxPopCurrent(&popped);
}

const Function::Loaded &Function::load(Device &device) {
  if (sharedBytes > device.sharedBytes)
    throw Failure(symbol, " needs ", sharedBytes, " bytes of shared memory, and a block on ",
                  device.label, " can have ", device.sharedBytes);
  std::lock_guard lock(loading);
  auto &[owner, module] = binary->modules[device.ordinal];
  if (owner != &device) {
    TILEWRIGHT_CALL(device, cuModuleLoadData, &module, binary->cubin.data());
    owner = &device;
  }
  CUfunction handle;
  TILEWRIGHT_CALL(device, cuModuleGetFunction, &handle, module, symbol.c_str());
  TILEWRIGHT_CALL(device, cuFuncSetAttribute, handle,
                  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                  streams ? device.sharedBytes : sharedBytes);
  if (cluster > kPortableClusterBlocks)
    TILEWRIGHT_CALL(device, cuFuncSetAttribute, handle,
                    CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  int resident;
  if (cluster > 1) {
    const CUlaunchConfig config{
        unsigned(cluster), 1,       1, unsigned(threads), 1, 1, unsigned(sharedBytes),
        nullptr,           nullptr, 0};
    TILEWRIGHT_CALL(device, cuOccupancyMaxActiveClusters, &resident, handle, &config);
    if (!resident)
      throw Failure(device.label, " cannot hold a cluster of ", symbol, ": ", cluster,
                    " blocks, each of ", threads, " threads and ", sharedBytes,
                    " bytes of shared memory; use smaller clusters or blocks");
  } else {
    TILEWRIGHT_CALL(device, cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, handle, threads,
                    sharedBytes);
    resident *= device.smCount;
  }
  const Loaded *made = new Loaded{&device, handle, resident};
  loaded[device.ordinal].store(made, std::memory_order_release);
  return *made;
}

} // namespace tilewright
