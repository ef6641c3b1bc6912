cmake_minimum_required(VERSION 3.24)
project(tilewright LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# MLIR and LLVM come from the wheels that pyproject.toml pins. The dialect links against the
# shared libraries that upstream's bindings load, so that both see one copy of MLIR.
foreach(package mlir llvm)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${package}; print(${package}.__path__[0], end='')"
    OUTPUT_VARIABLE ${package}_root COMMAND_ERROR_IS_FATAL ANY)
endforeach()
set(includes "${mlir_root}/include" "${llvm_root}/include")
set(libraries "${mlir_root}/_mlir_libs/libMLIRPythonCAPI.so" "${llvm_root}/lib/libLLVM.so")
set(tblgen "${CMAKE_COMMAND}" -E env "LD_LIBRARY_PATH=${llvm_root}/lib"
           "${mlir_root}/bin/mlir-tblgen")

set(source "${CMAKE_CURRENT_SOURCE_DIR}/dialects/tile")
file(GLOB definitions CONFIGURE_DEPENDS "${source}/*.td")

function(generate output)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${tblgen} "${source}/TileOps.td" -I "${source}" -I "${mlir_root}/include" ${ARGN}
            -o ${output}
    DEPENDS ${definitions})
  set(generated ${generated} ${output} PARENT_SCOPE)
endfunction()

generate(TileDialect.h.inc -gen-dialect-decls -dialect=tile)
generate(TileDialect.cpp.inc -gen-dialect-defs -dialect=tile)
generate(TileTypes.h.inc -gen-typedef-decls -typedefs-dialect=tile)
generate(TileTypes.cpp.inc -gen-typedef-defs -typedefs-dialect=tile)
generate(TileAttrs.h.inc -gen-attrdef-decls -attrdefs-dialect=tile)
generate(TileAttrs.cpp.inc -gen-attrdef-defs -attrdefs-dialect=tile)
generate(TileOps.h.inc -gen-op-decls)
generate(TileOps.cpp.inc -gen-op-defs)
generate(_tile_ops_gen.py -gen-python-op-bindings -bind-dialect=tile)
generate(dialect.md -gen-dialect-doc -dialect=tile)

file(GLOB sources CONFIGURE_DEPENDS "${source}/*.cpp")
list(REMOVE_ITEM sources "${source}/Bindings.cpp")
add_library(dialect STATIC ${sources} ${generated})
# MLIR's headers take most of a small file's time. The generated code is built beside those files.
set_target_properties(dialect PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON)
set_source_files_properties("${source}/Syntax.cpp" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(dialect SYSTEM PUBLIC ${includes} "${CMAKE_CURRENT_BINARY_DIR}")
# The code only parses and verifies, so build time matters more than optimisation.
target_compile_options(dialect PRIVATE -fno-rtti -O1)

nanobind_add_module(_native NB_DOMAIN tilewright "${source}/Bindings.cpp")
target_link_libraries(_native PRIVATE dialect ${libraries})
set_target_properties(_native PROPERTIES
  INSTALL_RPATH "$ORIGIN/../mlir/_mlir_libs;$ORIGIN/../llvm/lib")

install(TARGETS _native LIBRARY DESTINATION tilewright_ir)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_tile_ops_gen.py" "${CMAKE_CURRENT_BINARY_DIR}/dialect.md"
        DESTINATION tilewright_ir/dialects)
install(FILES python/tilewright.pth DESTINATION .)

add_subdirectory(launcher)
add_subdirectory(standin)
add_subdirectory(simulator)
