// Kernels that use the toolkit's headers for grid barriers and for wmma.
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <mma.h>

extern "C" __global__ void rotate(int* x, int rounds, int barriers) {
  auto grid = cooperative_groups::this_grid();
  unsigned own = grid.thread_rank(), other = (own + blockDim.x) % grid.size();
  for (int round = 0; round < rounds; ++round) {
    int value = x[other];
    if (barriers & 1) grid.sync();
    x[own] = value;
    if (barriers & 2) grid.sync();
  }
}

// Each of two warps stages 16 rows of `b`, and multiplies 16 rows of `a` by all of it.
extern "C" __global__ void product(const half* a, const half* b, float* c, int syncs, int pitch) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) half staged[32 * 24];
  int warp = threadIdx.x / 32;
  for (int i = 0; i < 8; ++i) {
    int at = threadIdx.x * 8 + i;
    staged[at / 16 * pitch + at % 16] = b[at];
  }
  if (syncs) __syncthreads();
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 1.0f);
  for (int k = 0; k < 32; k += 16) {
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, row_major> right;
    load_matrix_sync(left, a + warp * 16 * 32 + k, 32);
    load_matrix_sync(right, staged + k * pitch, pitch);
    mma_sync(sum, left, right, sum);
  }
  store_matrix_sync(c + warp * 16 * 16, sum, 16, mem_row_major);
}
