#pragma once

// What a weights file says about its model, in its metadata and in its tensors' shapes.

#include <millrace/classifier.hpp>

namespace millrace::training {

struct DescribedWeights {
  ModelDescription description;
  std::vector<TensorMap> members;
  std::string last_layer;
};

/// Reads `options.weights`. The description says nothing about classes if the classifier is to be
/// replaced. Throws if the file names another model than the options do.
DescribedWeights read_described_weights(const ClassifierOptions& options);

}  // namespace millrace::training
