// Launches one of DeepGEMM's kernels as its Python package does, which itself needs cuBLAS and a
// CUDA build of PyTorch. The inputs are small integers, so that every sum is exact.

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>

#if defined(SM90_FP8)
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>
#elif defined(SM90_BF16)
#include <deep_gemm/impls/sm90_bf16_gemm.cuh>
#else
#include <deep_gemm/impls/sm100_bf16_gemm.cuh>
#endif

#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

// Each of the blocks gets several tiles, and each tile wraps the pipeline.
constexpr unsigned M = 512, N = 384, K = 1024, kBlocks = 2, kTile = 128, kStages = 3;
constexpr auto kMajor = cute::UMMA::Major::K;
constexpr auto kType = deep_gemm::GemmType::Normal;

__global__ void copy(int4 *to, const int4 *from, size_t count) {
  for (size_t i = threadIdx.x; i < count; i += blockDim.x)
    to[i] = from[i];
}

// A kernel writes each input, as in a model, so that the dependent launch has something to await.
template <typename T> T *onDevice(const std::vector<T> &values) {
  const size_t count = (values.size() * sizeof(T) + sizeof(int4) - 1) / sizeof(int4);
  int4 *staged, *array;
  cudaMallocHost(&staged, count * sizeof(int4));
  cudaMalloc(&array, count * sizeof(int4));
  memcpy(staged, values.data(), values.size() * sizeof(T));
  copy<<<1, 1024>>>(array, staged, count);
  return reinterpret_cast<T *>(array);
}

template <typename T>
CUtensorMap mapOf(T *array, unsigned rows, unsigned columns, unsigned boxRows,
                  unsigned boxBytes = 128) {
  void *encode;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  const auto type = sizeof(T) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                     : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const cuuint64_t dims[] = {columns, rows}, strides[] = {columns * sizeof(T)};
  const cuuint32_t box[] = {boxBytes / unsigned(sizeof(T)), boxRows}, steps[] = {1, 1};
  CUtensorMap map;
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, type, 2, array, dims, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      boxBytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

template <typename Kernel, typename... Args>
void launch(Kernel kernel, unsigned threads, Args... args) {
  constexpr int kSharedBytes = 160 * 1024;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeClusterDimension},
                                       {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {2, 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {kBlocks, threads, kSharedBytes, nullptr, attributes, 2};
  cudaLaunchKernelEx(&config, kernel, args...);
}

int main() {
  std::mt19937 random;
  auto integers = [&](unsigned count, int least, int most) {
    std::vector<float> values(count);
    for (float &value : values)
      value = least + int(random() % (most - least + 1));
    return values;
  };
  const auto a = integers(M * K, -2, 2), b = integers(N * K, -2, 2);
  __nv_bfloat16 *d;
  cudaMalloc(&d, M * N * sizeof *d);
  const auto mapD = mapOf(d, M, N, kTile);
  int *const noGroups = nullptr;

#if defined(SM90_FP8)
  const auto scalesA = integers(K / 128 * M, 1, 3), scalesB = integers(N / 128 * K / 128, 1, 3);
  auto scale = [&](int m, int n, int k) {
    return scalesA[k / 128 * M + m] * scalesB[n / 128 * (K / 128) + k / 128];
  };
  auto *x = onDevice(std::vector<__nv_fp8_e4m3>(a.begin(), a.end()));
  auto *y = onDevice(std::vector<__nv_fp8_e4m3>(b.begin(), b.end()));
  launch(deep_gemm::sm90_fp8_gemm_1d2d_impl<kMajor, 0, N, K, 1, kTile, kTile, 128, 128, 128, 128,
                                            kStages, 128, 256, 2, false, kBlocks, kType,
                                            deep_gemm::epilogue::transform::EpilogueIdentity>,
         384, onDevice(scalesB), noGroups, M, N, K, mapOf(x, M, K, kTile), mapOf(y, N, K, kTile),
         mapD, mapOf(onDevice(scalesA), K / 128, M, 1, kTile * sizeof(float)));
#else
  auto scale = [](int, int, int) { return 1; };
  auto *x = onDevice(std::vector<__nv_bfloat16>(a.begin(), a.end()));
  auto *y = onDevice(std::vector<__nv_bfloat16>(b.begin(), b.end()));
#if defined(SM90_BF16)
  launch(deep_gemm::sm90_bf16_gemm_impl<kMajor, kMajor, 0, N, K, 1, kTile, kTile, 64, 128, 128, 128,
                                        kStages, 128, 256, 2, false, kBlocks, kType, false,
                                        cutlass::bfloat16_t>,
         384, noGroups, M, N, K, mapOf(x, M, K, kTile), mapOf(y, N, K, kTile), mapD);
#else
  // Each block of a pair loads half of B.
  launch(deep_gemm::sm100_bf16_gemm_impl<kMajor, kMajor, 0, N, K, kTile, kTile, 64, 1, 128, 128,
                                         128, kStages, 128, 128, 2, false, kBlocks, false, kType,
                                         false, cutlass::bfloat16_t, 100>,
         256, noGroups, M, N, K, mapOf(x, M, K, kTile), mapOf(y, N, K, kTile / 2), mapD);
#endif
#endif

  std::vector<__nv_bfloat16> got(M * N);
  cudaMemcpy(got.data(), d, M * N * sizeof *d, cudaMemcpyDeviceToHost);
  unsigned wrong = 0;
  for (unsigned m = 0; m < M; ++m)
    for (unsigned n = 0; n < N; ++n) {
      float sum = 0;
      for (unsigned k = 0; k < K; ++k)
        sum += a[m * K + k] * b[n * K + k] * scale(m, n, k);
      wrong += float(got[m * N + n]) != float(__nv_bfloat16(sum));
    }
  printf("%u of %u elements are wrong\n", wrong, M * N);
  return wrong != 0;
}
