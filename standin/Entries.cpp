// The exported functions.

#include "Standin.h"

#include <cstdio>
#include <cstring>
#include <dlfcn.h>

using standin::Registration;
using standin::Word;

// On Linux a variadic function gets its integers where any other does.
#define FORWARD(name)                                                                              \
  EXPORT Word name(Word first, ...) {                                                              \
    va_list rest;                                                                                  \
    va_start(rest, first);                                                                         \
    Word result = standin::forward(#name, first, rest);                                            \
    va_end(rest);                                                                                  \
    return result;                                                                                 \
  }
#include "Names.inc"

void *standin::entry(const char *name) {
  static void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  return dlsym(self, name);
}

// A fat binary's handle is the address of its wrapper.
EXPORT Word __cudaRegisterFatBinary(Word binary) {
  standin::remember({Registration::Binary, binary, 0, 0});
  return binary;
}

EXPORT void __cudaRegisterFatBinaryEnd(Word) {}

EXPORT void __cudaUnregisterFatBinary(Word binary) {
  standin::remember({Registration::Unload, binary, 0, 0});
}

EXPORT void __cudaRegisterFunction(Word binary, Word host, Word, Word name) {
  standin::remember({Registration::Function, binary, host, name});
}

EXPORT void __cudaRegisterVar(Word binary, Word host, Word, Word name) {
  standin::remember({Registration::Variable, binary, host, name});
}

EXPORT void __cudaRegisterManagedVar(Word binary, Word host, Word, Word name) {
  standin::remember({Registration::ManagedVariable, binary, host, name});
}

namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct Configuration {
  Dim3 grid, block;
  Word sharedBytes, stream;
};

// The arguments of a launch may make launches themselves.
constexpr unsigned kMaxNesting = 16;
thread_local Configuration configurations[kMaxNesting];
thread_local unsigned nesting;

constexpr int kMissingConfiguration = 52, kNotFound = 500;
constexpr int kFirstVersionWithStatus = 12000;

} // namespace

EXPORT unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, Word sharedBytes, Word stream) {
  if (nesting == kMaxNesting) {
    fputs("tilewright check: launches are nested too deeply\n", stderr);
    __builtin_trap();
  }
  configurations[nesting++] = {grid, block, sharedBytes, stream};
  return 0;
}

EXPORT int __cudaPopCallConfiguration(Dim3 *grid, Dim3 *block, Word *sharedBytes, Word *stream) {
  if (!nesting)
    return kMissingConfiguration;
  const Configuration &top = configurations[--nesting];
  *grid = top.grid, *block = top.block, *sharedBytes = top.sharedBytes, *stream = top.stream;
  return 0;
}

EXPORT int cuGetProcAddress_v2(const char *name, void **function, int version, Word, int *status) {
  bool isNewer = !strcmp(name, "cuGetProcAddress") && version >= kFirstVersionWithStatus;
  *function = standin::entry(isNewer ? "cuGetProcAddress_v2" : name);
  if (status)
    *status = !*function;
  return 0;
}

EXPORT int cuGetProcAddress(const char *name, void **function, int version, Word flags) {
  cuGetProcAddress_v2(name, function, version, flags, nullptr);
  return *function ? 0 : kNotFound;
}

#define ENTRY_POINTS(suffix)                                                                       \
  EXPORT int cudaGetDriverEntryPointByVersion##suffix(const char *name, void **function,           \
                                                      int version, Word flags, int *status) {      \
    return cuGetProcAddress_v2(name, function, version, flags, status);                            \
  }                                                                                                \
  EXPORT int cudaGetDriverEntryPoint##suffix(const char *name, void **function, Word flags,        \
                                             int *status) {                                        \
    return cuGetProcAddress_v2(name, function, kFirstVersionWithStatus, flags, status);            \
  }
ENTRY_POINTS()
ENTRY_POINTS(_ptsz)
