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
  bool needsGradient, hasInferenceTensor;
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

// PyTorch, whose tensors are read through its stable C interface.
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
  // PyTorch's guard for tensors that Python found plain, in a state in which nothing follows them.
  struct Approval {
    nb::object check;
    bool requiresGradient;
    bool hasInferenceTensor;
  };

  void *implementation(PyObject *tensor);
  bool isApproved(Call &call, uint64_t outline, bool isOperator);

  Getter<int32_t> deviceType, deviceIndex, dtype;
  Getter<int64_t> rank, storageBytes, storageOffset;
  Getter<int64_t *> sizes, strides;
  Getter<void *> data;
  int32_t (*currentStream)(int32_t device, int64_t *stream);
  void (*bumpVersion)(void **tensor);
  int32_t gpuType;
  std::vector<int64_t> types; // By PyTorch's number, or 0.
  std::unordered_map<int64_t, nb::object> dtypes;
  nb::object approve, modeCount, isGradEnabled, forwardState, incrementVersion, currentDevice,
      emptyStrided;
  nb::str implementationName{"_cdata"}, forwardLevelName{"_current_level"};
  std::unordered_map<uint64_t, std::vector<Approval>> approvals;
};

} // namespace tilewright
