// Takes the place of the CuTe DSL's runtime library. That has a stripped copy of CUDA's runtime
// inside, which nothing can reach. This one passes the calls of the DSL's host code to the
// stand-in.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <mutex>
#include <string>
#include <type_traits>

namespace {

using Word = std::uintptr_t;
using SetError = void (*)(const char *kind, const char *message);
using SetErrorParts = void (*)(const char *kind, const char **parts, int count);

constexpr int invalidConfiguration = 9, notSupported = 801;

template <typename Result = int, typename... Args> Result call(const char *name, Args... args) {
  if (void *function = dlsym(RTLD_DEFAULT, name))
    return reinterpret_cast<Result (*)(Args...)>(function)(args...);
  std::fprintf(stderr, "tilewright check: the stand-in for CUDA has no %s\n", name);
  if constexpr (std::is_pointer_v<Result>)
    return "unknown";
  else
    return notSupported;
}

const char *errorName(int code) { return call<const char *>("cudaGetErrorName", code); }

// The DSL's Python reads the code from this form.
std::string describe(int code) { return "CUDA Error Code: " + std::to_string(code); }

void setRaised(SetErrorParts set, const std::string &message) {
  const char *part = message.c_str();
  set("CUDADialectError", &part, 1);
}

struct Dim3 {
  unsigned x, y, z;
};

} // namespace

#pragma GCC visibility push(default)
extern "C" {

// Each of these takes only integers and pointers, so one signature passes on the arguments of all.
#define FORWARD_AS(ours, theirs)                                                                   \
  int _##ours(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j,      \
              Word k, Word l, Word m, Word n, Word o) {                                            \
    return call(#theirs, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o);                             \
  }
#define FORWARD(name) FORWARD_AS(name, name)

FORWARD(cuDeviceGet)
FORWARD(cuKernelGetAttribute)
FORWARD(cuLibraryGetGlobal)
FORWARD(cuLibraryGetKernel)
FORWARD(cuLibraryLoadData)
FORWARD(cuLibraryUnload)
FORWARD(cuTensorMapEncodeIm2col)
FORWARD(cuTensorMapEncodeIm2colWide)
FORWARD(cuTensorMapEncodeTiled)
FORWARD(cuTensorMapReplaceAddress)
FORWARD(cudaDeviceGetAttribute)
FORWARD(cudaDeviceSynchronize)
FORWARD(cudaEventCreate)
FORWARD(cudaEventDestroy)
FORWARD(cudaEventElapsedTime)
FORWARD(cudaEventRecord)
FORWARD(cudaFree)
FORWARD(cudaFreeAsync)
FORWARD(cudaFreeHost)
FORWARD(cudaFuncSetAttribute)
FORWARD(cudaGetDevice)
FORWARD(cudaGetDeviceCount)
FORWARD(cudaGetDeviceProperties)
FORWARD(cudaKernelSetAttributeForDevice)
FORWARD_AS(cudaLaunchKernelEx, cudaLaunchKernelExC)
FORWARD(cudaLibraryGetGlobal)
FORWARD(cudaLibraryGetKernel)
FORWARD(cudaLibraryLoadData)
FORWARD(cudaLibraryUnload)
FORWARD(cudaMalloc)
FORWARD(cudaMallocAsync)
FORWARD(cudaMallocHost)
FORWARD(cudaMallocManaged)
FORWARD(cudaMemcpy)
FORWARD(cudaMemcpyAsync)
FORWARD(cudaMemset)
FORWARD(cudaMemsetAsync)
FORWARD(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
FORWARD(cudaProfilerStart)
FORWARD(cudaProfilerStop)
FORWARD(cudaSetDevice)
FORWARD(cudaStreamCreate)
FORWARD(cudaStreamDestroy)
FORWARD(cudaStreamSynchronize)
FORWARD(cudaStreamWaitEvent)

int _cudaLaunchKernel(void *kernel, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned x,
                      unsigned y, unsigned z, void **args, std::size_t sharedBytes, void *stream) {
  return call("cudaLaunchKernel", kernel, Dim3{gridX, gridY, gridZ}, Dim3{x, y, z}, args,
              sharedBytes, stream);
}

const char *cuda_dialect_get_error_name(int code) { return errorName(code); }

void cuda_dialect_print_on_error(int code) {
  if (code)
    std::fprintf(stderr, "CUDA error: %s\n", errorName(code));
}

void cuda_dialect_assert_success(int code) {
  cuda_dialect_print_on_error(code);
  if (code)
    std::exit(EXIT_FAILURE);
}

void cuda_dialect_assert_success_on_teardown(int code) { cuda_dialect_print_on_error(code); }

int cuda_dialect_init_library_once(void **library, int (*load)(void **),
                                   int (*loadToDevice)(void **, int), SetError set) {
  static std::recursive_mutex mutex;
  std::lock_guard lock(mutex);
  if (*library)
    return 0;
  void *loaded = nullptr;
  int code = load(&loaded);
  if (!code && loadToDevice)
    code = loadToDevice(&loaded, 0);
  if (code) {
    set("CUDADialectError", describe(code).c_str());
    return -1;
  }
  *library = loaded;
  return 0;
}

// It runs while the process ends, when the stand-in's Python may be gone.
void cuda_dialect_unload_library_once(void **library) { *library = nullptr; }

void CuteDSLRT_TVMFFISetRaisedCudaError(SetErrorParts set, int code) {
  setRaised(set, describe(code));
}

// The host code has found that the device would refuse this shape.
void CuteDSLRT_TVMFFISetRaisedCudaLaunchError(SetErrorParts set, int gridX, int gridY, int gridZ,
                                              int x, int y, int z, int /*threads*/,
                                              std::int64_t sharedBytes) {
  char shape[160];
  std::snprintf(shape, sizeof shape, "\ngrid=(%d,%d,%d) block=(%d,%d,%d) dynamic_smem_bytes=%lld",
                gridX, gridY, gridZ, x, y, z, static_cast<long long>(sharedBytes));
  setRaised(set, describe(invalidConfiguration) + shape);
}

} // extern "C"
#pragma GCC visibility pop
