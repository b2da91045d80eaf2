#include "onnx/node.hpp"

#include "support/text.hpp"

namespace millrace::onnx_io {

const std::string& Node::input(int index) const {
  if (!has_input(index)) {
    support::fail("its input {} is missing", index);
  }
  return proto_->input(index);
}

const std::string& Node::output() const {
  if (proto_->output_size() == 0) {
    support::fail("it has no output");
  }
  return proto_->output(0);
}

std::string Node::title() const {
  const bool by_output = proto_->name().empty() && proto_->output_size() > 0;
  return fmt::format("the {} node '{}'", type(), by_output ? output() : proto_->name());
}

const onnx::AttributeProto* Node::attribute(const std::string& name) const {
  for (const onnx::AttributeProto& entry : proto_->attribute()) {
    if (entry.name() == name) {
      return &entry;
    }
  }
  return nullptr;
}

std::int64_t Node::integer(const std::string& name, std::int64_t otherwise) const {
  const onnx::AttributeProto* found = attribute(name);
  return found != nullptr ? found->i() : otherwise;
}

Shape Node::integers(const std::string& name, const Shape& otherwise) const {
  const onnx::AttributeProto* found = attribute(name);
  return found != nullptr ? Shape(found->ints().begin(), found->ints().end()) : otherwise;
}

float Node::real(const std::string& name, float otherwise) const {
  const onnx::AttributeProto* found = attribute(name);
  return found != nullptr ? found->f() : otherwise;
}

std::string Node::text(const std::string& name, const std::string& otherwise) const {
  const onnx::AttributeProto* found = attribute(name);
  return found != nullptr ? found->s() : otherwise;
}

void require_support(bool supported, const std::string& what) {
  if (!supported) {
    support::fail(
        "Millrace has no layer for {}; change the network, or build it in C++ with a layer of your "
        "own (docs/guide/custom-layers.md)",
        what);
  }
}

std::size_t axis_of(std::int64_t axis, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  if (axis < -count || axis >= count) {
    support::fail("there is no axis {} among {}", axis, rank);
  }
  return axis < 0 ? axis + count : axis;
}

int small(std::int64_t number) {
  constexpr std::int64_t kMost = 1 << 20;
  if (number < -kMost || number > kMost) {
    support::fail("the size {} is past the limit of {}", number, kMost);
  }
  return static_cast<int>(number);
}

}  // namespace millrace::onnx_io
