// Sorts pairs with CUB, and compares them with std::stable_sort. Usage: radix_sort COUNT

#include <cub/device/device_radix_sort.cuh>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

int main(int, char **argv) {
  const int count = atoi(argv[1]);
  const size_t bytes = count * sizeof(unsigned);
  std::vector<unsigned> keys(count), values(count), gotKeys(count), gotValues(count);
  std::generate(keys.begin(), keys.end(), std::mt19937());
  std::iota(values.begin(), values.end(), 0);

  unsigned *keysIn, *keysOut, *valuesIn, *valuesOut;
  for (unsigned **array : {&keysIn, &keysOut, &valuesIn, &valuesOut})
    cudaMalloc(array, bytes);
  cudaMemcpy(keysIn, keys.data(), bytes, cudaMemcpyHostToDevice);
  cudaMemcpy(valuesIn, values.data(), bytes, cudaMemcpyHostToDevice);
  void *scratch = nullptr;
  size_t scratchBytes = 0;
  auto sort = [&] {
    return cub::DeviceRadixSort::SortPairs(scratch, scratchBytes, keysIn, keysOut, valuesIn,
                                           valuesOut, count);
  };
  if (sort() || cudaMalloc(&scratch, scratchBytes) || sort())
    return 1;
  cudaMemcpy(gotKeys.data(), keysOut, bytes, cudaMemcpyDeviceToHost);
  cudaMemcpy(gotValues.data(), valuesOut, bytes, cudaMemcpyDeviceToHost);

  std::stable_sort(values.begin(), values.end(), [&](int a, int b) { return keys[a] < keys[b]; });
  std::sort(keys.begin(), keys.end());
  const bool isRight = gotKeys == keys && gotValues == values;
  puts(isRight ? "right" : "WRONG");
  return !isRight;
}
