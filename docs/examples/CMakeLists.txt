# Builds each source file in this folder as a program. Against an installed Millrace:
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && build/minimal
cmake_minimum_required(VERSION 3.22)
project(millrace_examples LANGUAGES CXX)

if(NOT TARGET millrace::millrace)
  find_package(millrace REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)

# Only the examples with kernels of their own need nvcc.
if(millrace_CUDA_FOUND)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    file(GLOB cuda_sources CONFIGURE_DEPENDS *.cu)
  endif()
endif()

foreach(source IN LISTS sources cuda_sources)
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${source})
  target_link_libraries(example_${name} PRIVATE millrace::millrace)
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name})
endforeach()
