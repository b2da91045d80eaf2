# A user's own layers and losses. Each test runs on the CPU and, if it is built, the simulated GPU.
set(sources check_test.cpp description_test.cpp gate.cpp layers.cpp training_test.cpp)
if(NOT TARGET millrace_simgpu)
  millrace_test(custom_test SOURCES ${sources} LINKS millrace_test_networks millrace)
  return()
endif()

millrace_test(custom_test SOURCES ${sources} simulated_test.cpp
  LINKS millrace_test_networks millrace_host millrace_simgpu)
simgpu_compile_kernels(custom_test)
target_compile_definitions(custom_test PRIVATE MILLRACE_SIMULATED)

# The manual's example as a user builds it: with nvcc and a CUDA runtime of its own, against the
# shared library. It uses a real GPU if there is one.
set(example ${PROJECT_SOURCE_DIR}/docs/examples/custom_layer.cu)
add_executable(custom_example ${example})
target_compile_options(custom_example PRIVATE $<$<BOOL:${MILLRACE_WERROR}>:--Werror=all-warnings>)
target_link_libraries(custom_example PRIVATE millrace::millrace)
set_target_properties(custom_example PROPERTIES
  OUTPUT_NAME custom_layer RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
add_test(NAME custom_example COMMAND custom_example)

# The same source as C++, so that its kernels run on the simulated GPU.
file(CONFIGURE OUTPUT custom_example_simgpu.cpp @ONLY
  CONTENT "#include \"simgpu/kernel/ordinary_cuda.hpp\"\n#include \"@example@\"\n")
add_executable(custom_example_simgpu ${CMAKE_CURRENT_BINARY_DIR}/custom_example_simgpu.cpp)
millrace_test_defaults(custom_example_simgpu)
simgpu_compile_kernels(custom_example_simgpu)
target_link_libraries(custom_example_simgpu PRIVATE millrace_host millrace_simgpu)
add_test(NAME custom_example_simgpu COMMAND custom_example_simgpu)
set_tests_properties(custom_example_simgpu PROPERTIES
  ENVIRONMENT SIMGPU_PLAIN_POINTERS=1 FAIL_REGULAR_EXPRESSION "on cpu")
set_target_properties(custom_example_simgpu PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
