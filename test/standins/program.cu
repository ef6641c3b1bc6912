// `program right` uses much of the runtime and fails if a result is wrong. `program faults` makes
// one mistake of each kind.

#include <cooperative_groups.h>
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

#define EXPECT(condition)                                                                          \
  if (!(condition))                                                                                \
  printf("line %d: expected %s\n", __LINE__, #condition), exit(1)
#define OK(call) EXPECT((call) == 0)

__constant__ int step;
__device__ int total = 100;
__managed__ int visits = 5;

struct Pair {
  char tag;
  const int *in;
  int *out;
};

namespace demo {
template <int Scale> __global__ void add(Pair pair) {
  pair.out[threadIdx.x] = Scale * pair.in[threadIdx.x] + step;
}
} // namespace demo

__global__ void count() { atomicAdd(&total, 1), atomicAdd(&visits, 2); }
__global__ void hello(int n) { printf("hello %d\n", n); }
extern "C" __global__ void fill(int *out, int value) { out[threadIdx.x] = value; }
extern "C" __global__ void accumulate(int *out) { out[threadIdx.x] += 1; }

__global__ void swapInCluster(int *out) {
  extern __shared__ int mine[];
  auto cluster = cooperative_groups::this_cluster();
  mine[0] = blockIdx.x;
  cluster.sync();
  out[blockIdx.x] = *cluster.map_shared_rank(mine, cluster.block_rank() ^ 1);
  cluster.sync();
}

__global__ void rotate(int *data) {
  int value = data[(blockIdx.x + 1) % gridDim.x];
  cooperative_groups::this_grid().sync();
  data[blockIdx.x] = value;
}

extern "C" __global__ void follow(int *data, bool waits) {
  if (waits)
    cudaGridDependencySynchronize();
  data[32 + threadIdx.x] = data[threadIdx.x];
}

__global__ void storeTile(const __grid_constant__ CUtensorMap map) {
  __shared__ alignas(128) int tile[8];
  for (int i = 0; i < 8; ++i)
    tile[i] = 40 + i;
  asm volatile(
      "fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
      " [%0, {4, 1}], [%1]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::"l"(&map),
      "r"((unsigned)__cvta_generic_to_shared(tile))
      : "memory");
}

static int at(const int *device) {
  int value;
  OK(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDeviceToHost));
  return value;
}

static void launchDependent(int *data, bool waits) {
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {1, 32, 0, nullptr, &early, 1};
  cudaLaunchKernelEx(&config, follow, data, waits);
}

static void askAboutTheCard() {
  cudaDeviceProp card;
  OK(cudaGetDeviceProperties(&card, 0));
  EXPECT(card.major == 9 && card.multiProcessorCount == 4 && card.maxGridSize[2] == 65535);
  EXPECT(card.sharedMemPerBlockOptin == 227 << 10 && card.maxThreadsPerMultiProcessor == 2048);
  EXPECT(card.reservedSharedMemPerBlock == 1024 && card.clusterLaunch && !card.ipcEventSupported);
  EXPECT(cudaSetDevice(1) == cudaErrorInvalidDevice);
  std::thread([] { OK(cudaGetLastError()); }).join();
  EXPECT(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorInvalidDevice"));
  cudaFuncAttributes kernel;
  OK(cudaFuncGetAttributes(&kernel, storeTile));
  EXPECT(kernel.sharedSizeBytes == 32 && kernel.ptxVersion == 90);
  int blocks;
  OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, count, 256, 40 << 10));
  EXPECT(blocks == 5);
}

static void useEachMemory() {
  int host[32], *device, *managed, *pinned, *pooled, three = 3;
  for (int i = 0; i < 32; ++i)
    host[i] = i;
  OK(cudaMalloc(&device, sizeof host) || cudaMallocManaged(&managed, sizeof host));
  OK(cudaMallocHost(&pinned, sizeof host) || cudaMallocAsync(&pooled, sizeof host, 0));
  OK(cudaMemcpy(device, host, sizeof host, cudaMemcpyHostToDevice));
  OK(cudaMemcpyToSymbol(step, &three, sizeof three));
  demo::add<2><<<1, 32>>>({0, device, managed});
  OK(cudaDeviceSynchronize());
  EXPECT(managed[31] == 65);
  managed[31] = 0;
  OK(cudaHostRegister(host, sizeof host, 0));
  demo::add<1><<<1, 32>>>({0, managed, pinned});
  demo::add<1><<<1, 32>>>({0, pinned, pooled});
  demo::add<1><<<1, 32>>>({0, pooled, host});
  OK(cudaDeviceSynchronize() || cudaHostUnregister(host));
  EXPECT(pinned[31] == 3 && host[31] == 9 && host[1] == 14);
  cudaPointerAttributes where;
  OK(cudaPointerGetAttributes(&where, managed + 3));
  EXPECT(where.type == cudaMemoryTypeManaged);
  OK(cudaFree(device) || cudaFree(managed) || cudaFreeHost(pinned) || cudaFreeAsync(pooled, 0));

  count<<<2, 3>>>();
  OK(cudaDeviceSynchronize());
  visits += 1000;
  count<<<1, 1>>>();
  OK(cudaGetSymbolAddress((void **)&device, total));
  EXPECT(at(device) == 107 && visits == 1019);
}

static void storeThroughAMap() {
  int *rows, got[3][8];
  size_t pitch;
  OK(cudaMallocPitch(&rows, &pitch, 32, 3) || cudaMemset2D(rows, pitch, 0xFF, 32, 3));
  decltype(&cuTensorMapEncodeTiled) encode;
  OK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode, 12000, 0));
  const cuuint64_t dims[] = {8, 3}, strides[] = {pitch};
  const cuuint32_t box[] = {4, 2}, steps[] = {1, 1};
  CUtensorMap map;
  OK(encode(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, rows, dims, strides, box, steps, {}, {}, {},
            {}));
  storeTile<<<1, 1>>>(map);
  OK(cudaMemcpy2D(got, 32, rows, pitch, 32, 3, cudaMemcpyDefault));
  EXPECT(got[1][3] == -1 && got[1][4] == 40 && got[2][7] == 47);
}

static void launchEachWay() {
  int *data, calls = 0;
  OK(cudaMalloc(&data, 256));
  cudaLaunchAttribute pairs = {cudaLaunchAttributeClusterDimension};
  pairs.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config = {4, 1, 64 << 10, nullptr, &pairs, 1};
  OK(cudaFuncSetAttribute(swapInCluster, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10));
  OK(cudaLaunchKernelEx(&config, swapInCluster, data));
  void *args[] = {&data};
  OK(cudaLaunchCooperativeKernel(rotate, 4, 1, args));
  EXPECT(at(data) == 0 && at(data + 1) == 3 && at(data + 3) == 1);

  fill<<<1, 32>>>(data, 7);
  launchDependent(data, true);
  OK(cudaDeviceSynchronize());
  launchDependent(data, false);

  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  OK(cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  accumulate<<<1, 32, 0, stream>>>(data + 32);
  OK(cudaLaunchHostFunc(stream, [](void *calls) { ++*(int *)calls; }, &calls));
  OK(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&ready, graph));
  EXPECT(at(data + 32) == 7);
  OK(cudaGraphLaunch(ready, stream) || cudaGraphLaunch(ready, stream));
  OK(cudaStreamSynchronize(stream));
  EXPECT(at(data + 63) == 9 && calls == 2);
}

static void makeMistakes() {
  int *data, *copy, *freed, host[64];
  OK(cudaMalloc(&data, 256) || cudaMalloc(&copy, 128) || cudaMalloc(&freed, 128));
  OK(cudaFree(freed));
  fill<<<1, 32>>>(freed, 0);
  EXPECT(cudaDeviceSynchronize() == cudaErrorLaunchFailure);
  fill<<<1, 32>>>(data, 0);
  launchDependent(data, false);
  demo::add<1><<<1, 33>>>({0, data, copy});
  OK(cudaMalloc(&data, 128) || cudaMemset(data, 0, 124));
  OK(cudaMalloc(&copy, 128) || cudaMemcpy(copy, data, 128, cudaMemcpyDeviceToDevice));
  accumulate<<<1, 32>>>(copy);
  count<<<1, 1, 64 << 10>>>();
  count<<<1, 2048>>>();
  cudaFree(freed);
  cudaMemcpy(host, data, 256, cudaMemcpyDeviceToHost);
  cudaMemcpy(host, data, 4, cudaMemcpyHostToDevice);
  cudaIpcMemHandle_t handle;
  EXPECT(cudaIpcGetMemHandle(&handle, data) == cudaErrorNotSupported);
}

extern "C" int fillFromPython(int *out) {
  fill<<<1, 32>>>(out, 11);
  return cudaDeviceSynchronize();
}

int main(int, char **argv) {
  if (!strcmp(argv[1], "faults"))
    return makeMistakes(), 0;
  askAboutTheCard();
  useEachMemory();
  storeThroughAMap();
  launchEachWay();
  printf("host, ");
  hello<<<1, 1>>>(3);
  OK(cudaDeviceSynchronize() || cudaGetLastError());
}
