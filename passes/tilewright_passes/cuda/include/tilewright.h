// Comes before the author's source: CUDA's types, TileLang's names for them, and the markers by
// which a call's operands and results are found in the PTX.
#pragma once

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define __builtin_memcpy memcpy
#define __builtin_memset memset
#define TL_DEVICE __device__ __forceinline__
#define TL_DEVICE_NOINLINE __device__ __noinline__

// CUDA's type, with the members by which CUTLASS's gives its bits.
template <class Base> struct tilewright_float16 : Base {
  using Base::Base;
  tilewright_float16() = default;
  tilewright_float16(Base value) : Base(value) {}
  uint16_t raw() const { return this->__x; }
  static tilewright_float16 bitcast(uint16_t bits) { return reinterpret_cast<Base &>(bits); }
};

using half_t = tilewright_float16<__half>;
using bfloat16_t = tilewright_float16<__nv_bfloat16>;
using fp8_e4_t = __nv_fp8_e4m3;
using fp8_e5_t = __nv_fp8_e5m2;
using fp8_e8_t = __nv_fp8_e8m0;
using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;

TL_DEVICE unsigned smem_ptr_to_uint(const void *pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};

#include <tl_templates/cuda/intrin.h>

namespace tilewright {

// A tensor map must stay among the kernel's parameters, so functions take it by reference.
struct Map {
  const CUtensorMap *address;
  operator const CUtensorMap &() const { return *address; }
};

template <class To, class From> TL_DEVICE To bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

#define TILEWRIGHT_MARKERS(Word, size, letter)                                                     \
  template <int N> TL_DEVICE Word input##size() {                                                  \
    Word word;                                                                                     \
    asm("mov.b" #size " %0, tw_in%1;" : "=" letter(word) : "n"(N));                                \
    return word;                                                                                   \
  }                                                                                                \
  template <int N, class T> TL_DEVICE void output##size(T value) {                                 \
    asm volatile("mov.b" #size " tw_out%0, %1;" ::"n"(N), letter(bits<Word>(value)));              \
  }

TILEWRIGHT_MARKERS(unsigned short, 16, "h")
TILEWRIGHT_MARKERS(unsigned int, 32, "r")
TILEWRIGHT_MARKERS(unsigned long long, 64, "l")
#undef TILEWRIGHT_MARKERS

} // namespace tilewright
