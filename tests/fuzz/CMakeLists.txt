add_library(fuzz_parsers OBJECT parsers.cpp)
millrace_test_defaults(fuzz_parsers)
target_link_libraries(fuzz_parsers PUBLIC millrace_train millrace_onnx)
target_compile_definitions(fuzz_parsers PRIVATE MILLRACE_HAS_ONNX=$<BOOL:${MILLRACE_HAS_ONNX}>)

millrace_test(fuzz_corpus_test SOURCES corpus_test.cpp LINKS fuzz_parsers)

# `./run fuzz` makes such a build.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzzer fuzzer.cpp)
  millrace_test_defaults(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_parsers)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
