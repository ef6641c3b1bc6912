#include "Frameworks.h"

#include "Route.h"

#include <algorithm>

namespace tilewright {
namespace {

constexpr size_t kMostApprovals = 16;

nb::object tupleOf(const std::vector<int64_t> &numbers) {
  nb::object made = nb::steal(PyTuple_New(numbers.size()));
  for (size_t index = 0; index < numbers.size(); ++index)
    PyTuple_SET_ITEM(made.ptr(), index, PyLong_FromLongLong(numbers[index]));
  return made;
}

nb::object called(nb::handle function, PyObject *const *arguments = nullptr, size_t count = 0) {
  PyObject *result = PyObject_Vectorcall(function.ptr(), arguments, count, nullptr);
  if (!result)
    throw nb::python_error();
  return nb::steal(result);
}

bool isTrue(const nb::object &value) { return PyObject_IsTrue(value.ptr()) == 1; }

template <typename Function> void resolve(nb::handle adapter, const char *name, Function &target) {
  target = reinterpret_cast<Function>(nb::cast<uintptr_t>(adapter.attr("symbol")(name)));
}

} // namespace

Framework::Framework(nb::handle adapter)
    : reader(adapter.attr("read")), maker(adapter.attr("make")),
      streamReader(adapter.attr("stream")) {}

bool Framework::read(Call &call, bool) {
  for (PyObject *array : call.arrays) {
    const nb::object facts = called(reader, &array, 1);
    if (facts.is_none())
      return false;
    const auto device = nb::cast<int64_t>(facts[1]);
    if (array != call.arrays[0] && device != call.device)
      return false;
    call.device = device;
    call.signature.insert(call.signature.end(),
                          {nb::cast<int64_t>(facts[0]), int64_t(nb::len(facts) - 3) / 2});
    for (size_t index = 2; index < nb::len(facts); ++index)
      call.registers.push_back(nb::cast<int64_t>(facts[index]));
  }
  return true;
}

nb::object Framework::make(const std::vector<int64_t> &shape, int64_t type, int64_t device,
                           int64_t &address) {
  const nb::object pair = maker(tupleOf(shape), type, device);
  address = nb::cast<int64_t>(pair[1]);
  return pair[0];
}

int64_t Framework::stream(int64_t device) {
  const nb::int_ ordinal(device);
  PyObject *argument = ordinal.ptr();
  return nb::cast<uint64_t>(called(streamReader, &argument, 1));
}

Torch::Torch(nb::handle adapter)
    : Framework(adapter), gpuType(nb::cast<int32_t>(adapter.attr("gpu_type"))),
      approve(adapter.attr("approve")), modeCount(adapter.attr("mode_count")),
      isGradEnabled(adapter.attr("is_grad_enabled")), forwardState(adapter.attr("forward_state")),
      incrementVersion(adapter.attr("increment_version")),
      currentDevice(adapter.attr("current_device")), emptyStrided(adapter.attr("empty_strided")) {
  resolve(adapter, "aoti_torch_get_device_type", deviceType);
  resolve(adapter, "aoti_torch_get_device_index", deviceIndex);
  resolve(adapter, "aoti_torch_get_dtype", dtype);
  resolve(adapter, "aoti_torch_get_dim", rank);
  resolve(adapter, "aoti_torch_get_storage_size", storageBytes);
  resolve(adapter, "aoti_torch_get_storage_offset", storageOffset);
  resolve(adapter, "aoti_torch_get_sizes", sizes);
  resolve(adapter, "aoti_torch_get_strides", strides);
  resolve(adapter, "aoti_torch_get_data_ptr", data);
  resolve(adapter, "aoti_torch_get_current_cuda_stream", currentStream);
  resolve(adapter, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", bumpVersion);
  for (auto [number, type] : nb::dict(adapter.attr("types"))) {
    types.resize(std::max(types.size(), nb::cast<size_t>(number) + 1));
    types[nb::cast<size_t>(number)] = nb::cast<int64_t>(type);
  }
  for (auto [type, object] : nb::dict(adapter.attr("dtypes")))
    dtypes[nb::cast<int64_t>(type)] = nb::borrow(object);
}

// An `at::Tensor`, to which the C interface takes a pointer, is nothing but this address.
void *Torch::implementation(PyObject *tensor) {
  return PyLong_AsVoidPtr(nb::getattr(tensor, implementationName).ptr());
}

bool Torch::read(Call &call, bool isOperator) {
  void **tensors = static_cast<void **>(alloca(sizeof(void *) * call.arrays.size()));
  const size_t first = call.signature.size();
  uint64_t outline = isOperator;
  for (size_t index = 0; index < call.arrays.size(); ++index) {
    void **tensor = &(tensors[index] = implementation(call.arrays[index]));
    int32_t kind, device, number;
    int64_t dims;
    if (deviceType(tensor, &kind) || kind != gpuType || deviceIndex(tensor, &device) ||
        dtype(tensor, &number) || rank(tensor, &dims))
      return false;
    device = std::max(device, 0);
    if ((index && device != call.device) || size_t(number) >= types.size() || !types[number])
      return false;
    call.device = device;
    call.signature.insert(call.signature.end(), {types[number], dims});
    outline = outline * 1000003 + (uintptr_t(Py_TYPE(call.arrays[index])) << 16) +
              (device << 16 | number << 8 | dims);
  }
  // Only a plain tensor can be asked for its strides and its memory.
  if (!isApproved(call, outline, isOperator))
    return false;
  for (size_t index = 0; index < call.arrays.size(); ++index) {
    void **tensor = tensors + index, *address;
    int64_t *shape, *steps, heldBytes, offset;
    if (sizes(tensor, &shape) || strides(tensor, &steps) || storageBytes(tensor, &heldBytes) ||
        storageOffset(tensor, &offset))
      return false;
    const int64_t width = elementBytes(call.signature[first + 2 * index]),
                  dims = call.signature[first + 2 * index + 1];
    int64_t last = offset;
    bool isEmpty = false;
    for (int64_t dim = 0; dim < dims; ++dim)
      last += (shape[dim] - 1) * steps[dim], isEmpty |= !shape[dim];
    if ((!isEmpty && (last + 1) * width > heldBytes) || data(tensor, &address))
      return false;
    call.registers.push_back(intptr_t(address));
    call.registers.insert(call.registers.end(), shape, shape + dims);
    call.registers.insert(call.registers.end(), steps, steps + dims);
  }
  return true;
}

// A guard compares the dispatch keys, which show every tracer and transform but a mode.
bool Torch::isApproved(Call &call, uint64_t outline, bool isOperator) {
  if (isTrue(called(modeCount)) ||
      PyLong_AsLong(PyDict_GetItem(forwardState.ptr(), forwardLevelName.ptr())) >= 0)
    return false;
  const auto permits = [&](const Approval &approval) {
    call.needsGradient = approval.requiresGradient && isTrue(called(isGradEnabled));
    call.hasInferenceTensor = approval.hasInferenceTensor;
    return isOperator || !call.needsGradient;
  };
  // Another thread may add to them during any call of Python, so each is copied.
  std::vector<Approval> &known = approvals[outline];
  for (size_t index = 0; index < known.size(); ++index) {
    const Approval approval = known[index];
    if (isTrue(called(approval.check, call.arrays.data(), call.arrays.size())))
      return permits(approval);
  }
  nb::list arrays;
  for (PyObject *array : call.arrays)
    arrays.append(nb::handle(array));
  const nb::object verdict = approve(arrays, isOperator);
  if (verdict.is_none())
    return false;
  const Approval approval{verdict[0], nb::cast<bool>(verdict[1]), nb::cast<bool>(verdict[2])};
  known.insert(known.begin(), approval);
  known.resize(std::min(known.size(), kMostApprovals));
  return permits(approval);
}

nb::object Torch::make(const std::vector<int64_t> &shape, int64_t type, int64_t device,
                       int64_t &address) {
  if (nb::cast<int64_t>(called(currentDevice)) != device)
    return Framework::make(shape, type, device, address);
  std::vector<int64_t> steps(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;)
    steps[dim - 1] = steps[dim] * std::max<int64_t>(shape[dim], 1);
  nb::object made = emptyStrided(tupleOf(shape), tupleOf(steps), dtypes.at(type));
  void *tensor = implementation(made.ptr());
  data(&tensor, reinterpret_cast<void **>(&address));
  return made;
}

void Torch::noteWrites(const Call &call, const std::vector<int64_t> &written) {
  for (int64_t index : written) {
    if (call.hasInferenceTensor) // It has no version, which only the slower way allows for.
      incrementVersion(nb::make_tuple(nb::handle(call.arrays[index])));
    else if (void *tensor = implementation(call.arrays[index]))
      bumpVersion(&tensor);
  }
}

int64_t Torch::stream(int64_t device) {
  int64_t found;
  return currentStream(device, &found) ? Framework::stream(device) : found;
}

} // namespace tilewright
