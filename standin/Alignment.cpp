// PyTorch aligns a host tensor to 64 bytes and a GPU's to 512. Under the stand-in a host tensor is
// the GPU's, and kernels rely on the larger figure: a tensor map in a workspace needs 128.

#include "Standin.h"

#include <cstddef>
#include <dlfcn.h>

namespace {
constexpr size_t kHostTensorAlignment = 64, kDeviceTensorAlignment = 512;
} // namespace

EXPORT int posix_memalign(void **out, size_t alignment, size_t size) {
  static int (*next)(void **, size_t, size_t);
  if (!next)
    next = reinterpret_cast<decltype(next)>(dlsym(RTLD_NEXT, "posix_memalign"));
  return next(out, alignment == kHostTensorAlignment ? kDeviceTensorAlignment : alignment, size);
}
