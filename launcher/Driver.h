// The CUDA driver, its devices, and the kernels that are loaded on them.

#pragma once

#include <cuda.h>

#include <array>
#include <atomic>
#include <memory>
#include <string>

namespace tilewright {

#define TILEWRIGHT_DRIVER_FUNCTIONS(X)                                                             \
  X(cuInit)                                                                                        \
  X(cuGetErrorName)                                                                                \
  X(cuGetErrorString)                                                                              \
  X(cuDeviceGet)                                                                                   \
  X(cuDeviceGetName)                                                                               \
  X(cuDeviceGetAttribute)                                                                          \
  X(cuDevicePrimaryCtxRetain)                                                                      \
  X(cuCtxGetCurrent)                                                                               \
  X(cuCtxPushCurrent)                                                                              \
  X(cuCtxPopCurrent)                                                                               \
  X(cuModuleLoadData)                                                                              \
  X(cuModuleGetFunction)                                                                           \
  X(cuFuncSetAttribute)                                                                            \
  X(cuOccupancyMaxActiveClusters)                                                                  \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor)                                                   \
  X(cuTensorMapEncodeTiled)                                                                        \
  X(cuLaunchKernelEx)                                                                              \
  X(cuMemAlloc)                                                                                    \
  X(cuMemsetD8Async)                                                                               \
  X(cuMemPoolCreate)                                                                               \
  X(cuMemPoolSetAttribute)                                                                         \
  X(cuMemAllocFromPoolAsync)                                                                       \
  X(cuMemFreeAsync)                                                                                \
  X(cuStreamCreate)                                                                                \
  X(cuStreamDestroy)                                                                               \
  X(cuStreamSynchronize)                                                                           \
  X(cuStreamGetCaptureInfo)                                                                        \
  X(cuThreadExchangeStreamCaptureMode)

// Each function has the signature that it has in CUDA 13.0.
struct Driver {
#define TILEWRIGHT_MEMBER(name) decltype(&::name) name;
  TILEWRIGHT_DRIVER_FUNCTIONS(TILEWRIGHT_MEMBER)
#undef TILEWRIGHT_MEMBER
};

using Resolver = decltype(&::cuGetProcAddress);

// Forgets all devices, and takes the driver's functions from `resolver`, or for null from libcuda.
void useDriver(Resolver resolver);

constexpr int kMostDevices = 64;

struct Device {
  // It makes no context. A device lives as long as the process.
  static Device &numbered(int64_t ordinal);

  void check(CUresult status, std::string_view what, std::string_view subject = "") const {
    if (status != CUDA_SUCCESS)
      fail(status, what, subject);
  }
  // The primary context, which PyTorch, CuPy and JAX use too.
  CUcontext context();

  Driver driver;
  int ordinal;
  CUdevice handle;
  std::string label;
  int major, minor, smCount;
  int sharedBytes; // The most that one block can have.

private:
  [[noreturn]] void fail(CUresult status, std::string_view what, std::string_view subject) const;
  std::atomic<CUcontext> primary{nullptr};
};

#define TILEWRIGHT_CALL(device, name, ...) (device).check((device).driver.name(__VA_ARGS__), #name)

// Makes a device's context current while it lives.
class Current {
public:
  explicit Current(Device &device);
  Current(const Current &) = delete;
  ~Current();

private:
  Device *pushed = nullptr;
};

// A module is never unloaded, since a CUDA graph may outlive the kernel that it captured.
class Binary {
public:
  explicit Binary(std::string_view cubin) : cubin(cubin) {}

private:
  friend class Function;
  std::string cubin;
  std::array<std::pair<const Device *, CUmodule>, kMostDevices> modules{};
};

class Function {
public:
  struct Loaded {
    const Device *device;
    CUfunction handle;
    int residentClusters; // How many of its clusters the device holds at once.
  };

  // With `streams`, a launch may ask for more shared memory than the kernel uses.
  Function(std::shared_ptr<Binary> binary, std::string_view symbol, int threads, int sharedBytes,
           int cluster, bool streams)
      : symbol(symbol), threads(threads), sharedBytes(sharedBytes), cluster(cluster),
        streams(streams), binary(std::move(binary)) {}

  // The device's context must be current.
  const Loaded &on(Device &device) {
    const Loaded *found = loaded[device.ordinal].load(std::memory_order_acquire);
    return found && found->device == &device ? *found : load(device);
  }

  const std::string symbol;
  const int threads, sharedBytes, cluster;

private:
  const Loaded &load(Device &device);

  const bool streams;
  const std::shared_ptr<Binary> binary;
  std::array<std::atomic<const Loaded *>, kMostDevices> loaded{};
};

} // namespace tilewright
