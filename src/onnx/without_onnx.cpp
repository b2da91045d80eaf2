#include <millrace/onnx.hpp>

#include "support/text.hpp"

namespace millrace {
namespace {

[[noreturn]] void refuse_onnx() {
  support::fail(
      "this Millrace was built without ONNX; install libonnx-dev and libprotobuf-dev, and build it "
      "again with MILLRACE_ONNX on");
}

}  // namespace

OnnxModel read_onnx(const std::string& /*path*/, const OnnxOptions& /*options*/) {
  refuse_onnx();
}

void write_onnx(const std::string& /*path*/, const Model& /*model*/, const TensorMap& /*weights*/,
                const std::map<std::string, std::string>& /*metadata*/) {
  refuse_onnx();
}

}  // namespace millrace
