# The launch path. Python's module and the library that exports copy share one core, which needs
# only the headers of CUDA, and finds the driver when it first launches.
foreach(package nvidia tvm_ffi)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as util; print(end=';'.join(
util.find_spec('${package}').submodule_search_locations))"
    OUTPUT_VARIABLE ${package}_root COMMAND_ERROR_IS_FATAL ANY)
endforeach()
list(TRANSFORM nvidia_root APPEND /cu13/include)

add_library(launching OBJECT Code.cpp Driver.cpp Route.cpp Workspaces.cpp)
target_include_directories(launching SYSTEM PUBLIC ${nvidia_root})
target_link_libraries(launching PUBLIC ${CMAKE_DL_LIBS})
# Hosts that guard against speculation are slow at every indirect jump.
target_compile_options(launching PUBLIC -fno-jump-tables -fno-plt)

nanobind_add_module(_launcher NOMINSIZE NB_DOMAIN tilewright Bindings.cpp Frameworks.cpp)
target_link_libraries(_launcher PRIVATE launching)

add_library(exported MODULE Exported.cpp)
target_include_directories(exported SYSTEM PRIVATE "${tvm_ffi_root}/include")
target_link_libraries(exported PRIVATE launching "${tvm_ffi_root}/lib/libtvm_ffi.so")
# Without a build ID, two exports are never taken for one another.
target_link_options(exported PRIVATE -s LINKER:--build-id=none)

set_target_properties(launching exported PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  UNITY_BUILD ON SKIP_BUILD_RPATH ON)
install(TARGETS _launcher exported LIBRARY DESTINATION tilewright/runtime)
