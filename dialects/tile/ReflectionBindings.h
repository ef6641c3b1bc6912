// The part of `tilewright_ir._native` that finds ops, and makes and reads types and attributes.

#ifndef TILE_REFLECTION_BINDINGS_H
#define TILE_REFLECTION_BINDINGS_H

#include "Reflection.h"

#include "mlir-c/Dialect/LLVM.h"
#include "mlir/Bindings/Python/Nanobind.h"
#include "mlir/Bindings/Python/NanobindAdaptors.h"

#include <algorithm>
#include <string_view>

/// `root` and the ops inside it, in program order: those with one of `names`, or all for none.
inline nanobind::list walkOps(MlirOperation root, const std::vector<std::string_view> &names) {
  struct Search {
    const std::vector<std::string_view> &names;
    std::vector<MlirOperation> found;
  } search{names, {}};
  auto visit = [](MlirOperation op, void *data) {
    auto &[names, found] = *static_cast<Search *>(data);
    MlirStringRef name = mlirIdentifierStr(mlirOperationGetName(op));
    if (names.empty() || std::count(names.begin(), names.end(), std::string_view(name.data, name.length)))
      found.push_back(op);
    return MlirWalkResultAdvance;
  };
  mlirOperationWalk(root, visit, &search, MlirWalkPreOrder);
  // The usual cast would look these two up again for each op.
  nanobind::object create =
      mlir::python::irModule().attr("Operation").attr(MLIR_PYTHON_CAPI_FACTORY_ATTR);
  nanobind::object opview = nanobind::steal(PyUnicode_InternFromString("opview"));
  nanobind::list views;
  for (MlirOperation op : search.found)
    views.append(nanobind::getattr(create(nanobind::steal(mlirPythonOperationToCapsule(op))), opview));
  return views;
}

inline void defineReflection(nanobind::module_ &module) {
  module.def("walk", &walkOps);
  module.def("buffer_type", [](int space, const std::vector<int64_t> &shape, MlirType element) {
    MlirType type = tileBufferTypeGet(TileSpace(space), shape, element);
    if (mlirTypeIsNull(type))
      throw nanobind::value_error("a buffer needs a memory, and signless integers or floats");
    return type;
  });
  module.def("space_of", [](MlirValue value) { return int(tileSpaceOf(mlirValueGetType(value))); });
  module.def("barriers_type", &tileBarriersTypeGet);
  module.def("barrier_count", &tileBarrierCount);
  module.def("owns_type", &tileOwnsType);
  module.def("layout_attr", &tileLayoutAttrGet);
  module.def("layout_digits", [](MlirAttribute attribute) {
    TileDigits digits;
    if (!tileLayoutDigits(attribute, digits))
      throw nanobind::value_error("this attribute is no layout");
    return digits;
  });
  module.def("declare_attribute",
             [](std::string name, std::vector<std::string> places, std::string form,
                std::string description, int64_t least, int64_t most, std::vector<std::string> words) {
               tileDeclareAttribute(name, {places, form, description, least, most, words});
             });

  // Upstream's C API has these, and its Python bindings do not.
  module.def("llvm_void_type", &mlirLLVMVoidTypeGet);
  module.def("llvm_array_type", &mlirLLVMArrayTypeGet);
  module.def("llvm_function_type", [](MlirType result, const std::vector<MlirType> &parameters) {
    return mlirLLVMFunctionTypeGet(result, parameters.size(), parameters.data(), false);
  });
  module.def("llvm_linkage", [](MlirContext context, bool internal) {
    return mlirLLVMLinkageAttrGet(context, internal ? MlirLLVMLinkageInternal : MlirLLVMLinkageExternal);
  });
}

#endif
