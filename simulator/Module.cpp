// tilewright.sim._core. Its stub file says what each function does.

#define DEFINES_NUMPY_TABLE
#include "Objects.h"

namespace tilewright::sim {
void bindClock(nb::module_ &module);
void bindHalfProducts(nb::module_ &module);
void bindInstructions(nb::module_ &module);
void bindOrder(nb::module_ &module);
void bindPartition(nb::module_ &module);
void bindProducts(nb::module_ &module);
void bindRegisters(nb::module_ &module);
void bindRows(nb::module_ &module);
void bindScanner(nb::module_ &module);
void bindShadow(nb::module_ &module);
void bindSteps(nb::module_ &module);
} // namespace tilewright::sim

NB_MODULE(_core, module) {
  using namespace tilewright::sim;
  if (PyArray_ImportNumPyAPI() < 0)
    throw nb::python_error();
  nb::set_leak_warnings(false); // Decoded kernels stay cached as long as the process lives.
  bindClock(module);
  bindHalfProducts(module);
  bindInstructions(module);
  bindOrder(module);
  bindPartition(module);
  bindProducts(module);
  bindRegisters(module);
  bindRows(module);
  bindScanner(module);
  bindShadow(module);
  bindSteps(module);
}
