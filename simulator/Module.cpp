// tilewright.sim._core. Its stub file says what each function does.

#define DEFINES_NUMPY_TABLE
#include "Objects.h"

namespace tilewright::sim {
void bindRegisters(nb::module_ &module);
void bindSteps(nb::module_ &module);
} // namespace tilewright::sim

NB_MODULE(_core, module) {
  using namespace tilewright::sim;
  if (PyArray_ImportNumPyAPI() < 0)
    throw nb::python_error();
  nb::set_leak_warnings(false); // Decoded kernels stay cached as long as the process lives.
  bindRegisters(module);
  bindSteps(module);
}
