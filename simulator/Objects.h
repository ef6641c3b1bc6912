// Python's objects and NumPy's arrays, as the inner loops read them.

#pragma once

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tilewright_numpy
#ifndef DEFINES_NUMPY_TABLE
#define NO_IMPORT_ARRAY
#endif

#include <nanobind/nanobind.h>
#include <numpy/arrayobject.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <stdexcept>
#include <utility>
#include <vector>

// An attribute of an object, by a name that is hashed only once.
#define ATTR(object, name)                                                                         \
  ::tilewright::sim::owned(PyObject_GetAttr((object).ptr(), [] {                                   \
    static PyObject *interned = PyUnicode_InternFromString(#name);                                 \
    return interned;                                                                               \
  }()))

namespace tilewright::sim {

namespace nb = nanobind;

constexpr int kWarpThreads = 32;
constexpr int kMaxThreads = 1024;

/// Guards memory against a caller's mistake. No PTX should be able to make it fail.
inline void require(bool condition, const char *what) {
  if (!condition)
    throw std::invalid_argument(what);
}

inline nb::object owned(PyObject *result) {
  if (!result)
    throw nb::python_error();
  return nb::steal(result);
}

inline int64_t integer(nb::handle number) {
  int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred())
    throw nb::python_error();
  return value;
}

inline bool isTrue(nb::handle flag) { return flag.ptr() == Py_True; }

inline PyArray_Descr *asDType(nb::handle dtype) {
  require(PyArray_DescrCheck(dtype.ptr()), "expected a dtype");
  return reinterpret_cast<PyArray_Descr *>(dtype.ptr());
}

/// A NumPy array, which this keeps alive.
class Array {
public:
  explicit Array(nb::object array) : object(std::move(array)) {
    require(PyArray_Check(object.ptr()), "expected an array");
  }

  /// The values as a contiguous array of a type. They are copied only if they are none.
  static Array of(nb::handle values, int type) {
    if (PyArray_Check(values.ptr())) {
      Array array(nb::borrow(values));
      if (PyArray_TYPE(array.get()) == type && PyArray_ISCARRAY_RO(array.get()))
        return array;
    }
    return Array(owned(PyArray_FROM_OTF(values.ptr(), type, NPY_ARRAY_IN_ARRAY)));
  }

  static Array empty(std::initializer_list<npy_intp> shape, int type, bool byColumns = false) {
    return Array(owned(PyArray_EMPTY(shape.size(), shape.begin(), type, byColumns)));
  }

  template <class T = uint8_t> T *data() const { return static_cast<T *>(PyArray_DATA(get())); }
  int rank() const { return PyArray_NDIM(get()); }
  int64_t extent(int axis) const { return PyArray_DIM(get(), axis); }
  int64_t stride(int axis) const { return PyArray_STRIDE(get(), axis); }
  int64_t itemBytes() const { return PyArray_ITEMSIZE(get()); }
  int64_t size() const {
    int64_t size = 1;
    for (int axis = 0; axis < rank(); ++axis)
      size *= extent(axis);
    return size;
  }
  PyArrayObject *get() const { return reinterpret_cast<PyArrayObject *>(object.ptr()); }

  nb::object object;
};

/// The numbers of some threads, in ascending order.
struct Members {
  const int64_t *index;
  int count;

  bool isRun() const { return count && index[count - 1] - index[0] == count - 1; }
};

/// The members of a `Threads`, which must outlive them.
inline Members membersOf(nb::handle threads, int width) {
  Array index(ATTR(threads, index));
  require(PyArray_TYPE(index.get()) == NPY_INT64 && PyArray_ISCARRAY_RO(index.get()),
          "expected the numbers of threads");
  Members members{index.data<int64_t>(), int(index.size())};
  require(!members.count || members.index[members.count - 1] < width, "a thread does not exist");
  return members;
}

/// A set of threads as Python holds it: an integer with a byte for each.
inline nb::object toBits(const uint8_t *flags, int width) {
  static PyObject *fromBytes =
      ATTR(nb::handle((PyObject *)&PyLong_Type), from_bytes).release().ptr();
  static PyObject *little = PyUnicode_InternFromString("little");
  return nb::handle(fromBytes)(nb::bytes(flags, width), nb::handle(little));
}

/// Calls `action` with a value of the unsigned type of that size.
template <class Action> void withUnsigned(int64_t sizeBytes, Action action) {
  switch (sizeBytes) {
  case 1:
    return action(uint8_t());
  case 2:
    return action(uint16_t());
  case 4:
    return action(uint32_t());
  case 8:
    return action(uint64_t());
  }
  require(false, "no register has that size");
}

} // namespace tilewright::sim
