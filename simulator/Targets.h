#pragma once

#include <cstdlib>

// Compiles a function twice, and lets the loader choose. Both give the same results.
#if defined(__x86_64__) && defined(__GLIBC__)
#define ALSO_FOR_AVX2 __attribute__((target_clones("avx2", "default")))
#else
#define ALSO_FOR_AVX2
#endif
