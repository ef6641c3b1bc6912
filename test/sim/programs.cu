// Ordinary CUDA C++, for the control flow, calls and library code that a compiler emits.
#include <cassert>
#include <cstdio>

struct Pair { int steps; double peak; };

__noinline__ __device__ Pair collatz(long long n) {
  Pair result{0, double(n)};
  for (; n != 1; ++result.steps) {
    n = n % 2 ? 3 * n + 1 : n / 2;
    result.peak = fmax(result.peak, double(n));
  }
  return result;
}

__constant__ int kWeights[4] = {3, 5, 7, 11};
__device__ int counter = 40;

extern "C" __global__ void diverge(int* out) {
  int history[16], n = threadIdx.x + 1;
  for (int i = 0; i < 16; ++i) history[i] = i * n;
  Pair pair = n % 3 ? collatz(n) : collatz(2 * n);
  int value = pair.steps + int(pair.peak) + history[pair.steps % 16] * kWeights[n % 4];
  out[threadIdx.x] = value + __shfl_xor_sync(~0u, value, 1);
  if (threadIdx.x == 0) out[blockDim.x] = atomicAdd(&counter, 2) + counter;
}

template <typename T> __device__ void apply(const T* in, T* out) {
  T x = in[threadIdx.x], size = fabs(x);
  T results[] = {exp(x), log(size), sin(x), cos(x), tanh(x), erf(x), pow(size, T(0.3)),
                 atan2(x, T(2)), fmod(x, T(3)), cbrt(x), log1p(size), round(x)};
  for (int i = 0; i < 12; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

extern "C" __global__ void maths_float32(const float* in, float* out) { apply(in, out); }
extern "C" __global__ void maths_float64(const double* in, double* out) { apply(in, out); }

extern "C" __global__ void nth_bit(int* out) { out[threadIdx.x] = __fns(0b10110100, 4, threadIdx.x - 3); }

extern "C" __global__ void greet(int limit) {
  printf("%s %2d %#x %lld %.2f%% %c\n", "thread", threadIdx.x, 255, -1ll << 40, 0.5f, 'z');
  assert(threadIdx.x < limit);
}

__noinline__ __device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
extern "C" __global__ void recurse(int* out, int n) { *out = fibonacci(n); }

struct Shape { __device__ virtual int area(int side) const { return side; } };
struct Square : Shape { __device__ int area(int side) const override { return side * side; } };
__device__ int twice(int x) { return 2 * x; }
__device__ int less(int x) { return x - 100; }
__device__ int (*kSteps[3])(int) = {twice, less, nullptr};

extern "C" __global__ void pointers(int* out, int choices) {
  Shape line;
  Square square;
  const Shape* volatile shape = threadIdx.x % 3 ? &line : &square;
  out[threadIdx.x] = kSteps[threadIdx.x % choices](shape->area(threadIdx.x));
}

__noinline__ __device__ int nth_square(int count, int n) {
  int* squares = static_cast<int*>(alloca(4 * (count + 1)));
  for (int i = 0; i < count; ++i) squares[i] = i * i;
  return squares[n];
}

extern "C" __global__ void scratch(int* out, int count, int past) {
  for (int n = count; n > count - 3; --n) out[threadIdx.x] += nth_square(n, n - 1 - threadIdx.x + past);
}
