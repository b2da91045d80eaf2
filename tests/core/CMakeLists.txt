millrace_test(core_test SOURCES float16_test.cpp random_test.cpp support_test.cpp tensor_test.cpp
  LINKS millrace_test_support)
