cmake_minimum_required(VERSION 3.22)
project(millrace VERSION 0.1.0 LANGUAGES CXX
  DESCRIPTION "Trains neural networks across GPUs from C++")

option(MILLRACE_CUDA "Build the CUDA backend if the toolkit, cuDNN and NCCL are found" ON)
option(MILLRACE_REQUIRE_CUDA "Fail if the CUDA backend cannot be built" OFF)
option(MILLRACE_MPI "Support mpirun and srun if MPI is found" ON)
option(MILLRACE_ONNX "Read and write ONNX files if ONNX and Protobuf are found" ON)
option(MILLRACE_PROGRAM "Build the millrace program" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_TESTS "Build the tests and the simulated GPU" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_INSTALL "Take part in cmake --install" ${PROJECT_IS_TOP_LEVEL})
option(MILLRACE_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
endif()

# First, because a parent project may have find modules of the same names.
list(PREPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Targets)
include(ParentProject) # Sets MILLRACE_FMT.
include(CudaSupport) # Sets MILLRACE_HAS_CUDA.

find_package(Threads REQUIRED)
if(NOT TARGET ${MILLRACE_FMT})
  find_package(fmt REQUIRED)
endif()
if(NOT TARGET nlohmann_json::nlohmann_json)
  find_package(nlohmann_json 3 REQUIRED)
endif()

add_subdirectory(src/support)
add_subdirectory(src/core)
add_subdirectory(src/nn)
add_subdirectory(src/onnx) # Sets MILLRACE_HAS_ONNX.
add_subdirectory(src/plan)
add_subdirectory(src/data)
add_subdirectory(src/runtime)
add_subdirectory(src/train)
add_subdirectory(src/report)
add_subdirectory(kernels/cpu)
add_subdirectory(src/backend/cpu)
if(MILLRACE_HAS_CUDA)
  add_subdirectory(kernels/cuda)
  add_subdirectory(src/backend/cuda)
endif()
add_subdirectory(src/backend/mpi)
add_subdirectory(src/backend)
add_subdirectory(src/measure)
add_subdirectory(src/check/layer)
add_subdirectory(src/check/selftest)

# The library without the CUDA kernels and the vendors' libraries. The tests complete it with the
# simulated GPU instead.
add_library(millrace_host INTERFACE)
target_link_libraries(millrace_host INTERFACE
  millrace_report millrace_measure millrace_selftest millrace_layer_check)

# The whole library as archives, for the program and for tests that reach inside it.
add_library(millrace INTERFACE)
target_link_libraries(millrace INTERFACE millrace_host $<TARGET_NAME_IF_EXISTS:millrace_cuda_real>)

include(SharedLibrary) # Defines millrace::millrace, the only target that other projects may link.

if(MILLRACE_PROGRAM OR MILLRACE_TESTS)
  add_subdirectory(src/cli)
endif()

if(MILLRACE_INSTALL)
  include(Install)
  if(PROJECT_IS_TOP_LEVEL)
    include(Packages)
  endif()
endif()

if(MILLRACE_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
