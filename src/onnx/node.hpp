#pragma once

// One node of an ONNX graph, and its attributes.

#include <string>

#include "onnx/file.hpp"

namespace millrace::onnx_io {

class Node {
 public:
  explicit Node(const onnx::NodeProto& proto) : proto_(&proto) {}

  [[nodiscard]] const std::string& type() const { return proto_->op_type(); }
  [[nodiscard]] int inputs() const { return proto_->input_size(); }
  [[nodiscard]] bool has_input(int index) const {
    return index < inputs() && !proto_->input(index).empty();
  }
  [[nodiscard]] const std::string& input(int index) const;
  /// The first. Others, such as a dropout's mask, are not computed.
  [[nodiscard]] const std::string& output() const;
  /// "the Conv node 'stem'".
  [[nodiscard]] std::string title() const;

  /// Null if it has none of that name.
  [[nodiscard]] const onnx::AttributeProto* attribute(const std::string& name) const;
  [[nodiscard]] std::int64_t integer(const std::string& name, std::int64_t otherwise) const;
  [[nodiscard]] Shape integers(const std::string& name, const Shape& otherwise = {}) const;
  [[nodiscard]] float real(const std::string& name, float otherwise) const;
  [[nodiscard]] std::string text(const std::string& name, const std::string& otherwise) const;

 private:
  const onnx::NodeProto* proto_;
};

/// Refuses what the node asks for, which `what` names, unless it is `supported`.
void require_support(bool supported, const std::string& what);

/// An axis, which may count from the end, as an index.
[[nodiscard]] std::size_t axis_of(std::int64_t axis, std::size_t rank);

/// A window's size or the like, which must fit a layer's options.
[[nodiscard]] int small(std::int64_t number);

}  // namespace millrace::onnx_io
