// The names by which kernels written for TileLang reach single Hopper instructions from C++.
#pragma once

namespace tl {

enum class DataType {
  kInt8, kUInt8, kInt32, kFloat8_e4m3, kFloat8_e5m2, kFloat16, kBFloat16, kFloat32, kTensorFloat32
};

union GmmaDescriptor {
  uint64_t desc_ = 0;
  uint32_t reg32_[2];

  GmmaDescriptor() = default;
  GmmaDescriptor(uint64_t bits) : desc_(bits) {}
  operator uint64_t() const { return desc_; }
  // Offsets are in units of 16 bytes, and never carry into the upper word.
  template <class T> GmmaDescriptor operator+(T units) const {
    GmmaDescriptor moved = *this;
    moved.reg32_[0] += uint32_t(units);
    return moved;
  }
};

template <int Swizzle = 0, int Leading = 0, int Stride = 0>
TL_DEVICE void initialize_wgmma_descriptor(GmmaDescriptor &made, const void *start) {
  made.reg32_[0] = (smem_ptr_to_uint(start) >> 4 & 0x3fff) | (Leading & 0x3fff) << 16;
  made.reg32_[1] = (Stride & 0x3fff) | uint32_t(Swizzle) << 30;
}

template <class T> TL_DEVICE void increase_descriptor_offset(GmmaDescriptor &moved, T bytes) {
  moved = moved + (bytes >> 4);
}

#define TILEWRIGHT_ORDER(name, text) \
  TL_DEVICE void name() { asm volatile(text ::: "memory"); }
#define TILEWRIGHT_WAIT(name, text) \
  template <int Pending = 0> TL_DEVICE void name() { asm volatile(text ::"n"(Pending) : "memory"); }

TILEWRIGHT_ORDER(warpgroup_arrive, "wgmma.fence.sync.aligned;")
TILEWRIGHT_ORDER(warpgroup_commit_batch, "wgmma.commit_group.sync.aligned;")
TILEWRIGHT_ORDER(fence_proxy_async, "fence.proxy.async.shared::cta;")
TILEWRIGHT_ORDER(tma_store_arrive, "cp.async.bulk.commit_group;")
TILEWRIGHT_WAIT(warpgroup_wait, "wgmma.wait_group.sync.aligned %0;")
TILEWRIGHT_WAIT(wait_wgmma, "wgmma.wait_group.sync.aligned %0;")
TILEWRIGHT_WAIT(tma_store_wait, "cp.async.bulk.wait_group.read %0;")
#undef TILEWRIGHT_ORDER
#undef TILEWRIGHT_WAIT

template <class Word> TL_DEVICE void warpgroup_fence_operand(Word *words, int count) {
#pragma unroll
  for (int n = 0; n < count; ++n)
    asm volatile("" : "+r"(reinterpret_cast<uint32_t *>(words)[n])::"memory");
}

TL_DEVICE void tma_store_add(const float *shared, float *global, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(__cvta_generic_to_global(global)), "r"(smem_ptr_to_uint(shared)), "r"(bytes)
               : "memory");
}

#define TILEWRIGHT_STMATRIX(name, flip)                                                          \
  TL_DEVICE void name(const void *row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {         \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" flip ".shared.b16 [%0], {%1, %2, %3, %4};"      \
                 ::"r"(smem_ptr_to_uint(row)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");       \
  }

TILEWRIGHT_STMATRIX(ptx_stmatrix_m8n8_x4, "")
TILEWRIGHT_STMATRIX(ptx_stmatrix_m8n8_x4_trans, ".trans")
#undef TILEWRIGHT_STMATRIX

} // namespace tl
