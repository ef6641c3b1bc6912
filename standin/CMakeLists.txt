# The library that stands in for CUDA's driver and runtime. It exports every function that their
# headers declare, so that one which is not simulated fails by name.
get_directory_property(folders DIRECTORY "${PROJECT_SOURCE_DIR}/launcher" DEFINITION nvidia_root)
find_path(cuda_include cuda_runtime_api.h PATHS ${folders} NO_DEFAULT_PATH NO_CACHE REQUIRED)

# What nvcc's own code calls, and what CUDA 12 had besides.
set(names __cudaGetKernel __cudaInitModule __cudaLaunchKernel __cudaLaunchKernel_ptsz
    cudaGetDeviceProperties_v2 cudaProfilerStart cudaProfilerStop cudaStreamGetCaptureInfo_v2
    cudaStreamGetCaptureInfo_v2_ptsz cudaThreadExit cudaThreadSynchronize cuProfilerStart
    cuProfilerStop)
foreach(header cuda.h cuda_runtime_api.h)
  file(READ "${cuda_include}/${header}" text)
  string(REGEX MATCHALL "(CUDAAPI|CUDARTAPI) +cu[A-Za-z0-9_]+ *\\(" declared "${text}")
  string(REGEX MATCHALL "#define +cu[A-Za-z0-9_]+ +cu[A-Za-z0-9_]+" renamed "${text}")
  string(REGEX MATCHALL "API_PT(SZ|DS)\\(cu[A-Za-z0-9_]+" per_thread "${text}")
  string(REGEX MATCHALL "cu[A-Za-z0-9_]+" found "${declared};${renamed};${per_thread}")
  list(TRANSFORM per_thread REPLACE "API_PTSZ\\((.*)" "\\1_ptsz")
  list(TRANSFORM per_thread REPLACE "API_PTDS\\((.*)" "\\1_ptds")
  list(APPEND names ${found} ${per_thread})
endforeach()
list(REMOVE_DUPLICATES names)
list(FILTER names EXCLUDE REGEX "^(cuGetProcAddress|cudaGetDriverEntryPoint)")
list(TRANSFORM names REPLACE "(.+)" "FORWARD(\\1)")
list(JOIN names "\n" lines)
file(GENERATE OUTPUT Names.inc CONTENT "${lines}\n")

add_library(standin MODULE Alignment.cpp Entries.cpp Forward.cpp Redirect.cpp)
target_include_directories(standin PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
# Every process of a checked command loads it, so it needs nothing but the C library.
target_compile_options(standin PRIVATE -O0 -fno-exceptions -fno-rtti -fno-threadsafe-statics)
target_link_libraries(standin PRIVATE ${CMAKE_DL_LIBS} pthread)
target_link_options(standin PRIVATE -s LINKER:-soname,libcuda.so.1 LINKER:-Bsymbolic,--as-needed)
set_target_properties(standin PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 CXX_VISIBILITY_PRESET hidden SKIP_BUILD_RPATH ON)
install(TARGETS standin LIBRARY DESTINATION tilewright/standins/cuda)

add_library(cute_dsl_runtime MODULE CuteRuntime.cpp)
target_compile_options(cute_dsl_runtime PRIVATE -O0)
target_link_libraries(cute_dsl_runtime PRIVATE ${CMAKE_DL_LIBS})
target_link_options(cute_dsl_runtime PRIVATE -s)
set_target_properties(cute_dsl_runtime PROPERTIES CXX_VISIBILITY_PRESET hidden)
install(TARGETS cute_dsl_runtime LIBRARY DESTINATION tilewright/standins/cuda)
