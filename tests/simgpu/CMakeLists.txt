# The simulated GPU: see docs/internals/simulated-gpu.md. Link `millrace_simgpu` directly, in
# place of the kernels and the vendors' libraries.
include(CheckCXXSourceRuns)
find_package(Boost REQUIRED COMPONENTS context)

set(profiles)
foreach(name t4 a100 rtx4090 h100 b200)
  file(READ profiles/${name}.json json)
  string(APPEND profiles "{\"${name}\", R\"json(${json})json\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS profiles/${name}.json)
endforeach()
file(CONFIGURE OUTPUT simgpu_profiles.inc CONTENT "@profiles@" @ONLY)

add_library(simgpu_math STATIC math/convolution.cpp math/layout.cpp math/product.cpp)
millrace_defaults(simgpu_math)
target_include_directories(simgpu_math PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(simgpu_math PRIVATE -O3 -ffp-contract=fast)

# Objects, not an archive: the check at exit and the hook into NVTX are linked though none calls them.
add_library(simgpu_machine OBJECT
  machine/access.cpp machine/control.cpp machine/enqueue.cpp machine/machine.cpp machine/memory.cpp
  machine/profile.cpp machine/symbols.cpp machine/timeline.cpp kernel/grid.cpp kernel/launch.cpp
  api/allocation.cpp api/cublas.cpp api/cudnn_descriptors.cpp api/cudnn_execute.cpp api/devices.cpp
  api/graphs.cpp api/nccl.cpp api/nccl_collectives.cpp api/nccl_messages.cpp api/nccl_post.cpp
  api/nvtx.cpp api/streams.cpp api/vendor.cpp)
millrace_defaults(simgpu_machine)
target_include_directories(simgpu_machine PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(simgpu_machine SYSTEM PUBLIC ${MILLRACE_CUDA_INCLUDE_DIRS})
target_compile_definitions(simgpu_machine PRIVATE SIMGPU_CUDNN_LIBRARY="${CUDNN_LIBRARY}")
target_compile_options(simgpu_machine PRIVATE $<IF:$<CONFIG:Debug>,-O1,-O2>)
target_link_libraries(simgpu_machine
  PUBLIC simgpu_math Boost::context Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(simgpu_machine PROPERTIES UNITY_BUILD_BATCH_SIZE 11)

# nvcc fuses multiplications and additions wherever it likes. So does this, if the host can.
set(CMAKE_REQUIRED_QUIET ON)
check_cxx_source_runs(
  "int main() { return !(__builtin_cpu_supports(\"avx2\") && __builtin_cpu_supports(\"fma\")); }"
  SIMGPU_HOST_HAS_FMA)

# Compiles a target's CUDA C++ for the simulated GPU.
function(simgpu_compile_kernels target)
  target_include_directories(${target} BEFORE PRIVATE ${PROJECT_SOURCE_DIR}/tests/simgpu/kernel)
  target_compile_options(${target} PRIVATE
    -Wno-unknown-pragmas -fno-math-errno -ffp-contract=fast
    "$<$<BOOL:${SIMGPU_HOST_HAS_FMA}>:-mavx2;-mfma>")
endfunction()

get_property(kernels GLOBAL PROPERTY MILLRACE_KERNEL_SOURCES)
list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN kernels "" kernels)
file(CONFIGURE OUTPUT simgpu_kernels.cpp CONTENT "@kernels@" @ONLY)

add_library(millrace_simgpu OBJECT ${CMAKE_CURRENT_BINARY_DIR}/simgpu_kernels.cpp)
millrace_defaults(millrace_simgpu)
simgpu_compile_kernels(millrace_simgpu)
# An offset that is narrowed to an int without a cast fails only past 2^31 elements.
target_compile_options(millrace_simgpu PRIVATE $<IF:$<CONFIG:Debug>,-O1,-O2> -Wconversion)
target_link_libraries(millrace_simgpu PUBLIC simgpu_machine)
# An object library passes on another's objects only when it names them.
target_sources(millrace_simgpu INTERFACE $<TARGET_OBJECTS:simgpu_machine>)
set_target_properties(millrace_simgpu PROPERTIES UNITY_BUILD OFF)

millrace_test(simgpu_tests
  SOURCES tests/cublas_test.cpp tests/cudnn_test.cpp tests/kernel_test.cpp tests/nccl_test.cpp
    tests/ordering_test.cpp tests/runtime_test.cpp
  LINKS simgpu_machine)
simgpu_compile_kernels(simgpu_tests)

# Alone in its folder, so that a test can put it on LD_LIBRARY_PATH.
add_library(simgpu_nvml SHARED nvml.cpp)
millrace_defaults(simgpu_nvml)
set_target_properties(simgpu_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/nvml)

# Likewise. It has all the functions of the toolkit's stub, and all but driver.cpp's fail.
find_file(SIMGPU_DRIVER_STUB libcuda.so PATHS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH)
execute_process(COMMAND ${CMAKE_NM} -D --defined-only ${SIMGPU_DRIVER_STUB} OUTPUT_VARIABLE symbols)
string(REGEX MATCHALL " cu[A-Za-z0-9_]+" symbols "${symbols}")
list(TRANSFORM symbols REPLACE "(.+)" "extern \"C\" [[gnu::weak]] int\\1() { return 34@end@ }\n")
list(JOIN symbols "" symbols)
string(REPLACE "@end@" ";" symbols "${symbols}")
file(CONFIGURE OUTPUT failing_driver.cpp CONTENT "// NOLINTBEGIN\n@symbols@// NOLINTEND\n" @ONLY)
add_library(simgpu_driver SHARED driver.cpp ${CMAKE_CURRENT_BINARY_DIR}/failing_driver.cpp)
millrace_defaults(simgpu_driver)
set_target_properties(simgpu_driver PROPERTIES UNITY_BUILD OFF
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/driver)
