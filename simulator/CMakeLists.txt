# The simulator's inner loops. They know nothing of MLIR or CUDA.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_DOMAIN tilewright ${sources})
target_link_libraries(_core PRIVATE Python::NumPy)
# A product and a sum round twice unless PTX fuses them, and registers are read as several types.
target_compile_options(_core PRIVATE -O2 -ffp-contract=off -fno-math-errno -fno-trapping-math
                       -fno-strict-aliasing -ftree-vectorize)
# Python's headers take most of a file's time.
set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(Kernels.cpp Module.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
install(TARGETS _core LIBRARY DESTINATION tilewright/sim)
