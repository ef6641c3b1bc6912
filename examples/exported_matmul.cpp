/*
Calls an exported `tw.ops.matmul` from C++, with tvm-ffi and the CUDA driver alone.

  tilewright export ops.matmul 'bfloat16[M,512]' 'bfloat16[512,256]' --range M=1:1024 \
      -o matmul.so
  c++ -std=c++17 examples/exported_matmul.cpp -o exported_matmul -I"$CUDA_HOME/include" -lcuda \
      $(tvm-ffi-config --cxxflags --ldflags --libs) -Wl,-rpath,"$(tvm-ffi-config --libdir)"
  ./exported_matmul ./matmul.so
*/

#include <cuda.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <cstring>
#include <iostream>
#include <random>
#include <vector>

constexpr int64_t K = 512, N = 256;

void check(CUresult status) {
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("the CUDA driver failed with status " + std::to_string(status));
}

// A row-major matrix of bfloat16 on the first GPU, which is the upper half of a float.
class Matrix {
public:
  Matrix(int64_t rows, int64_t columns) : shape{rows, columns}, strides{columns, 1} {
    check(cuMemAlloc(&memory, 2 * rows * columns));
    tensor = {
        reinterpret_cast<void *>(memory), {kDLCUDA, 0}, 2, {kDLBfloat, 16, 1}, shape, strides, 0};
  }
  Matrix(const Matrix &) = delete;
  ~Matrix() { cuMemFree(memory); }

  void write(const std::vector<float> &values) {
    std::vector<uint16_t> halves(values.size());
    for (size_t at = 0; at < values.size(); ++at)
      std::memcpy(&halves[at], reinterpret_cast<const char *>(&values[at]) + 2, 2);
    check(cuMemcpyHtoD(memory, halves.data(), 2 * halves.size()));
  }

  std::vector<float> read() const {
    std::vector<uint16_t> halves(shape[0] * shape[1]);
    check(cuMemcpyDtoH(halves.data(), memory, 2 * halves.size()));
    std::vector<float> values(halves.size());
    for (size_t at = 0; at < values.size(); ++at)
      std::memcpy(reinterpret_cast<char *>(&values[at]) + 2, &halves[at], 2);
    return values;
  }

  DLTensor tensor;

private:
  int64_t shape[2], strides[2];
  CUdeviceptr memory;
};

// Of -1, 0 and 1, so that the sums are small integers and exact.
std::vector<float> randomValues(size_t count) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float &value : values)
    value = int(generator() % 3) - 1;
  return values;
}

bool multipliesRightly(const tvm::ffi::Function &matmul, int64_t m) {
  const std::vector<float> left = randomValues(m * K), right = randomValues(K * N);
  Matrix a(m, K), b(K, N), c(m, N);
  a.write(left), b.write(right);
  // It runs on the default stream, unless `TVMFFIEnvSetStream` has named another.
  matmul(&a.tensor, &b.tensor, &c.tensor);

  std::vector<float> expected(m * N);
  for (int64_t i = 0; i < m; ++i)
    for (int64_t k = 0; k < K; ++k)
      for (int64_t j = 0; j < N; ++j)
        expected[i * N + j] += left[i * K + k] * right[k * N + j];
  return c.read() == expected;
}

int main(int count, char **arguments) try {
  if (count != 2)
    throw std::runtime_error("give the path of the exported library");
  const tvm::ffi::Module library = tvm::ffi::Module::LoadFromFile(arguments[1]);
  std::cout << library->GetFunction("describe").value()().cast<std::string>() << std::endl;

  CUdevice device;
  CUcontext context;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));
  for (const int64_t m : {1, 77, 1000}) {
    if (!multipliesRightly(library->GetFunction("main").value(), m))
      throw std::runtime_error("the product of " + std::to_string(m) + " rows is wrong");
    std::cout << "The product of " << m << " rows is right.\n";
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
