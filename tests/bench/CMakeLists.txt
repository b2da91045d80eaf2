# The measuring tools, at sizes that measure nothing: see docs/reference/performance.md.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

millrace_test(microbenchmark_test SOURCES suite_test.cpp ../backend/faulty_device.cpp
  LINKS millrace_benchmarks millrace millrace_test_support)
add_test(NAME microbenchmarks_run
  COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/micro_test.py)

set(script ${CMAKE_CURRENT_SOURCE_DIR}/compare_test.py)
add_test(NAME bench_compare COMMAND Python3::Interpreter -B ${script} Tables Searching OurSide)
add_test(NAME bench_compare_pytorch
  COMMAND ${PROJECT_SOURCE_DIR}/tests/parity/with_torch.sh ${script} SeveralRuns BothSides)
add_test(NAME bench_pytorch_pipeline COMMAND ${PROJECT_SOURCE_DIR}/tests/parity/with_torch.sh
  ${CMAKE_CURRENT_SOURCE_DIR}/torch_pipeline_test.py)
set_tests_properties(microbenchmarks_run bench_compare bench_compare_pytorch PROPERTIES
  ENVIRONMENT MILLRACE_BUILD=${PROJECT_BINARY_DIR} TIMEOUT 1200)
set_tests_properties(bench_compare_pytorch bench_pytorch_pipeline
  PROPERTIES LABELS full SKIP_RETURN_CODE 77)
