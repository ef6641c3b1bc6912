// The module `tilewright.runtime._launcher`, which takes a Python call to its launches.

#include "Failure.h"
#include "Frameworks.h"
#include "Route.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace tilewright {
namespace {

constexpr int kDeepestNesting = 8;
constexpr size_t kMostRoutes = 8192, kMostConstants = 1024;
constexpr int64_t kByte = 1 | 8 << 8 | 1 << 16;

// What the values of a Python type are to a route.
struct Kind {
  enum { Opaque, Constant, Integer, Real, Sequence, Array } form;
  Framework *framework = nullptr;
};

// These live as long as the process, as do the types and frameworks in them.
PyObject *classifier;
auto &kinds = *new std::unordered_map<PyTypeObject *, Kind>;

int64_t drivers = 0; // A route serves only the devices of the driver that it was made under.

thread_local bool isBypassed = false;

Kind kindOf(PyTypeObject *type) {
  if (const auto known = kinds.find(type); known != kinds.end())
    return known->second;
  const nb::handle answer = nb::handle(classifier)(nb::handle(type).inc_ref()).release();
  if (PyLong_Check(answer.ptr()))
    return kinds[type] = {decltype(Kind::form)(nb::cast<int>(answer))};
  return kinds[type] = {Kind::Array, nb::cast<Framework *>(answer)};
}

// Room for a call that an earlier one has already allocated. The interpreter's lock guards it.
class Borrowed {
public:
  Borrowed() {
    if (spare.empty())
      spare.push_back(new Call);
    call = spare.back(), spare.pop_back();
    call->signature.clear(), call->registers.clear(), call->arrays.clear();
  }
  ~Borrowed() { spare.push_back(call); }
  Call *call;

private:
  static inline auto &spare = *new std::vector<Call *>;
};

// Takes apart the values of a call.
struct Flattener {
  Call &call;
  nb::handle constants; // The number of each that a route has seen.
  nb::handle admits;    // If given, whether another may get one.
  Framework *framework = nullptr;

  bool constant(PyObject *value) {
    PyObject *number = PyDict_GetItem(constants.ptr(), value);
    if (!number && admits.is_valid() && nb::cast<bool>(admits(nb::handle(value)))) {
      static int64_t count = 0; // Never used twice, since another thread may hold a signature.
      constants[nb::handle(value)] = count++;
      number = PyDict_GetItem(constants.ptr(), value);
    }
    return number && (call.signature.push_back(PyLong_AsLongLong(number)), true);
  }

  bool add(PyObject *value, int depth = 0) {
    if (value == Py_None)
      return call.signature.push_back(0), true;
    const Kind kind = kindOf(Py_TYPE(value));
    if (kind.form == Kind::Array) {
      const auto found = std::find(call.arrays.begin(), call.arrays.end(), value);
      call.signature.push_back(-1 - (found - call.arrays.begin()));
      if (found == call.arrays.end())
        call.arrays.push_back(value);
      return (framework = framework ? framework : kind.framework) == kind.framework;
    }
    call.signature.push_back(intptr_t(Py_TYPE(value)));
    if (kind.form == Kind::Opaque || kind.form == Kind::Constant)
      return kind.form == Kind::Constant && constant(value);
    if (kind.form == Kind::Sequence) {
      call.signature.push_back(PyTuple_GET_SIZE(value));
      for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(value); ++index)
        if (depth == kDeepestNesting || !add(PyTuple_GET_ITEM(value, index), depth + 1))
          return false;
      return true;
    }
    int64_t &bits = call.registers.emplace_back();
    if (kind.form == Kind::Integer) {
      bits = PyLong_AsLongLong(value);
    } else {
      const double real = PyFloat_AsDouble(value);
      std::memcpy(&bits, &real, sizeof bits);
    }
    return !PyErr_Occurred() || (PyErr_Clear(), false);
  }

  bool read(nb::handle state, nb::handle args, nb::handle keywords, bool isOperator) {
    if (isBypassed)
      return false;
    if (state.is_none())
      call.signature.push_back(-1);
    else if (!constant(state.ptr()))
      return false;
    call.signature.push_back(PyTuple_GET_SIZE(args.ptr()));
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(args.ptr()); ++index)
      if (!add(PyTuple_GET_ITEM(args.ptr(), index)))
        return false;
    PyObject *name, *value;
    for (Py_ssize_t at = 0; !keywords.is_none() && PyDict_Next(keywords.ptr(), &at, &name, &value);)
      if (!constant(name) || !add(value))
        return false;
    call.needsGradient = false;
    if (!framework || !framework->read(call, isOperator))
      return false;
    call.signature.push_back((drivers * kMostDevices + call.device) * 2 + call.needsGradient);
    return true;
  }
};

// Lends arrays of a framework, whose allocator keeps them from other streams.
struct Scratch final : Lender {
  Scratch(Framework &framework, int64_t device) : framework(framework), device(device) {}

  CUdeviceptr lend(int64_t sizeBytes) override {
    nb::gil_scoped_acquire acquire;
    int64_t address;
    held.push_back(framework.make({sizeBytes}, kByte, device, address));
    return address;
  }

  Framework &framework;
  int64_t device;
  std::vector<nb::object> held;
};

void raiseLaunchError(const std::exception &error) {
  const nb::object type = nb::module_::import_("tilewright.errors").attr("LaunchError");
  PyErr_SetString(type.ptr(), error.what());
}

std::string_view viewOf(const nb::bytes &bytes) { return {bytes.c_str(), bytes.size()}; }

// The routes of one kernel or function. Those of an operator leave autocast to Python, and tell the
// calls that need a gradient from the others.
class Routes {
public:
  explicit Routes(bool isOperator) : isOperator(isOperator) {}
  Routes(const Routes &) = delete;

  nb::object take(nb::handle args, nb::handle keywords, nb::handle state) {
    Borrowed borrowed;
    Call &call = *borrowed.call;
    Flattener flattener{call, constants, {}};
    if (!flattener.read(state, args, keywords, isOperator))
      return nb::borrow(Py_NotImplemented);
    const auto tree = trees.find(call.signature);
    if (tree == trees.end())
      return nb::borrow(Py_NotImplemented);
    const size_t variables = call.registers.size();
    std::unique_ptr<int64_t[]> large;
    int64_t small[2048], *registers = small;
    if (const size_t most = variables + tree->second.longest() + longestTail; most > 2048)
      large.reset(registers = new int64_t[most]);
    std::copy_n(call.registers.data(), variables, registers);
    const Tree::Match match = tree->second.find(registers, variables);
    if (match.route < 0)
      return nb::borrow(Py_NotImplemented);
    const End end = ends[match.route];
    if (end.route)
      return follow(*end.route, call, *flattener.framework, registers, match.registers);
    return keywords.is_none() ? end.function(*args) : end.function(*args, **keywords);
  }

  nb::object read(nb::handle args, nb::handle keywords, nb::handle state, nb::handle admits) {
    if (ends.size() >= kMostRoutes || constants.size() >= kMostConstants)
      trees.clear(), ends.clear(), constants.clear();
    Call call;
    if (!Flattener{call, constants, admits}.read(state, args, keywords, isOperator))
      return nb::none();
    return nb::make_tuple(call.signature, call.device, call.needsGradient);
  }

  void add(const std::vector<int64_t> &signature, nb::bytes description, const Functions &functions,
           nb::object function, int64_t device) {
    Reader reader(viewOf(description));
    const Code code = reader.code();
    End end{nullptr, std::move(function)};
    if (end.function.is_none()) {
      end.route = std::make_shared<Route>(reader, functions);
      longestTail = std::max(longestTail, end.route->registers());
      nb::gil_scoped_release release;
      end.route->load(Device::numbered(device));
    }
    trees[signature].add(code, ends.size());
    ends.push_back(std::move(end));
  }

  size_t firstWithout(const std::vector<int64_t> &signature,
                      nb::ndarray<const int64_t, nb::ndim<2>, nb::c_contig> calls, size_t start) {
    const Tree &tree = trees[signature];
    std::vector<int64_t> registers(calls.shape(1) + tree.longest());
    for (; start < calls.shape(0); ++start) {
      std::copy_n(&calls(start, 0), calls.shape(1), registers.data());
      if (tree.find(registers.data(), calls.shape(1)).route < 0)
        break;
    }
    return start;
  }

private:
  // A route's launches, or else a Python function that takes the call.
  struct End {
    std::shared_ptr<const Route> route;
    nb::object function;
  };
  struct Hash {
    size_t operator()(const std::vector<int64_t> &words) const {
      size_t hash = 0;
      for (int64_t word : words)
        hash = hash * 1000003 + word;
      return hash;
    }
  };

  static nb::object follow(const Route &route, const Call &call, Framework &framework,
                           int64_t *registers, size_t filled) {
    std::vector<nb::object> outputs;
    std::vector<int64_t> shape;
    for (const Route::Output &output : route.outputs) {
      shape.resize(output.shape.size());
      for (size_t dim = 0; dim < shape.size(); ++dim)
        shape[dim] = registers[output.shape[dim]];
      outputs.push_back(framework.make(shape, output.type, call.device, registers[filled++]));
    }
    Scratch scratch(framework, call.device);
    const int64_t scratchBytes = registers[route.scratchBytes];
    registers[filled++] = scratchBytes ? scratch.lend(scratchBytes) : 0;
    framework.noteWrites(call, route.written);
    const auto stream = reinterpret_cast<CUstream>(framework.stream(call.device));
    {
      // A launch blocks while the GPU's queue is full.
      nb::gil_scoped_release release;
      route.launch(Device::numbered(call.device), stream, registers, filled, scratch);
    }
    const auto result = [&](int64_t number) {
      return number < 0 ? nb::borrow(call.arrays[-1 - number]) : outputs[number];
    };
    if (route.container == Route::Container::None)
      return nb::none();
    if (route.container == Route::Container::Single)
      return result(route.results[0]);
    nb::list results;
    for (int64_t number : route.results)
      results.append(result(number));
    return route.container == Route::Container::List ? nb::object(results) : nb::tuple(results);
  }

  const bool isOperator;
  nb::dict constants;
  std::unordered_map<std::vector<int64_t>, Tree, Hash> trees;
  std::vector<End> ends;
  size_t longestTail = 0;
};

// The call slot of a class whose objects have `routes`, and perhaps a `watch` that gives their
// state. It spares a call the frame of the class's `__call__`, which gets all that no route takes.
template <bool isWatched>
PyObject *callByRoutes(PyObject *self, PyObject *args, PyObject *keywords) {
  static PyObject *const routesName = PyUnicode_InternFromString("routes"),
                         *const watchName = PyUnicode_InternFromString("watch"),
                         *const lastName = PyUnicode_InternFromString("last"),
                         *const callName = PyUnicode_InternFromString("__call__");
  try {
    const nb::object routes = nb::getattr(self, routesName);
    const nb::object state =
        isWatched ? nb::getattr(nb::getattr(self, watchName), lastName)() : nb::none();
    nb::object result = nb::cast<Routes &>(routes).take(args, keywords ? keywords : Py_None, state);
    if (!result.is(Py_NotImplemented))
      return result.release().ptr();
    return PyObject_Call(nb::getattr(self, callName).ptr(), args, keywords);
  } catch (nb::python_error &error) {
    error.restore();
  } catch (const std::exception &error) {
    raiseLaunchError(error);
  }
  return nullptr;
}

// The launches of a call whose addresses, outputs and scratch tensors are all given.
class Launches : Lender {
public:
  Launches(nb::bytes description, const Functions &functions, int64_t device, uintptr_t stream,
           nb::object lender)
      : reader(viewOf(description)), code(reader.code()), route(reader, functions), device(device),
        stream(reinterpret_cast<CUstream>(stream)), lender(std::move(lender)) {}

  void run() {
    nb::gil_scoped_release release;
    std::vector<int64_t> registers(code.size() + route.registers());
    for (size_t index = 0; index < code.size(); ++index)
      evaluate(code[index], registers.data(), registers[index]);
    route.launch(Device::numbered(device), stream, registers.data(), code.size() + 1, *this);
  }

private:
  CUdeviceptr lend(int64_t sizeBytes) override {
    nb::gil_scoped_acquire acquire;
    return nb::cast<CUdeviceptr>(lender(sizeBytes));
  }

  Reader reader;
  const Code code;
  const Route route;
  const int64_t device;
  const CUstream stream;
  const nb::object lender;
};

} // namespace
} // namespace tilewright

NB_MODULE(_launcher, module) {
  using namespace tilewright;
  using namespace nb::literals;
  nb::set_leak_warnings(false); // Frameworks and loaded kernels live as long as the process.
  nb::register_exception_translator([](const std::exception_ptr &raised, void *) {
    try {
      std::rethrow_exception(raised);
    } catch (const Failure &failure) {
      raiseLaunchError(failure);
    }
  });

#define TILEWRIGHT_TEXT(name, text) text,
  module.attr("OPERATORS") = std::vector<std::string_view>{TILEWRIGHT_OPERATORS(TILEWRIGHT_TEXT)};
  module.def("classify_by", [](nb::object function) {
    classifier = function.release().ptr();
    kinds.clear();
  });
  module.def("call_by_routes", [](nb::type_object type, bool isWatched) {
    reinterpret_cast<PyTypeObject *>(type.ptr())->tp_call =
        isWatched ? callByRoutes<true> : callByRoutes<false>;
  });
  module.def("bypass", [](bool setting) { return std::exchange(isBypassed, setting); });
  module.def("use_driver", [](uintptr_t resolver) {
    useDriver(reinterpret_cast<Resolver>(resolver));
    ++drivers;
  });

  nb::class_<Binary>(module, "Binary").def("__init__", [](Binary *self, nb::bytes cubin) {
    new (self) Binary(viewOf(cubin));
  });
  nb::class_<Function>(module, "Function")
      .def(nb::init<std::shared_ptr<Binary>, std::string_view, int, int, int, bool>());
  nb::class_<Framework>(module, "Framework").def(nb::init<nb::handle>());
  nb::class_<Torch, Framework>(module, "Torch").def(nb::init<nb::handle>());
  nb::class_<Launches>(module, "Launches")
      .def(nb::init<nb::bytes, const Functions &, int64_t, uintptr_t, nb::object>())
      .def("run", &Launches::run);
  nb::class_<Routes>(module, "Routes")
      .def(nb::init<bool>())
      .def("take", &Routes::take, "args"_a, "keywords"_a.none(), "state"_a.none())
      .def("read", &Routes::read, "args"_a, "keywords"_a.none(), "state"_a.none(), "admits"_a)
      .def("add", &Routes::add, "signature"_a, "description"_a, "functions"_a, "function"_a.none(),
           "device"_a)
      .def("first_without", &Routes::firstWithout);
}
