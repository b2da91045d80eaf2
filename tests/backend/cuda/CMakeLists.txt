millrace_test(cuda_backend_tests
  SOURCES
    autotune_test.cpp convolutions_test.cpp engines_test.cpp guest_test.cpp inventory_test.cpp
    links_test.cpp offsets_test.cpp traffic_test.cpp
  LINKS millrace_cuda millrace_checks millrace_simgpu millrace_test_support)

# Compiling takes 15 s for each GPU, so the quick tests take one.
function(compiled_engines_test name filter labels)
  add_test(NAME ${name} COMMAND cuda_backend_tests --gtest_brief=1 --gtest_also_run_disabled_tests
    --gtest_filter=*MobileNetV2${filter})
  set_tests_properties(${name} PROPERTIES LABELS "${labels}"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${PROJECT_BINARY_DIR}/tests/driver)
endfunction()
compiled_engines_test(compiled_engines_h100 "*h100" "")
compiled_engines_test(compiled_engines_others "*-*h100" full)

# The kernels once more, as far as PTX.
add_library(millrace_cuda_ptx OBJECT $<TARGET_PROPERTY:millrace_cuda_kernels,SOURCES>)
target_include_directories(millrace_cuda_ptx
  PRIVATE $<TARGET_PROPERTY:millrace_cuda_kernels,INCLUDE_DIRECTORIES>)
target_compile_options(millrace_cuda_ptx PRIVATE -std=c++20 --expt-relaxed-constexpr)
set_target_properties(millrace_cuda_ptx PROPERTIES
  CUDA_PTX_COMPILATION ON CUDA_ARCHITECTURES 90-virtual CUDA_COMPILER_LAUNCHER "")

millrace_test(cuda_ptx_tests SOURCES ptx_test.cpp)
add_dependencies(cuda_ptx_tests millrace_cuda_ptx)
target_compile_definitions(cuda_ptx_tests
  PRIVATE MILLRACE_PTX_FILE="$<TARGET_OBJECTS:millrace_cuda_ptx>")

millrace_test(cublas_loader_test SOURCES cublas_loader_test.cpp LINKS millrace)
target_link_options(cublas_loader_test PRIVATE LINKER:--wrap=dlsym)
target_include_directories(cublas_loader_test SYSTEM PRIVATE ${MILLRACE_CUDA_INCLUDE_DIRS})
