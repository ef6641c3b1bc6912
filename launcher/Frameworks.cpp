#include "Frameworks.h"

#include "Route.h"

#include <algorithm>

namespace tilewright {
namespace {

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

template <typename Item> bool has(const std::vector<Item> &items, const Item &item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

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
      keysOffset(nb::cast<size_t>(adapter.attr("keys_offset"))),
      versionKeys(nb::cast<uint64_t>(adapter.attr("version_keys"))), adapter(nb::borrow(adapter)),
      forwardState(adapter.attr("forward_state")), currentDevice(adapter.attr("current_device")),
      emptyStrided(adapter.attr("empty_strided")) {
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
  resolve(adapter, "aoti_torch_grad_mode_is_enabled", isGradEnabled);
  resolve(adapter, "_ZNK3c1010TensorImpl13requires_gradEv", requiresGradient);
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
  if (!isPlainState(isOperator))
    return false;
  const bool mindsGradients = isGradEnabled();
  for (PyObject *array : call.arrays) {
    void *tensor = implementation(array), *address;
    int32_t kind, device, number;
    int64_t dims, *shape, *steps, heldBytes, last;
    if (deviceType(&tensor, &kind) || kind != gpuType || !isPlainTensor(array, tensor) ||
        deviceIndex(&tensor, &device) || dtype(&tensor, &number) || rank(&tensor, &dims) ||
        sizes(&tensor, &shape) || strides(&tensor, &steps) || storageBytes(&tensor, &heldBytes) ||
        storageOffset(&tensor, &last))
      return false;
    device = std::max(device, 0);
    if ((array != call.arrays[0] && device != call.device) || size_t(number) >= types.size() ||
        !types[number])
      return false;
    bool isEmpty = false;
    for (int64_t dim = 0; dim < dims; ++dim)
      last += (shape[dim] - 1) * steps[dim], isEmpty |= !shape[dim];
    if ((!isEmpty && (last + 1) * elementBytes(types[number]) > heldBytes) ||
        data(&tensor, &address))
      return false;
    call.device = device;
    call.needsGradient |= mindsGradients && requiresGradient(tensor);
    call.signature.push_back(types[number]), call.signature.push_back(dims);
    call.registers.push_back(intptr_t(address));
    for (const int64_t *numbers : {shape, steps})
      for (int64_t dim = 0; dim < dims; ++dim)
        call.registers.push_back(numbers[dim]);
  }
  return isOperator || !call.needsGradient;
}

bool Torch::isPlainState(bool isOperator) {
  thread_local const State *state = nullptr;
  if (!state)
    resolve(adapter, "_ZN3c104impl26raw_local_dispatch_key_setE", state);
  if (PyLong_AsLong(PyDict_GetItem(forwardState.ptr(), forwardLevelName.ptr())) >= 0)
    return false;
  if (has(plainStates[isOperator], *state))
    return true;
  return nb::cast<bool>(adapter.attr("is_plain_state")(isOperator)) &&
         (plainStates[isOperator].push_back(*state), true);
}

bool Torch::isPlainTensor(PyObject *tensor, void *implementation) {
  if (has(plainKeys, keysOf(implementation)))
    return true;
  return !adapter.attr("read")(nb::handle(tensor)).is_none() &&
         (plainKeys.push_back(keysOf(implementation)), true);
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
  for (int64_t index : written)
    if (void *tensor = implementation(call.arrays[index]); keysOf(tensor) & versionKeys)
      bumpVersion(&tensor);
}

int64_t Torch::stream(int64_t device) {
  int64_t found;
  return currentStream(device, &found) ? Framework::stream(device) : found;
}

} // namespace tilewright
