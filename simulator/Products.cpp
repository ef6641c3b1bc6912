// Moves the elements of the tensor cores' matrices between their layouts.

#include "Objects.h"

namespace tilewright::sim {
namespace {

nb::object lookUp(nb::handle given, nb::handle data) {
  Array table = Array::of(given, NPY_FLOAT32), raw(nb::borrow(data));
  Array codes = Array::of(data, PyArray_TYPE(raw.get()));
  int codeBytes = table.size() == 256 ? 1 : 2;
  require(table.size() == 1 << 8 * codeBytes, "expected a value for each code");
  std::vector<npy_intp> shape(PyArray_DIMS(codes.get()), PyArray_DIMS(codes.get()) + codes.rank());
  require(!shape.empty() && shape.back() * codes.itemBytes() % codeBytes == 0, "expected codes");
  shape.back() = shape.back() * codes.itemBytes() / codeBytes;
  Array result(owned(PyArray_EMPTY(shape.size(), shape.data(), NPY_FLOAT32, false)));
  const uint32_t *values = table.data<uint32_t>();
  uint32_t *out = result.data<uint32_t>();
  auto decode = [&](auto *in) {
    for (int64_t i = 0, count = result.size(); i < count; ++i)
      out[i] = values[in[i]];
  };
  codeBytes == 1 ? decode(codes.data<uint8_t>()) : decode(codes.data<uint16_t>());
  return result.object;
}

/// A thread holds neighbours in a row. Four threads go along a row, and eight such quads down.
/// Then come the thread's next elements: first further down, and then further along.
template <bool kToThreads, class T>
void arrange(T *matrices, T *elements, int64_t warps, int64_t rows, int64_t columns, int64_t run,
             int64_t threadStep, int64_t elementStep) {
  for (int64_t warp = 0; warp < warps; ++warp) {
    T *own = elements + warp * kWarpThreads * threadStep;
    for (int64_t column = 0; column < columns; column += 4 * run)
      for (int64_t row = 0; row < rows; row += 8)
        for (int64_t within = 0; within < run; ++within, own += elementStep) {
          T *corner = matrices + (warp * rows + row) * columns + column + within;
          for (int quad = 0; quad < 8; ++quad)
#pragma GCC unroll 4
            for (int lane = 0; lane < 4; ++lane) {
              T &cell = corner[quad * columns + lane * run],
                &held = own[(4 * quad + lane) * threadStep];
              (kToThreads ? held : cell) = kToThreads ? cell : held;
            }
        }
  }
}

nb::object asAOperand(nb::handle given, int64_t run, int64_t rows) {
  Array elements(nb::borrow(given));
  require(elements.rank() == 2 && PyArray_ISALIGNED(elements.get()) && run > 0 && rows > 0 &&
              rows % 8 == 0 && elements.extent(0) % kWarpThreads == 0 &&
              elements.extent(1) % (run * rows / 8) == 0,
          "the elements do not fill matrices");
  int64_t warps = elements.extent(0) / kWarpThreads, size = elements.itemBytes();
  int64_t columns = elements.extent(1) * kWarpThreads / rows;
  Array result = Array::empty({warps, rows, columns}, PyArray_TYPE(elements.get()));
  withUnsigned(size, [&](auto zero) {
    using T = decltype(zero);
    arrange<false>(result.data<T>(), elements.data<T>(), warps, rows, columns, run,
                   elements.stride(0) / size, elements.stride(1) / size);
  });
  return result.object;
}

nb::object asFragments(nb::handle given) {
  int type = PyArray_TYPE(Array(nb::borrow(given)).get());
  Array matrices = Array::of(given, type);
  require(matrices.rank() == 3 && matrices.extent(1) % 8 == 0 && matrices.extent(2) % 8 == 0,
          "the matrices do not fill fragments");
  int64_t warps = matrices.extent(0), rows = matrices.extent(1), columns = matrices.extent(2);
  // Elements come first in memory, as they do in the register file.
  Array result = Array::empty({warps * kWarpThreads, rows * columns / kWarpThreads}, type, true);
  withUnsigned(matrices.itemBytes(), [&](auto zero) {
    using T = decltype(zero);
    arrange<true>(matrices.data<T>(), result.data<T>(), warps, rows, columns, 2, 1,
                  warps * kWarpThreads);
  });
  return result.object;
}

} // namespace

void bindProducts(nb::module_ &module) {
  module.def("look_up", lookUp);
  module.def("as_a_operand", asAOperand);
  module.def("as_fragments", asFragments);
}

} // namespace tilewright::sim
