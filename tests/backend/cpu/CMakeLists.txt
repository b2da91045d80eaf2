find_package(OpenBLAS REQUIRED)

millrace_test(cpu_device_test
  SOURCES convolution_test.cpp device_test.cpp host_test.cpp product_test.cpp stream_test.cpp
    threads_test.cpp
  LINKS millrace_cpu millrace_test_support OpenBLAS::OpenBLAS)
# The float64 convolutions must be large enough to be cut into tiles.
set_source_files_properties(convolution_test.cpp PROPERTIES
  COMPILE_OPTIONS -O2 SKIP_UNITY_BUILD_INCLUSION ON)
