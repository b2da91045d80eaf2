if(MILLRACE_ONNX)
  find_package(Protobuf QUIET)
endif()
if(MILLRACE_ONNX AND Protobuf_FOUND)
  find_package(ONNX QUIET)
endif()

if(MILLRACE_ONNX AND ONNX_FOUND)
  find_package(ZLIB REQUIRED)
  millrace_library(millrace_onnx
    SOURCES export.cpp file.cpp folding.cpp import.cpp import_movement.cpp import_pointwise.cpp
            import_weighted.cpp node.cpp
    LINKS millrace_nn)
  target_link_libraries(millrace_onnx PRIVATE onnx_proto protobuf::libprotobuf ZLIB::ZLIB)
  target_compile_options(millrace_onnx PRIVATE $<$<CONFIG:Release>:-O1>) # Halves its build time.
  set(MILLRACE_HAS_ONNX ON PARENT_SCOPE)
else()
  message(STATUS "Building without ONNX: its files will be refused")
  millrace_library(millrace_onnx SOURCES without_onnx.cpp LINKS millrace_nn)
  set(MILLRACE_HAS_ONNX OFF PARENT_SCOPE)
endif()
