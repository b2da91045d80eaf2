# The microbenchmarks run it at full size, so it is optimised.
add_library(millrace_test_reference STATIC reference.cpp reference_norm.cpp reference_pointwise.cpp reference_training.cpp)
millrace_defaults(millrace_test_reference)
target_include_directories(millrace_test_reference PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(millrace_test_reference PRIVATE -O1)
target_link_libraries(millrace_test_reference PUBLIC millrace_checks)

# One suite for every backend. Each program adds a subject_*.cpp that says which devices it tests.
millrace_test_objects(backend_suite
  SOURCES device_test.cpp primitives_test.cpp promises_test.cpp suite.cpp
  LINKS millrace_test_reference millrace_test_support)

# With the tests of the device list and of the self-test, which need the CPU device alone.
millrace_test(backend_suite_cpu
  SOURCES subject_cpu.cpp device_list_test.cpp faulty_device.cpp selftest_test.cpp
  LINKS backend_suite millrace_selftest $<TARGET_NAME_IF_EXISTS:millrace_cuda_real>)

if(MILLRACE_HAS_CUDA)
  millrace_test_objects(backend_subject_cuda SOURCES subject_cuda.cpp LINKS millrace_cuda)
  millrace_test(backend_suite_gpu LINKS backend_suite backend_subject_cuda millrace_cuda_real)
  set_tests_properties(backend_suite_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")
  millrace_test(backend_suite_simgpu LINKS backend_suite backend_subject_cuda millrace_simgpu)
  set_tests_properties(backend_suite_simgpu PROPERTIES FAIL_REGULAR_EXPRESSION "no usable GPU")

  millrace_test(selftest_command_test SOURCES selftest_command_test.cpp
    LINKS millrace_cli millrace_simgpu)
endif()
