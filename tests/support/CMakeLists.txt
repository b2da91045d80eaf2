add_library(millrace_test_support STATIC support.cpp)
millrace_test_defaults(millrace_test_support)
target_link_libraries(millrace_test_support PUBLIC millrace_core GTest::gtest)
# Its loops run over whole networks' weights.
target_compile_options(millrace_test_support PRIVATE -O1)

add_library(millrace_test_networks STATIC networks.cpp)
millrace_test_defaults(millrace_test_networks)
target_link_libraries(millrace_test_networks PUBLIC millrace_plan millrace_test_support)

millrace_test(support_test SOURCES file_test.cpp json_test.cpp text_test.cpp
  LINKS millrace_test_support)
