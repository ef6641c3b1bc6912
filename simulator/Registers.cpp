#include "Registers.h"

#include "ThreadSet.h"

#include <algorithm>

namespace tilewright::sim {
namespace {

Array allocate(nb::handle sizes, int width) {
  require(width > 0 && width <= kMaxThreads && width % kWarpThreads == 0, "no block is so wide");
  Array each = Array::of(sizes, NPY_UINT8);
  npy_intp total = 0;
  for (int64_t id = 0, count = each.size(); id < count; ++id)
    total += each.data()[id] * width;
  return Array(owned(PyArray_ZEROS(1, &total, NPY_UINT8, false)));
}

/// An `Operand`.
struct Place {
  Place(const Registers &registers, nb::handle operand)
      : dtype(ATTR(operand, dtype)), sizeBytes(PyDataType_ELSIZE(asDType(dtype))),
        row(registers.row(integer(ATTR(operand, id)), sizeBytes)) {}

  uint8_t ownMarks() const { return (1 << sizeBytes) - 1; }

  int64_t integerAt(int64_t thread) const {
    int64_t value = 0;
    withUnsigned(sizeBytes, [&](auto zero) {
      using T = decltype(zero);
      T bits = *reinterpret_cast<T *>(row.values + thread * row.sizeBytes);
      value = asDType(dtype)->kind == 'i' ? int64_t(std::make_signed_t<T>(bits)) : int64_t(bits);
    });
    return value;
  }

  nb::object dtype;
  int sizeBytes;
  Registers::Row row;
};

/// A `Vector`.
struct Places {
  explicit Places(nb::handle vector)
      : ids(Array::of(ATTR(vector, ids), NPY_INT64)), dtype(ATTR(vector, dtype)),
        sizeBytes(PyDataType_ELSIZE(asDType(dtype))), count(ids.size()) {}

  Registers::Row row(const Registers &registers, int element) const {
    return registers.row(ids.data<int64_t>()[element], sizeBytes);
  }

  Array ids;
  nb::object dtype;
  int sizeBytes, count;
};

/// Copies between the threads' cells of a row and items that are `stride` bytes apart.
template <bool kToRow>
void transfer(const Registers::Row &row, Members threads, int size, uint8_t *items,
              int64_t stride) {
  if (threads.isRun() && stride == size && row.sizeBytes == size) {
    uint8_t *cells = row.values + threads.index[0] * size;
    std::memmove(kToRow ? cells : items, kToRow ? items : cells, threads.count * size);
    return;
  }
  withUnsigned(size, [=](auto zero) {
    for (int i = 0; i < threads.count; ++i) {
      uint8_t *cell = row.values + threads.index[i] * row.sizeBytes, *item = items + i * stride;
      std::memmove(kToRow ? cell : item, kToRow ? item : cell, sizeof zero);
    }
  });
}

Array converted(nb::handle values, nb::handle dtype) {
  if (PyArray_Check(values.ptr()) && PyArray_DESCR((PyArrayObject *)values.ptr()) == asDType(dtype))
    return Array(nb::borrow(values));
  return Array(owned(
      PyArray_FromAny(values.ptr(), asDType(dtype.inc_ref()), 0, 2, NPY_ARRAY_FORCECAST, nullptr)));
}

/// The stride along an axis that has `count` items, or one for all.
int64_t broadcast(const Array &array, int axis, int count) {
  if (axis < 0 || array.extent(axis) == 1)
    return 0;
  require(array.extent(axis) == count, "the values do not fit the registers");
  return array.stride(axis);
}

nb::object read(const Registers &registers, nb::handle operand) {
  Place place(registers, operand);
  npy_intp count = registers.width, stride = place.row.sizeBytes;
  Array view(owned(PyArray_NewFromDescr(&PyArray_Type, asDType(place.dtype.inc_ref()), 1, &count,
                                        &stride, place.row.values, NPY_ARRAY_WRITEABLE, nullptr)));
  if (PyArray_SetBaseObject(view.get(), registers.values.object.inc_ref().ptr()))
    throw nb::python_error();
  return isTrue(ATTR(operand, negated)) ? owned(PyNumber_Invert(view.object.ptr())) : view.object;
}

void write(Registers &registers, nb::handle operand, nb::handle values, nb::handle threads) {
  Place place(registers, operand);
  Members members = membersOf(threads, registers.width);
  Array array = converted(values, place.dtype);
  require(array.rank() <= 1, "expected a value for each thread");
  transfer<true>(place.row, members, place.sizeBytes, array.data(),
                 broadcast(array, array.rank() - 1, members.count));
  Registers::clearMarks(place.row, members);
}

nb::object uniform(const Registers &registers, nb::handle operand, nb::handle threads) {
  Place place(registers, operand);
  Members members = membersOf(threads, registers.width);
  char kind = asDType(place.dtype)->kind;
  if (!members.count || kind == 'f' || Registers::marksIn(place.row, members) & place.ownMarks())
    return nb::none();
  bool differ = false;
  if (members.isRun() && place.sizeBytes == place.row.sizeBytes) {
    const uint8_t *first = place.row.values + members.index[0] * place.sizeBytes;
    differ = std::memcmp(first, first + place.sizeBytes, (members.count - 1) * place.sizeBytes);
  } else {
    for (int i = 1; i < members.count; ++i)
      differ |= place.integerAt(members.index[i]) != place.integerAt(members.index[0]);
  }
  if (differ)
    return nb::none();
  int64_t value = place.integerAt(members.index[0]) ^ isTrue(ATTR(operand, negated));
  return kind == 'i' ? nb::int_(value) : nb::int_(uint64_t(value));
}

nb::object where(const Registers &registers, nb::handle predicate, nb::handle threads) {
  Place place(registers, predicate);
  Members members = membersOf(threads, registers.width);
  if (Registers::marksIn(place.row, members) & 1)
    return nb::none();
  ThreadSet all(threads), chosen;
  uint32_t flip = isTrue(ATTR(predicate, negated)) ? ~0u : 0;
  for (int warp = 0; warp < registers.width / kWarpThreads; ++warp) {
    const uint8_t *values = place.row.values + warp * kWarpThreads * place.row.sizeBytes;
    uint32_t lanes = 0;
    for (int lane = 0; all.warps[warp] && lane < kWarpThreads; ++lane)
      lanes |= uint32_t(values[lane * place.row.sizeBytes] != 0) << lane;
    chosen.warps[warp] = (lanes ^ flip) & all.warps[warp];
  }
  return chosen == all ? nb::borrow(threads) : chosen.toThreads(threads);
}

nb::object addresses(const Registers &registers, nb::handle operand, int64_t offset,
                     nb::handle threads) {
  Place place(registers, operand);
  Members members = membersOf(threads, registers.width);
  Array result = Array::empty({members.count}, NPY_INT64);
  withUnsigned(place.sizeBytes, [&, out = result.data<uint64_t>(), row = place.row](auto zero) {
    using Signed = std::make_signed_t<decltype(zero)>;
    for (int i = 0; i < members.count; ++i)
      out[i] = uint64_t(offset) +
               *reinterpret_cast<Signed *>(row.values + members.index[i] * row.sizeBytes);
  });
  return result.object;
}

template <bool kAsBytes>
nb::object gather(const Registers &registers, nb::handle vector, nb::handle threads) {
  Places places(vector);
  Members members = membersOf(threads, registers.width);
  Array result =
      kAsBytes ? Array::empty({members.count, places.count * places.sizeBytes}, NPY_UINT8)
               : Array::empty({members.count, places.count}, asDType(places.dtype)->type_num, true);
  int64_t across = kAsBytes ? places.sizeBytes : members.count * places.sizeBytes;
  for (int element = 0; element < places.count; ++element)
    transfer<false>(places.row(registers, element), members, places.sizeBytes,
                    result.data() + element * across, result.stride(0));
  return result.object;
}

void scatter(Registers &registers, nb::handle vector, nb::handle values, nb::handle threads,
             nb::handle undefined) {
  Places places(vector);
  Members members = membersOf(threads, registers.width);
  Array array = converted(values, places.dtype);
  int64_t down = broadcast(array, array.rank() - 2, members.count);
  int64_t across = broadcast(array, array.rank() - 1, places.count);
  for (int element = 0; element < places.count; ++element) {
    Registers::Row row = places.row(registers, element);
    transfer<true>(row, members, places.sizeBytes, array.data() + element * across, down);
    Registers::clearMarks(row, members);
  }
  if (undefined.is_none() || !members.count || !places.count)
    return;
  Array flags = Array::of(ATTR(undefined, bytes), NPY_BOOL);
  int64_t flagBytes = flags.size() / members.count / places.count;
  for (int element = 0; element < places.count; ++element) {
    uint8_t *marks = places.row(registers, element).marks, any = 0;
    for (int i = 0; i < members.count; ++i) {
      const uint8_t *own = flags.data() + (i * places.count + element) * flagBytes;
      for (int byte = 0; byte < std::min<int64_t>(flagBytes, 8); ++byte)
        any |= marks[members.index[i]] |= (own[byte] != 0) << byte;
    }
    if (any)
      registers.origins[places.ids.data<int64_t>()[element]] = ATTR(undefined, origin);
  }
}

void mark(Registers &registers, int64_t id, nb::handle marks, nb::handle origin) {
  if (!PyObject_IsTrue(marks.ptr()))
    return;
  nb::bytes codes(ATTR(marks, to_bytes)(registers.width, "little"));
  uint8_t *row = registers.row(id).marks;
  for (int thread = 0; thread < registers.width; ++thread)
    row[thread] |= codes.c_str()[thread];
  registers.origins[id] = nb::borrow(origin);
}

nb::object undefinedCodes(const Registers &registers, nb::handle operand) {
  Place place(registers, operand);
  Array codes = Array::empty({registers.width}, NPY_UINT8);
  std::transform(place.row.marks, place.row.marks + registers.width, codes.data(),
                 [own = place.ownMarks()](uint8_t marks) { return marks & own; });
  return codes.object;
}

nb::object undefinedThreads(const Registers &registers, nb::handle operand, nb::handle threads) {
  Place place(registers, operand);
  Members members = membersOf(threads, registers.width);
  if (!(Registers::marksIn(place.row, members) & place.ownMarks()))
    return nb::int_(0);
  uint8_t flags[kMaxThreads] = {};
  for (int i = 0; i < members.count; ++i)
    flags[members.index[i]] = (place.row.marks[members.index[i]] & place.ownMarks()) != 0;
  return toBits(flags, registers.width);
}

nb::object undefinedBytes(const Registers &registers, nb::handle vector, nb::handle threads) {
  Places places(vector);
  Members members = membersOf(threads, registers.width);
  int first = 0, size = places.sizeBytes;
  while (first < places.count &&
         !(Registers::marksIn(places.row(registers, first), members) & ((1 << size) - 1)))
    ++first;
  if (first == places.count)
    return nb::none();
  Array flags = Array::empty({members.count, places.count * size}, NPY_BOOL);
  for (int element = 0; element < places.count; ++element) {
    const uint8_t *marks = places.row(registers, element).marks;
    for (int i = 0; i < members.count; ++i)
      for (int byte = 0; byte < size; ++byte)
        flags.data()[(i * places.count + element) * size + byte] =
            marks[members.index[i]] >> byte & 1;
  }
  return nb::make_tuple(flags.object, first);
}

} // namespace

Registers::Registers(nb::handle sizesBytes, nb::handle constants, nb::handle bits, int width)
    : width(width), values(allocate(sizesBytes, width)) {
  Array each = Array::of(sizesBytes, NPY_UINT8);
  sizes.assign(each.data(), each.data() + each.size());
  size_t offset = 0;
  for (uint8_t size : sizes)
    offsets.push_back(std::exchange(offset, offset + size * width));
  origins.resize(sizes.size());
  marks.reset(new uint8_t[sizes.size() * width]);
  std::memset(marks.get(), 0xFF, sizes.size() * width);
  Array ids = Array::of(constants, NPY_INT64), literals = Array::of(bits, NPY_UINT64);
  require(ids.size() == literals.size(), "expected a value for each constant");
  for (int64_t i = 0; i < ids.size(); ++i) {
    Row constant = row(ids.data<int64_t>()[i]);
    withUnsigned(constant.sizeBytes, [&](auto zero) {
      using T = decltype(zero);
      std::fill_n(reinterpret_cast<T *>(constant.values), width, T(literals.data<uint64_t>()[i]));
    });
    std::memset(constant.marks, 0, width);
  }
}

uint8_t Registers::marksIn(const Row &row, Members threads) {
  uint8_t any = 0;
  if (threads.isRun()) {
    // Mostly there are none, which the C library sees quickest.
    static const uint8_t kNone[kMaxThreads] = {};
    const uint8_t *marks = row.marks + threads.index[0];
    if (std::memcmp(marks, kNone, threads.count))
      for (int i = 0; i < threads.count; ++i)
        any |= marks[i];
  } else {
    for (int i = 0; i < threads.count; ++i)
      any |= row.marks[threads.index[i]];
  }
  return any;
}

void Registers::clearMarks(const Row &row, Members threads) {
  if (threads.isRun())
    std::memset(row.marks + threads.index[0], 0, threads.count);
  else
    for (int i = 0; i < threads.count; ++i)
      row.marks[threads.index[i]] = 0;
}

nb::object Registers::origin(int64_t id) const {
  return origins.at(id).is_valid() ? origins[id] : nb::int_(id);
}

void bindRegisters(nb::module_ &module) {
  using namespace nb::literals;
  nb::class_<Registers>(module, "Registers")
      .def(nb::init<nb::handle, nb::handle, nb::handle, int>())
      .def_ro("width", &Registers::width)
      .def_prop_ro("data", [](const Registers &registers) { return registers.values.object; })
      .def("read", read)
      .def("write", write)
      .def("uniform", uniform)
      .def("where", where)
      .def("addresses", addresses)
      .def("gather", gather<false>)
      .def("gather_bytes", gather<true>)
      .def("scatter", scatter, "vector"_a, "values"_a, "threads"_a, "undefined"_a = nb::none())
      .def("mark", mark)
      .def("undefined_codes", undefinedCodes)
      .def("undefined_threads", undefinedThreads)
      .def("undefined_bytes", undefinedBytes)
      .def("origin_of", &Registers::origin);
}

} // namespace tilewright::sim
