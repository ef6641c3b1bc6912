// A library that stands in for CUDA's driver and runtime. It only carries calls to Python, where
// tilewright/standins/cuda gives them their meaning.

#pragma once

#include <cstdarg>
#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace standin {

/// An integer or a pointer. No function that is simulated takes anything else, but for a dim3,
/// which is passed as two.
using Word = uint64_t;

/// What nvcc's code tells the runtime before `main`: a fat binary, a kernel or a variable.
struct Registration {
  enum Kind : Word { Binary, Unload, Function, Variable, ManagedVariable } kind;
  Word binary, host, name;
};

/// Keeps it for the next call, so that a program which never uses CUDA starts no simulator.
void remember(const Registration &registration);

Word forward(const char *name, Word first, va_list rest);

/// This library's function of that name, or null.
void *entry(const char *name);

} // namespace standin
