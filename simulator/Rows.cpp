// Moves rows of bytes, all of one width, to and from any offsets in a memory.

#include "Objects.h"

#include <algorithm>

namespace tilewright::sim {
namespace {

/// Rows that are known to lie inside a memory.
class Rows {
public:
  Rows(nb::handle bytes, nb::handle offsets, int64_t width, bool writes = false)
      : starts(Array::of(offsets, NPY_INT64)), count(starts.size()), width(width),
        memory(nb::borrow(bytes)) {
    require(memory.rank() == 1 && memory.itemBytes() == 1 && PyArray_ISCARRAY_RO(memory.get()) &&
                (!writes || PyArray_ISWRITEABLE(memory.get())),
            "expected a memory");
    const int64_t *each = starts.data<int64_t>();
    int64_t last = memory.size() - width, outside = width;
    for (int64_t row = 0; row < count; ++row)
      outside |= each[row] | int64_t(uint64_t(last) - each[row]);
    require(outside >= 0, "a row is out of bounds");
  }

  /// Calls `action` with each row's number, its bytes and its width. A common width is a constant.
  template <class Action> void each(Action action) const {
    auto loop = [&, base = memory.data(), at = starts.data<int64_t>()](auto size) {
      for (int64_t row = 0, rows = count; row < rows; ++row)
        action(row, base + at[row], size);
    };
    if (width == 16)
      loop(std::integral_constant<int64_t, 16>());
    else if (width == 4)
      loop(std::integral_constant<int64_t, 4>());
    else
      loop(width);
  }

  const Array starts;
  const int64_t count, width;

private:
  Array memory;
};

nb::object offsetsWithin(nb::handle given, int64_t low, int64_t high, int64_t align,
                         int64_t shift) {
  Array addresses = Array::of(given, NPY_INT64);
  int64_t count = addresses.size();
  Array offsets = Array::empty({count}, NPY_INT64);
  const uint64_t *in = addresses.data<uint64_t>();
  uint64_t *out = offsets.data<uint64_t>(), outside = 0, bits = 0;
  for (int64_t row = 0; row < count; ++row) {
    outside |= (in[row] - low) | (high - in[row]);
    bits |= in[row];
    out[row] = in[row] + shift;
  }
  return low > high || outside >> 63 || bits & (align - 1) ? nb::none() : offsets.object;
}

nb::object takeRows(nb::handle memory, nb::handle starts, int64_t width) {
  Rows rows(memory, starts, width);
  Array result = Array::empty({rows.count, width}, PyArray_TYPE((PyArrayObject *)memory.ptr()));
  rows.each([out = result.data()](int64_t row, uint8_t *bytes, auto size) {
    std::memcpy(out + row * size, bytes, size);
  });
  return result.object;
}

Array rowsToStore(nb::handle data) {
  Array given(nb::borrow(data)), values = Array::of(data, PyArray_TYPE(given.get()));
  require(values.rank() == 2 && values.itemBytes() == 1, "expected rows of bytes");
  return values;
}

template <bool kCompares>
nb::object putRows(nb::handle memory, nb::handle starts, nb::handle data) {
  Array values = rowsToStore(data);
  Rows rows(memory, starts, values.extent(1), true);
  require(values.extent(0) == rows.count, "expected bytes for each row");
  const uint8_t *in = values.data();
  auto put = [=](int64_t row, uint8_t *bytes, auto size) {
    std::memmove(bytes, in + row * size, size);
  };
  if (!kCompares)
    return rows.each(put), nb::none();
  Array unchanged = Array::empty({rows.count}, NPY_BOOL);
  rows.each([=, flags = unchanged.data()](int64_t row, uint8_t *bytes, auto size) {
    flags[row] = !std::memcmp(bytes, in + row * size, size);
  });
  rows.each(put);
  bool collides = false;
  rows.each([&](int64_t row, uint8_t *bytes, auto size) {
    collides |= std::memcmp(bytes, in + row * size, size) != 0;
  });
  return nb::make_tuple(unchanged.object, collides);
}

void fillRows(nb::handle flags, nb::handle starts, int64_t width, bool value) {
  Rows(flags, starts, width, true).each([=](int64_t, uint8_t *bytes, auto size) {
    std::memset(bytes, value, size);
  });
}

bool rowsAreAll(nb::handle flags, nb::handle starts, int64_t width, bool value) {
  uint64_t expected = value ? 0x0101010101010101 : 0, differences = 0;
  Rows(flags, starts, width).each([&](int64_t, uint8_t *bytes, auto size) {
    int64_t at = 0;
    for (uint64_t word; at + 8 <= size; at += 8) {
      std::memcpy(&word, bytes + at, 8);
      differences |= word ^ expected;
    }
    for (; at < size; ++at)
      differences |= bytes[at] ^ value;
  });
  return !differences;
}

} // namespace

void bindRows(nb::module_ &module) {
  module.def("offsets_within", offsetsWithin);
  module.def("take_rows", takeRows);
  module.def("put_rows", putRows<false>);
  module.def("put_rows_and_compare", putRows<true>);
  module.def("fill_rows", fillRows);
  module.def("rows_are_all", rowsAreAll);
}

} // namespace tilewright::sim
