#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class BuiltInLoss final : public Layer {
 public:
  BuiltInLoss(LossKind kind, const Shape& prediction, const Field& target,
              const CrossEntropyOptions& options)
      : kind_(kind), labelled_(target.dtype == DType::int64) {
    if (kind == LossKind::cross_entropy && !labelled_) {
      support::fail("'{}' holds float targets; declare it with Model::labels, or use mse",
                    target.name);
    }
    const Shape expected(prediction.begin(), prediction.end() - (labelled_ ? 1 : 0));
    if (target.shape != expected) {
      support::fail("'{}' has the shape {}; a prediction of shape {} needs {}", target.name,
                    to_string(target.shape), to_string(prediction), to_string(expected));
    }
    if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
      support::fail("its label smoothing is {}; use a value from 0 to 1, such as 0.1",
                    options.label_smoothing);
    }
    row_.positions = positions_of(prediction);
    row_.outputs = prediction.back();
    row_.weight = options.weight;
    row_.smoothing = options.label_smoothing;
    row_.ignored_label = options.ignore_index.value_or(0);
    if (kind == LossKind::cross_entropy) {
      declare().recipe = options;
    }
    if (options.label_smoothing > 0 || options.ignore_index) {
      declare().settings = fmt::format("{} {}", row_.smoothing, row_.ignored_label);
    }
    declare().classes = prediction.back();
    declare().cost(PassKind::forward) = {20 * static_cast<double>(element_count(prediction))};
  }

  void forward(const Pass& pass) const override {
    core::LossOperands loss = row_;
    loss.rows = pass.rows;
    loss.prediction = pass.inputs[0];
    if (labelled_) {
      loss.labels = static_cast<const std::int64_t*>(pass.inputs[1]);
    } else {
      loss.targets = static_cast<const float*>(pass.inputs[1]);
    }
    if (pass.inputs.size() > 2) {
      loss.row_scales = static_cast<const float*>(pass.inputs[2]);
    }
    loss.scores = static_cast<RowScore*>(pass.output);
    loss.gradient = pass.input_gradients[0];
    if (kind_ == LossKind::cross_entropy) {
      pass.ops->run(core::CrossEntropy{loss});
    } else {
      pass.ops->run(core::MeanSquaredError{loss});
    }
  }

 private:
  LossKind kind_;
  bool labelled_;
  core::LossOperands row_;
};

void append_built_in_loss(Network& network, LossKind kind, Value prediction, Value target,
                          const CrossEntropyOptions& options) {
  append_loss(network, kind, prediction, target, options.weight,
              [&](const std::string& /*name*/, const Shape& shape, const Field& field) {
                return std::make_shared<BuiltInLoss>(kind, shape, field, options);
              });
}

/// A mean over the labels that are not ignored needs their number in the whole batch, which no
/// micro-batch knows. So the latest loss gets a third input, a factor for each row, which the
/// trainer uploads with the batch: see training::CountedBatch.
void add_row_scales(Network& network) {
  Node loss = std::move(network.nodes.back());
  const std::string name = loss.name + ".row_scales";
  loss.inputs.push_back(network.size() - 1);
  network.nodes.back() = {
      .name = name, .kind = NodeKind::target, .field = {name, DType::float32, {}}, .derived = true};
  network.nodes.push_back(std::move(loss));
}

}  // namespace
}  // namespace nn

void Model::cross_entropy(Value logits, Value labels, float weight) {
  cross_entropy(logits, labels, CrossEntropyOptions{.weight = weight});
}

void Model::cross_entropy(Value logits, Value labels, const CrossEntropyOptions& options) {
  nn::append_built_in_loss(*network_, nn::LossKind::cross_entropy, logits, labels, options);
  if (options.ignore_index) {
    nn::add_row_scales(*network_);
  }
}

void Model::mse(Value prediction, Value target, float weight) {
  nn::append_built_in_loss(*network_, nn::LossKind::mse, prediction, target, {.weight = weight});
}

}  // namespace millrace
