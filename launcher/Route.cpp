#include "Route.h"

#include "Failure.h"

#include <alloca.h>

#include <algorithm>

namespace tilewright {
namespace {

constexpr int64_t kSmallTensorBytes = 128 * 1024;
constexpr int kDenseBit = 85;

// On the stack of the calling function.
#define TILEWRIGHT_ROOM(Type, count)                                                               \
  reinterpret_cast<Type *>(                                                                        \
      (uintptr_t(alloca(sizeof(Type) * (count) + alignof(Type))) + alignof(Type)) &                \
      -alignof(Type))

CUtensorMapSwizzle swizzleOf(int64_t bytes) {
  return bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
         : bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
         : bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                       : CU_TENSOR_MAP_SWIZZLE_NONE;
}

} // namespace

Route::Route(Reader &reader, const Functions &functions) {
  for (int64_t count = reader.word(); count > 0; --count)
    outputs.push_back({reader.word(), reader.words()});
  scratchBytes = reader.word();
  written = reader.words();
  container = Container(reader.word());
  results = reader.words();
  code = reader.code();
  for (int64_t count = reader.word(); count > 0; --count) {
    Step &step = steps.emplace_back();
    const int64_t function = reader.word();
    if (function < 0) {
      step.cleared = reader.word(), step.clearedBytes = reader.word();
      continue;
    }
    step.launch = {functions.at(function),
                   bool(reader.word()),
                   bool(reader.word()),
                   reader.words(),
                   reader.word(),
                   reader.words(),
                   {}};
    for (int64_t maps = reader.word(); maps > 0; --maps)
      step.launch.maps.push_back({reader.word(), reader.word(), reader.word(), reader.words(),
                                  reader.words(), reader.words(), reader.word()});
  }
}

void Route::load(Device &device) const {
  Current current(device);
  for (const Step &step : steps)
    if (step.launch.function)
      step.launch.function->on(device);
}

void Route::launch(Device &device, CUstream stream, int64_t *registers, size_t filled,
                   Lender &lender) const {
  Current current(device);
  for (const Instruction &at : code) {
    int64_t &result = registers[filled++];
    if (at.op == Operator::Resident)
      result = steps[at.a].launch.function->on(device).residentClusters;
    else if (at.op == Operator::SmCount)
      result = device.smCount;
    else if (at.op == Operator::SharedBytes)
      result = device.sharedBytes;
    else if (at.op == Operator::Workspace)
      result = workspace(device, stream, at.a, at.b, lender);
    else if (!evaluate(at, registers, result))
      throw Failure("a size of this launch is undefined, or beyond 64 bits");
  }
  for (const Step &step : steps) {
    if (step.launch.function)
      start(device, stream, step.launch, registers);
    else if (registers[step.clearedBytes])
      TILEWRIGHT_CALL(device, cuMemsetD8Async, registers[step.cleared], 0,
                      registers[step.clearedBytes], stream);
  }
}

void Route::encode(Device &device, const TensorMap &map, int64_t address, const int64_t *registers,
                   CUtensorMap &encoded) {
  cuuint64_t numbers[1 + 2 * kMostDimensions] = {cuuint64_t(address)};
  cuuint64_t *sizes = numbers + 1, *strides = sizes + kMostDimensions;
  cuuint32_t box[kMostDimensions], steps[kMostDimensions];
  for (size_t dim = 0; dim < map.box.size(); ++dim)
    sizes[dim] = registers[map.sizes[dim]], box[dim] = map.box[dim], steps[dim] = 1;
  for (size_t dim = 0; dim < map.stridesBytes.size(); ++dim)
    strides[dim] = registers[map.stridesBytes[dim]];
  // A thread that finds the last encoding in use does without it.
  Encoding &last = *map.last;
  const bool isHeld = !last.isInUse.test_and_set(std::memory_order_acquire);
  if (isHeld && std::equal(numbers, std::end(numbers), last.numbers)) {
    encoded = last.map;
    return last.isInUse.clear(std::memory_order_release);
  }
  const CUresult status = device.driver.cuTensorMapEncodeTiled(
      &encoded, CUtensorMapDataType(map.element), map.box.size(), reinterpret_cast<void *>(address),
      sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzleOf(map.swizzleBytes),
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  // Some drivers set this bit wrongly for small tensors on Blackwell. CUTLASS clears it too.
  if (device.major >= 10 && registers[map.reachBytes] < kSmallTensorBytes)
    encoded.opaque[kDenseBit / 64] &= ~(uint64_t(1) << kDenseBit % 64);
  if (isHeld && status == CUDA_SUCCESS)
    last.map = encoded, std::copy(numbers, std::end(numbers), last.numbers);
  if (isHeld)
    last.isInUse.clear(std::memory_order_release);
  device.check(status, "cuTensorMapEncodeTiled");
}

void Route::start(Device &device, CUstream stream, const Launch &launch, int64_t *registers) {
  Function &function = *launch.function;
  const int64_t x = registers[launch.grid[0]], y = registers[launch.grid[1]],
                z = registers[launch.grid[2]];
  if (!x || !y || !z)
    return;
  const Function::Loaded &loaded = function.on(device);
  const int64_t room = int64_t(loaded.residentClusters) * function.cluster;
  if (launch.isCooperative && x * y * z > room)
    throw Failure(function.symbol, " has a barrier for all its ", x * y * z, " blocks, but ",
                  device.label, " holds only ", room,
                  " at once; use a smaller grid, and loop over the work");

  // The driver reads as many of a register's low bytes as the parameter has.
  void **parameters = TILEWRIGHT_ROOM(void *, launch.parameters.size());
  for (size_t index = 0; index < launch.parameters.size(); ++index)
    parameters[index] = registers + launch.parameters[index];
  CUtensorMap *encoded = TILEWRIGHT_ROOM(CUtensorMap, launch.maps.size());
  for (const TensorMap &map : launch.maps) {
    encode(device, map, registers[launch.parameters[map.parameter]], registers, *encoded);
    parameters[map.parameter] = encoded++;
  }

  CUlaunchAttribute attribute{};
  if (launch.isCooperative) {
    attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attribute.value.cooperative = 1;
  } else if (launch.startsEarly && device.major >= 9) {
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{unsigned(x),
                              unsigned(y),
                              unsigned(z),
                              unsigned(function.threads),
                              1,
                              1,
                              unsigned(registers[launch.sharedBytes]),
                              stream,
                              &attribute,
                              attribute.id != CU_LAUNCH_ATTRIBUTE_IGNORE};
  device.check(device.driver.cuLaunchKernelEx(&config, loaded.handle, parameters, nullptr),
               "the launch of ", function.symbol);
}

} // namespace tilewright
