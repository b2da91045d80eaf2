if(MILLRACE_HAS_ONNX)
  find_package(Protobuf REQUIRED)
  find_package(ONNX REQUIRED)
  millrace_test(onnx_test SOURCES onnx_test.cpp program_test.cpp ../cli/process.cpp
    LINKS millrace millrace_test_support nlohmann_json::nlohmann_json util onnx_proto
          protobuf::libprotobuf)
  target_compile_definitions(onnx_test PRIVATE MILLRACE_PROGRAM="$<TARGET_FILE:millrace_main>")
  add_dependencies(onnx_test millrace_programs)
endif()
