// An MMA with A in tensor memory, then one with A in shared memory, on Blackwell.
// Bit N of `faults` puts in one defect. With none, the results are all 32 and all 16.
#include <cstdint>

enum Fault {
  kFewColumns, kSeveralIssuers, kNoCommit, kWrongColumns, kNoProxyFence, kNoAllocationFence,
  kNoStoreFence, kEarlyAfterFence, kOneWarpStores, kFloatOperand, kEarlyFree, kLeak,
};

constexpr uint16_t kOne = 0x3f80, kTwo = 0x4000;  // in bfloat16

struct Shared {
  uint32_t base;
  uint64_t done;
  alignas(128) uint16_t v[16 * 16];
  alignas(128) uint16_t q[128 * 16];
  alignas(128) uint16_t k[128 * 16];
};

__device__ uint32_t address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ uint64_t matrix(const uint16_t* tile) {
  return address(tile) >> 4 | uint64_t{128 >> 4} << 16 | uint64_t{256 >> 4} << 32 | 1ull << 46;
}

__device__ uint32_t product(int m, int n) {
  return 1 << 4 | 1 << 7 | 1 << 10 | n >> 3 << 17 | m >> 4 << 24;
}

__device__ void after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

__device__ void hand_off(bool fenced = true) {
  if (fenced) asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
  __syncthreads();
  if (fenced) after_sync();
}

__device__ void await_products(uint64_t* done, int parity) {
  if (threadIdx.x == 0)
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 :: "r"(address(done)) : "memory");
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
               "@!p bra again; }" :: "r"(address(done)), "r"(parity) : "memory");
}

__device__ float read_cell(uint32_t cell) {
  float value;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;"
               : "=f"(value) : "r"(cell) : "memory");
  return value;
}

__device__ void release(uint32_t base, int columns) {
  if (threadIdx.x < 32)
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;"
                 :: "r"(base), "r"(columns) : "memory");
}

extern "C" __global__ void two_products(float* first, float* second, unsigned faults) {
  extern __shared__ Shared pool[];
  Shared& shared = pool[0];
  auto has = [=](Fault fault) { return faults >> fault & 1; };
  const int tid = threadIdx.x, warp = tid / 32, columns = has(kFewColumns) ? 64 : 256;

  for (int i = tid; i < 16 * 16; i += 128) shared.v[i] = kTwo;
  for (int i = tid; i < 128 * 16; i += 128) shared.q[i] = shared.k[i] = kOne;
  if (!has(kNoProxyFence)) asm volatile("fence.proxy.async;" ::: "memory");
  if (tid == 0) asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(address(&shared.done)));
  if (warp == 0)
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
                 :: "r"(address(&shared.base)), "r"(columns) : "memory");
  hand_off(!has(kNoAllocationFence));
  const uint32_t base = shared.base, own = base + (warp << 21);

  const uint32_t ones = has(kFloatOperand) ? __float_as_uint(1) : kOne << 16 | kOne;
  if (warp == 0 || !has(kOneWarpStores))
    asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %1, %1, %1, %1, %1, %1, %1};"
                 "tcgen05.wait::st.sync.aligned;" :: "r"(own), "r"(ones) : "memory");
  hand_off(!has(kNoStoreFence));

  if (tid == 0)
    asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, 0;"
                 :: "r"(base + 32), "r"(base), "l"(matrix(shared.v)), "r"(product(128, 16)));
  if (has(kEarlyAfterFence)) after_sync();
  if (has(kNoCommit)) __syncthreads(); else await_products(&shared.done, 0);
  if (!has(kEarlyAfterFence)) after_sync();
  first[tid] = read_cell(own + 32);
  hand_off();

  // Versions of nvcc differ on which line of a longer statement they give its instruction.
  const uint64_t q = matrix(shared.q), k = matrix(shared.k);
  const uint32_t d = base + 64, shape = product(128, 128);
  if (has(kSeveralIssuers) ? tid % 32 == 0 : tid == 0)
    asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, 0;" :: "r"(d), "l"(q), "l"(k), "r"(shape));
  if (has(kEarlyFree)) return release(base, columns);
  await_products(&shared.done, !has(kNoCommit));
  after_sync();
  second[tid] = read_cell(own + (has(kWrongColumns) ? 8 : 64));
  hand_off();
  if (!has(kLeak)) release(base, columns);
}
