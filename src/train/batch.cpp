#include "train/batch.hpp"

#include <algorithm>
#include <cstring>

#include "support/text.hpp"
#include "train/labels.hpp"

namespace millrace::training {
namespace {

const TensorView& checked_field(const Batch& batch, const Field& field) {
  const auto found = batch.find(field.name);
  if (found == batch.end()) {
    std::vector<std::string> names;
    for (const auto& entry : batch) {
      names.push_back(entry.first);
    }
    support::fail<DataError>("the batch has no '{}' (it has: {}); add that field", field.name,
                             support::join(names));
  }
  const TensorView& view = found->second;
  if (view.dtype != field.dtype || view.shape.empty() || view.shape[0] < 0 ||
      !std::equal(view.shape.begin() + 1, view.shape.end(), field.shape.begin(),
                  field.shape.end())) {
    support::fail<DataError>(
        "'{}' is {} of shape {}, but the model takes rows of {} and shape {}; convert the data or "
        "build the model for it (images are rows x height x width x channels)",
        field.name, to_string(view.dtype), to_string(view.shape), to_string(field.dtype),
        to_string(field.shape));
  }
  if (view.data == nullptr && view.shape[0] > 0) {
    support::fail<DataError>("'{}' points to no memory; set its data", field.name);
  }
  return view;
}

void check_labels(const std::string& name, const TensorView& view, const nn::Node& node) {
  const nn::Signature& loss = node.signature();
  const std::int64_t count = element_count(view.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t label = label_at(view, i);
    if ((label < loss.least_label || label >= loss.classes) && label != ignored_label(node)) {
      support::fail<DataError>(
          "row {} of '{}' holds the label {}, outside the model's classes {} to {}; correct the "
          "label or give the model more classes",
          i / (count / view.shape[0]), name, label, loss.least_label, loss.classes - 1);
    }
  }
}

/// What a field has of an upload's rows.
runtime::Borrowed rows_in(const TensorView& field, const planning::Command& upload,
                          std::int64_t offset) {
  const std::int64_t row_bytes = upload.reads[0].bytes() / upload.rows.count;
  const std::int64_t first = std::min(offset + upload.rows.first, field.shape[0]);
  return {static_cast<const std::byte*>(field.data) + first * row_bytes,
          std::min(upload.rows.count, field.shape[0] - first) * row_bytes,
          field.residence == Residence::gpu ? field.gpu : -1, field.residence == Residence::host};
}

}  // namespace

std::optional<std::int64_t> check_batch(const runtime::Resources& resources, const Batch& batch,
                                        bool with_targets) {
  const nn::Network& network = resources.program().network;
  const Field* first = nullptr;
  std::int64_t rows = 0;
  for (const nn::Node& node : network.nodes) {
    if (!resources.local().reads(node.kind == nn::NodeKind::loss ? network.nodes[node.inputs[1]]
                                                                 : node)) {
      continue;
    }
    if (node.kind == nn::NodeKind::input ||
        (with_targets && node.kind == nn::NodeKind::target && !node.derived)) {
      const TensorView& view = checked_field(batch, node.field);
      const std::int64_t own = view.shape[0];
      if (own > 0) {
        resources.first_device().check_residence(node.name, view);
      }
      if (first != nullptr && own != rows) {
        support::fail<DataError>("'{}' has {} rows but '{}' has {}; give each field the same rows",
                                 node.name, own, first->name, rows);
      }
      first = &node.field;
      rows = own;
    } else if (with_targets && node.kind == nn::NodeKind::loss) {
      const Field& target = network.nodes[node.inputs[1]].field;
      if (target.dtype == DType::int64 && batch.at(target.name).residence != Residence::gpu) {
        check_labels(target.name, batch.at(target.name), node);
      }
    }
  }
  return first != nullptr ? std::optional(rows) : std::nullopt;
}

void check_labels_on_gpus(runtime::Executor& executor, const Batch& batch) {
  const nn::Network& network = executor.resources().program().network;
  for (const int loss : network.indices(nn::NodeKind::loss)) {
    const nn::Node& source = network.nodes[network.nodes[loss].inputs[1]];
    const Field& target = source.field;
    if (executor.resources().local().reads(source) && target.dtype == DType::int64 &&
        batch.at(target.name).residence == Residence::gpu) {
      with_labels(executor, batch, network.nodes[loss], [&](const TensorView& labels) {
        check_labels(target.name, labels, network.nodes[loss]);
      });
    }
  }
}

runtime::HostIo upload_io(const runtime::Resources& resources, const Batch& batch,
                          std::int64_t offset, bool with_targets) {
  const nn::Network& network = resources.program().network;
  const auto view_of = [&batch, &local = resources.local(), with_targets](const nn::Node& node) {
    const bool given =
        (with_targets ? node.is_field() : node.kind == nn::NodeKind::input) && local.reads(node);
    return given ? &batch.at(node.name) : nullptr;
  };
  runtime::HostIo io;
  io.fill = [](const planning::Command& upload, std::byte* host) {
    std::memset(host, 0, upload.reads[0].bytes());
  };
  io.borrow = [=, &network](const planning::Command& upload) {
    const TensorView* view =
        upload.payload == planning::Payload::field ? view_of(network.nodes[upload.node]) : nullptr;
    return view != nullptr ? rows_in(*view, upload, offset) : runtime::Borrowed{};
  };
  for (const nn::Node& node : network.nodes) {
    const TensorView* view = view_of(node);
    if (view != nullptr && view->residence != Residence::host && view->owner) {
      io.owners.push_back(view->owner);
    }
  }
  return io;
}

void Score::add(const nn::Network& network, int loss_node, const std::byte* scores,
                std::int64_t rows) {
  const nn::Node& node = network.nodes[loss_node];
  const Field& target = network.nodes[node.inputs[1]].field;
  const bool labelled = target.dtype == DType::int64;
  for (const RowScore& row : std::span(reinterpret_cast<const RowScore*>(scores), rows)) {
    loss += static_cast<double>(node.loss_weight) * row.loss;
    correct += labelled ? row.correct : 0;
  }
  labels += labelled ? rows * element_count(target.shape) : 0;
}

}  // namespace millrace::training
