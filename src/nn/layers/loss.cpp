#include "nn/layers/layers.hpp"
#include "support/text.hpp"

namespace millrace {
namespace nn {
namespace {

class BuiltInLoss final : public Layer {
 public:
  BuiltInLoss(LossKind kind, const Shape& prediction, const Field& target, float weight)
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
    row_.positions = positions_of(prediction);
    row_.outputs = prediction.back();
    row_.weight = weight;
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
                          float weight) {
  append_loss(network, kind, prediction, target, weight,
              [&](const std::string& /*name*/, const Shape& shape, const Field& field) {
                return std::make_shared<BuiltInLoss>(kind, shape, field, weight);
              });
}

}  // namespace
}  // namespace nn

void Model::cross_entropy(Value logits, Value labels, float weight) {
  nn::append_built_in_loss(*network_, nn::LossKind::cross_entropy, logits, labels, weight);
}

void Model::mse(Value prediction, Value target, float weight) {
  nn::append_built_in_loss(*network_, nn::LossKind::mse, prediction, target, weight);
}

}  // namespace millrace
