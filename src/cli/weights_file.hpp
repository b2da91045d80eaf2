#pragma once

// What a weights file says about its model, in its metadata and in its tensors' shapes.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <millrace/tensor.hpp>

#include "cli/job.hpp"

namespace millrace::cli {

struct WeightsFile {
  TensorMap tensors;
  ModelFacts model;
  std::optional<DType> input_dtype;  ///< Of the images that it was trained on.
  std::string classifier;            ///< The last layer.
};

/// The file of `--weights`, or the first member in an ensemble's checkpoint. It says nothing about
/// classes under `--replace-classifier`. Throws if it names another model than the request does.
WeightsFile read_weights_file(const Request& request, Console& console);
/// What the metadata of the checkpoint that is resumed says. It has no tensors.
WeightsFile resumed_weights_file(const Request& request);

std::map<std::string, std::string> weights_metadata(const Workload& workload);

}  // namespace millrace::cli
