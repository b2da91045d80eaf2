#pragma once

// The files that tests/parity/onnx_networks.py wrote with PyTorch's exporters.

#include <functional>
#include <string>

#include <onnx/onnx_pb.h>

#include "data/scratch.hpp"

namespace millrace::test {

inline std::string exported(const std::string& name) {
  return MILLRACE_TESTS_DIR "/fuzz/corpus/onnx/" + name;
}

/// Writes a changed copy of the older exporter's file, and returns its path.
inline std::string edited(const std::string& path,
                          const std::function<void(onnx::GraphProto&)>& change) {
  onnx::ModelProto proto;
  proto.ParseFromString(read_file(exported("old")));
  change(*proto.mutable_graph());
  write_file(path, proto.SerializeAsString());
  return path;
}

inline onnx::NodeProto& first_node(onnx::GraphProto& graph, const std::string& type) {
  return *std::find_if(graph.mutable_node()->begin(), graph.mutable_node()->end(),
                       [&](const onnx::NodeProto& node) { return node.op_type() == type; });
}

}  // namespace millrace::test
