// Reads and makes the arrays of Python's frameworks. `tilewright.runtime.adapters` sets these up.

#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <unordered_map>
#include <vector>

namespace tilewright {

namespace nb = nanobind;

// A call, as routes see it.
struct Call {
  // All that must equal that of a route's call: types, constants, ranks, and which arrays are one.
  std::vector<int64_t> signature;
  // First the numbers, then the address, sizes and strides of each distinct array.
  std::vector<int64_t> registers;
  std::vector<PyObject *> arrays;
  int64_t device;
  bool needsGradient;
};

// One that is read by Python functions.
class Framework {
public:
  explicit Framework(nb::handle adapter);
  virtual ~Framework() = default;

  // Adds the call's arrays to its signature and registers. False if a bare launch cannot take them.
  virtual bool read(Call &call, bool isOperator);
  // A new row-major array, and its address.
  virtual nb::object make(const std::vector<int64_t> &shape, int64_t type, int64_t device,
                          int64_t &address);
  virtual void noteWrites(const Call &, const std::vector<int64_t> &) {}
  virtual int64_t stream(int64_t device);

private:
  nb::object reader, maker, streamReader;
};

// PyTorch. Its stable C interface gives all but dispatch keys, gradients and versions.
class Torch : public Framework {
public:
  explicit Torch(nb::handle adapter);
  bool read(Call &call, bool isOperator) override;
  nb::object make(const std::vector<int64_t> &shape, int64_t type, int64_t device,
                  int64_t &address) override;
  void noteWrites(const Call &call, const std::vector<int64_t> &written) override;
  int64_t stream(int64_t device) override;

private:
  template <typename Value> using Getter = int32_t (*)(void **tensor, Value *value);
  // The dispatch keys that a thread adds to those of tensors, and those that it takes away.
  using State = std::pair<uint64_t, uint64_t>;

  void *implementation(PyObject *tensor);
  uint64_t keysOf(void *implementation) const {
    return *reinterpret_cast<uint64_t *>(static_cast<char *>(implementation) + keysOffset);
  }
  // These ask Python once for each set of keys, which shows every tracer, mode and kind of tensor.
  bool isPlainState(bool isOperator);
  bool isPlainTensor(PyObject *tensor, void *implementation);

  Getter<int32_t> deviceType, deviceIndex, dtype;
  Getter<int64_t> rank, storageBytes, storageOffset;
  Getter<int64_t *> sizes, strides;
  Getter<void *> data;
  int32_t (*currentStream)(int32_t device, int64_t *stream);
  bool (*isGradEnabled)();
  bool (*requiresGradient)(void *implementation);
  void (*bumpVersion)(void **tensor);
  int32_t gpuType;
  size_t keysOffset;
  uint64_t versionKeys;       // A tensor from inference mode lacks them, and has no version.
  std::vector<int64_t> types; // By PyTorch's number, or 0.
  std::unordered_map<int64_t, nb::object> dtypes;
  nb::object adapter, forwardState, currentDevice, emptyStrided;
  nb::str implementationName{"_cdata"}, forwardLevelName{"_current_level"};
  std::vector<State> plainStates[2]; // For kernels, and for operators.
  std::vector<uint64_t> plainKeys;
};

} // namespace tilewright
