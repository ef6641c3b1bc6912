// The Python module `tilewright_ir._native`.

#include "CApi.h"
#include "ReflectionBindings.h"

#include "mlir/Bindings/Python/Nanobind.h"
#include "mlir/Bindings/Python/NanobindAdaptors.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  defineReflection(module);
  module.def("register_dialect", [](MlirDialectRegistry registry) {
    mlirDialectHandleInsertDialect(mlirGetDialectHandle__tile__(), registry);
  });
  module.def("effects", [](MlirOperation op) -> nb::object {
    nb::list found;
    auto visit = [](void *list, bool writes, MlirValue value) {
      nb::object buffer = mlirValueIsNull(value) ? nb::none() : nb::cast(value);
      static_cast<nb::list *>(list)->append(nb::make_tuple(writes, buffer));
    };
    return tileVisitEffects(op, visit, &found) ? nb::object(found) : nb::none();
  });
  module.def("address", [](MlirOperation op) { return reinterpret_cast<uintptr_t>(op.ptr); });
  module.def("is_effect_free", &tileIsEffectFree);
  module.def("is_removable", &tileIsRemovable);
}
