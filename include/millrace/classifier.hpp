#pragma once

// An image classifier together with its data and any stored weights. Weights files carry a
// description of their model, so that they can be scored or trained on with nothing else to say.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/ensemble.hpp>
#include <millrace/models.hpp>
#include <millrace/training.hpp>

namespace millrace {

/// Which model it is, and how its images are prepared. What is unset or empty is open.
struct ModelDescription {
  /// One of models::names(), or a path that ends in ".onnx". That file's weights then serve unless
  /// others are named.
  std::string name{};
  std::optional<Size2d> image_size{};
  std::optional<std::int64_t> channels{};
  std::optional<std::int64_t> classes{};
  std::vector<std::int64_t> widths{};  ///< As in models::Options.
  std::optional<DType> input_dtype{};
  std::vector<float> mean{};  ///< This and the next are as in InputOptions.
  std::vector<float> deviation{};
  std::optional<double> crop_fraction{};  ///< This and the next are as in DatasetOptions.
  std::optional<Interpolation> interpolation{};
  std::vector<std::string> class_names{};  ///< Of its first outputs.
  std::string onnx_digest{};               ///< OnnxModel::digest. `open_classifier` sets it.
};

/// The metadata to save with weights, for a description that `open_classifier` has completed.
[[nodiscard]] std::map<std::string, std::string> to_metadata(const ModelDescription& description);
/// What the metadata of a weights file or a checkpoint says. The classes and widths stay open,
/// since the tensors' shapes give them. Reads the file's header alone. Throws DataError.
[[nodiscard]] ModelDescription read_description(const std::string& path);

/// In place of a path: rows from synthetic_dataset, in the model's sizes.
inline constexpr const char* kSyntheticData = "synthetic";

struct ClassifierOptions {
  /// What it leaves open comes from the weights, and else from the data.
  ModelDescription model{};
  std::string data{};  ///< A path for open_dataset, or kSyntheticData.
  /// A path for read_weights. An ensemble takes its checkpoint, or a file for each member: member 2
  /// of "cnn.safetensors" is "cnn.2.safetensors".
  std::string weights{};
  bool replace_classifier =
      false;  ///< Starts the weights' last layer anew, for the data's classes.
  /// The checkpoint that training will resume. If it exists, it takes the place of `weights`.
  std::string resume{};
  int members = 0;  ///< Of an Ensemble; 0 for a Trainer.
  Purpose purpose = Purpose::train;
  models::Loss loss = models::Loss::cross_entropy;
  bool augment = false;  ///< This and the next are as in DatasetOptions.
  bool flip = true;
  std::int64_t synthetic_rows = 1024;
  WarningHandler on_warning{};
  float label_smoothing = 0;  ///< This and the next are as in models::Options.
  models::LossBuilder custom_loss{};
  /// Opens `data` as images without labels, for `classify`. `purpose` then counts as `evaluate`.
  bool unlabelled = false;
};

struct Classifier {
  ModelDescription description{};  ///< Complete.
  Model model{};
  Splits data{};
  std::vector<TensorMap> weights{};  ///< For each member, if a file was named.
  LoadOptions load_options{};

  /// Gives the trainers `weights`, if there are any. Throws DataError if they do not fit. Joint.
  void load_weights(Members members) const;
};

/// Opens the weights and the data, and builds the model that fits both. Throws InvalidArgument if
/// they contradict each other, or leave it unclear which output is which class.
[[nodiscard]] Classifier open_classifier(const ClassifierOptions& options);

/// Writes the model of `options.weights` with write_onnx, and its description as the metadata. It
/// needs no data.
void export_classifier(const ClassifierOptions& options, const std::string& path);

/// The likeliest class of one image.
struct ImageClass {
  std::string file{};        ///< Dataset::file_of.
  std::string class_name{};  ///< The class's number, if the weights give it no name.
  std::int64_t class_index = 0;
  double probability = 0;  ///< The softmax of the logits; of an ensemble, the members' mean.
};

/// An image that could not be read, or whose logits are not finite.
struct FailedImage {
  std::string file{};
  std::string problem{};
};

struct Predictions {
  std::vector<ImageClass> images{};  ///< In the data's order.
  std::vector<FailedImage> failures{};
};

struct ClassifyOptions {
  LoaderOptions loader{};         ///< The batch, the purpose and the shard are set for you.
  ProgressHandler on_progress{};  ///< What it throws ends the work.
  bool joint = false;             ///< As in ScoreOptions.
};

/// Classifies each image of `classifier.data.train`, with trainers that hold its weights. An image
/// that fails does not stop the others, and the loader's `on_warning` hears of it. Throws DataError
/// if all fail. Waits.
[[nodiscard]] Predictions classify(Members members, const Classifier& classifier,
                                   const ClassifyOptions& options = {});

/// The columns `file`, `class` and `probability`, under a header. Names stay text in a spreadsheet.
[[nodiscard]] std::string to_csv(const Predictions& predictions);

}  // namespace millrace
