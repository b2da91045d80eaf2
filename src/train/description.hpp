#pragma once

// What a weights file says about its model, in its metadata and in its tensors' shapes.

#include <millrace/classifier.hpp>

namespace millrace::training {

struct DescribedWeights {
  ModelDescription description;
  std::vector<TensorMap> members;
  std::string last_layer;
  std::int64_t onnx_classes = 0;  ///< The outputs in an ONNX file itself.
};

/// `path` is for messages.
ModelDescription description_in(const std::map<std::string, std::string>& metadata,
                                const std::string& path);

/// Completes `stored` from the ONNX file that it or the options name, and takes that file's weights
/// if there are no others. Throws if `stored` was made from another file.
void add_onnx_file(const ClassifierOptions& options, bool resumes, DescribedWeights& stored);

/// Reads `options.weights`, or the description alone of `options.resume` if the run `resumes`. It
/// says nothing about classes if the classifier is to be replaced. Throws if the file names another
/// model than the options do.
DescribedWeights read_described_weights(const ClassifierOptions& options, bool resumes);

}  // namespace millrace::training
