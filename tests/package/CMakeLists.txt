# Millrace as other projects get it: the examples, the installed package, the .deb, and as a
# subproject.

set(millrace_CUDA_FOUND ${MILLRACE_HAS_CUDA})
add_subdirectory(${PROJECT_SOURCE_DIR}/docs/examples ${PROJECT_BINARY_DIR}/examples)
get_directory_property(examples DIRECTORY ${PROJECT_SOURCE_DIR}/docs/examples BUILDSYSTEM_TARGETS)
foreach(example IN LISTS examples)
  millrace_warnings(${example})
  target_compile_options(${example} PRIVATE -O0)
  add_test(NAME ${example} COMMAND ${example} WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/examples)
  set_tests_properties(${example} PROPERTIES TIMEOUT 300)
endforeach()
set_tests_properties(example_minimal PROPERTIES PASS_REGULAR_EXPRESSION "accuracy (0.9|1.0)"
  FAIL_REGULAR_EXPRESSION "error")
set_tests_properties(example_ensemble PROPERTIES PASS_REGULAR_EXPRESSION "2[3-5]. of 256 correct")
