find_package(benchmark REQUIRED)

add_library(millrace_benchmarks STATIC copies.cpp kernels.cpp latency.cpp planning.cpp primitive.cpp
  products.cpp registry.cpp steps.cpp suite.cpp target.cpp)
millrace_defaults(millrace_benchmarks)
target_compile_options(millrace_benchmarks PRIVATE -O0) # What is timed is in the library.
target_link_libraries(millrace_benchmarks
  PUBLIC millrace_host millrace_test_reference benchmark::benchmark)

function(millrace_benchmark_program target simulated)
  add_executable(${target} main.cpp)
  millrace_defaults(${target})
  target_compile_definitions(${target} PRIVATE MILLRACE_SIMULATED=${simulated})
  target_link_libraries(${target} PRIVATE millrace_benchmarks ${ARGN})
endfunction()

millrace_benchmark_program(device_bench false millrace)

if(MILLRACE_HAS_CUDA)
  millrace_benchmark_program(device_bench_simgpu true millrace_simgpu)
endif()

add_executable(loader_bench loader.cpp)
millrace_defaults(loader_bench)
target_compile_options(loader_bench PRIVATE -O0)
target_link_libraries(loader_bench PRIVATE millrace benchmark::benchmark)
