#include <millrace/classifier.hpp>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include <millrace/onnx.hpp>

#include "data/class_names.hpp"
#include "support/file.hpp"
#include "support/json.hpp"
#include "support/text.hpp"
#include "support/values.hpp"
#include "train/description.hpp"

namespace millrace {
namespace {

/// A ResNet ends in global pooling, so its weights suit any image size.
bool takes_any_image_size(const std::string& model) {
  return model.starts_with("resnet");
}

/// What `asked` leaves open is taken from `stored`.
ModelDescription combined(ModelDescription asked, const ModelDescription& stored) {
  if (!asked.class_names.empty() && !stored.class_names.empty() &&
      asked.class_names != stored.class_names) {
    support::fail("the weights name other classes than --class-names does; leave that out");
  }
  const auto fill = [](auto& own, const auto& other) {
    if (own == std::remove_reference_t<decltype(own)>()) {
      own = other;
    }
  };
  asked.name = stored.onnx_digest.empty() && !asked.name.empty() ? asked.name : stored.name;
  asked.onnx_digest = stored.onnx_digest;
  asked.image_size = asked.image_size ? asked.image_size : stored.image_size;
  fill(asked.channels, stored.channels);
  fill(asked.classes, stored.classes);
  fill(asked.widths, stored.widths);
  fill(asked.crop_fraction, stored.crop_fraction);
  fill(asked.interpolation, stored.interpolation);
  fill(asked.class_names, stored.class_names);
  return asked;
}

/// The description's sizes, or else those that are usual for the model.
models::Options sizes_of(const ModelDescription& model) {
  const models::Options usual =
      model.name == "mlp" || model.name == "cnn"
          ? models::Options{.image_size = 28, .channels = 1, .classes = 10}
          : models::Options();
  return {.image_size = model.image_size.value_or(usual.image_size),
          .channels = model.channels.value_or(usual.channels),
          .classes = model.classes.value_or(usual.classes),
          .widths = model.widths};
}

Model build_model(const ClassifierOptions& options, const ModelDescription& model,
                  const training::DescribedWeights& stored, const InputOptions& input) {
  const models::Options sizes = sizes_of(model);
  if (!support::names_onnx_file(model.name)) {
    return models::by_name(model.name,
                           {sizes.image_size, sizes.channels, sizes.classes, input, options.loss,
                            sizes.widths, options.label_smoothing, options.custom_loss});
  }
  if (model.channels != stored.description.channels) {
    support::fail("'{}' fixes the channels of its images; leave --channels out", model.name);
  }
  return read_onnx(model.name, {sizes.image_size,
                                sizes.classes == stored.onnx_classes ? std::nullopt : model.classes,
                                input, options.loss, options.label_smoothing, options.custom_loss})
      .model;
}

Splits make_synthetic_data(const ClassifierOptions& options, const ModelDescription& model,
                           const Shape& label_shape = {}) {
  const models::Options sizes = sizes_of(model);
  return {.train = synthetic_dataset({.rows = options.synthetic_rows,
                                      .image_size = sizes.image_size,
                                      .channels = sizes.channels,
                                      .classes = sizes.classes,
                                      .label_shape = label_shape})};
}

/// Of the files that `open_dataset` reads, none has a label for each pixel.
void fit_labels(const ClassifierOptions& options, Classifier& classifier) {
  for (const Field& field : classifier.model.fields()) {
    if (options.custom_loss || field.name != "labels" || field.shape.empty()) {
      continue;
    }
    if (options.data != kSyntheticData) {
      support::fail(
          "'{}' gives a class for each pixel, and '{}' has one for each image; use --data {}, or "
          "train it from C++ with a Dataset of your own",
          classifier.description.name, options.data, kSyntheticData);
    }
    classifier.data = make_synthetic_data(options, classifier.description, field.shape);
  }
}

Splits open_stored_data(const ClassifierOptions& options, const ModelDescription& model,
                        const ModelDescription& stored, bool resumes) {
  // Floats without a crop came from a tensor file, on a scale of their own.
  const bool fixes_type = (options.purpose == Purpose::evaluate || resumes) &&
                          (stored.input_dtype == DType::uint8 || stored.crop_fraction);
  try {
    return open_dataset(options.data,
                        {.image_size = model.image_size,
                         .channels = model.channels,
                         .augment = options.augment,
                         .flip = options.flip,
                         .crop_fraction = model.crop_fraction,
                         .interpolation = model.interpolation.value_or(Interpolation::bilinear),
                         .class_names = model.class_names,
                         .dtype = fixes_type ? stored.input_dtype : model.input_dtype,
                         .unlabelled = options.unlabelled});
  } catch (const data::UnknownClass& error) {
    if (options.purpose == Purpose::train && !stored.class_names.empty()) {
      support::fail<DataError>(
          "{}, or train a new classifier with --weights and --replace-classifier", error.what());
    }
    throw;
  }
}

/// Takes the sizes that are still open from the data, and refuses data that does not fit the rest.
void fit_sizes(const ClassifierOptions& options, const Dataset& data, ModelDescription& model) {
  const Shape image = data.fields().front().shape;
  if (image[0] > support::kMaxCount || image[1] > support::kMaxCount) {
    support::fail("the images of '{}' are {}, which is too large; crop them", options.data,
                  to_string(image));
  }
  if (!model.image_size || (takes_any_image_size(model.name) && !options.model.image_size)) {
    model.image_size = Size2d(static_cast<int>(image[0]), static_cast<int>(image[1]));
  }
  const Shape wanted{model.image_size->height, model.image_size->width,
                     model.channels.value_or(image[2])};
  if (wanted != image) {
    support::fail(
        "the images of '{}' are {} (height, width, channels), but the model takes {}; {}",
        options.data, to_string(image), to_string(wanted),
        options.model.image_size || options.model.channels
            ? "a tensor file's images keep their size, and only a folder's become grey, so "
              "leave --image-size and --channels out"
            : "use data like that on which the weights were trained");
  }
  model.channels = image[2];
  model.classes = model.classes.value_or(data.classes());
  if (options.unlabelled && data.classes() > *model.classes) {
    support::fail("--class-names lists {} classes, and the weights have {} outputs; list theirs",
                  data.classes(), *model.classes);
  }
  if (data.classes() > *model.classes) {
    support::fail("the label {} in '{}' is out of range for a model with {} classes; {}",
                  data.classes() - 1, options.data, *model.classes,
                  options.model.classes
                      ? fmt::format("use --classes {} or more", data.classes())
                      : "use data with the weights' classes, or train with --replace-classifier");
  }
}

/// Weights that do not name their classes say nothing of which output is which.
void require_clear_order(const ClassifierOptions& options, const std::vector<std::string>& names,
                         std::int64_t outputs) {
  if (options.purpose == Purpose::evaluate && !names.empty() && std::ssize(names) < outputs) {
    support::fail(
        "'{}' does not name its {} classes, and the data has only {}, so it is unknown which "
        "outputs are theirs; list all {} in order with --class-names",
        options.weights, outputs, names.size(), outputs);
  }
  const auto by_number = [](const std::string& a, const std::string& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  };
  const auto late = std::is_sorted_until(names.begin(), names.end(), by_number);
  if (std::ssize(names) == outputs && late != names.end() && *(late - 1) < *late) {
    support::fail(
        "'{}' does not name its classes, and their order is ambiguous: '{}' comes before '{}' as "
        "text, which is how torchvision sorts, and after it as a number; give the order with "
        "--class-names",
        options.weights, *(late - 1), *late);
  }
}

InputOptions choose_input(const ClassifierOptions& options, const ModelDescription& stored,
                          const Dataset& data) {
  const ModelDescription& asked = options.model;
  InputOptions input = data.input_options();
  if (stored.input_dtype == input.dtype) {
    input.mean = stored.mean;
    input.deviation = stored.deviation;
  } else if (stored.input_dtype && asked.mean.empty() && asked.deviation.empty()) {
    const std::string cause = fmt::format("the weights were trained on {} images and these are {}",
                                          to_string(*stored.input_dtype), to_string(input.dtype));
    if (options.purpose == Purpose::evaluate) {
      support::fail(
          "{}, so their scale is unknown; give --mean and --deviation (0 and 1 change nothing)",
          cause);
    }
    support::tell(options.on_warning, "{}, so the data's own normalisation is used", cause);
  }
  input.mean = asked.mean.empty() ? input.mean : asked.mean;
  input.deviation = asked.deviation.empty() ? input.deviation : asked.deviation;
  return input;
}

void check_last_layer(ClassifierOptions options, const training::DescribedWeights& stored,
                      const ModelDescription& model, const Dataset& data) {
  const std::optional<std::int64_t> outputs = stored.description.classes;
  if (!outputs || stored.members.empty()) {
    return;
  }
  options.weights = options.weights.empty() ? model.name : options.weights;
  if (outputs != model.classes) {
    support::fail("'{}' has {} classes in its {}, not {}; leave --classes out{}", options.weights,
                  *outputs, stored.last_layer, model.classes.value_or(0),
                  options.purpose == Purpose::train ? ", or add --replace-classifier" : "");
  }
  if (options.purpose == Purpose::train && data.classes() < *outputs) {
    support::tell(
        options.on_warning,
        "the weights tell {} classes apart and the data has {}; --replace-classifier would train "
        "a new {} for those",
        *outputs, data.classes(), stored.last_layer);
  }
  if (model.class_names.empty()) {
    require_clear_order(options, data.class_names(), *outputs);
  }
}

}  // namespace

void Classifier::load_weights(Members members) const {
  for (int member = 0; !weights.empty() && member < members.size(); ++member) {
    members[member].set_weights(weights.at(member), load_options);
  }
}

Classifier open_classifier(const ClassifierOptions& options) {
  if (options.unlabelled && options.weights.empty() &&
      !support::names_onnx_file(options.model.name)) {
    support::fail("there are no weights to classify with; add --weights with a safetensors file");
  }
  if (options.unlabelled && options.purpose != Purpose::evaluate) {
    ClassifierOptions evaluating = options;
    evaluating.purpose = Purpose::evaluate;
    return open_classifier(evaluating);
  }
  const bool resumes = support::exists(options.resume);
  training::DescribedWeights stored = training::read_described_weights(options, resumes);
  ModelDescription model = combined(options.model, stored.description);
  if (model.name.empty()) {
    support::fail("no model was named; add --model with an ONNX file, or one of {}",
                  support::join(models::names()));
  }
  if (options.data.empty()) {
    support::fail("no data was named; add --data with {}",
                  options.unlabelled ? "an image, or a folder of them"
                                     : fmt::format("a path, or --data {}", kSyntheticData));
  }
  if (options.augment && options.data == kSyntheticData) {
    support::tell(options.on_warning, "synthetic data is not augmented");
  }
  const Splits data = options.data == kSyntheticData && !options.unlabelled
                          ? make_synthetic_data(options, model)
                          : open_stored_data(options, model, stored.description, resumes);
  fit_sizes(options, *data.train, model);
  check_last_layer(options, stored, model, *data.train);
  const InputOptions input = choose_input(options, stored.description, *data.train);
  model.input_dtype = input.dtype;
  model.mean = input.mean;
  model.deviation = input.deviation;
  model.crop_fraction = data.crop_fraction;
  model.interpolation = model.interpolation.value_or(Interpolation::bilinear);
  model.class_names = data.train->class_names();
  Classifier classifier{.description = model,
                        .model = build_model(options, model, stored, input),
                        .data = data,
                        .weights = std::move(stored.members),
                        .load_options = options.replace_classifier
                                            ? LoadOptions{.skip = {stored.last_layer}}
                                            : LoadOptions()};
  fit_labels(options, classifier);
  return classifier;
}

void export_classifier(const ClassifierOptions& options, const std::string& path) {
  if (options.weights.empty() || path.empty()) {
    support::fail("an export needs --weights with a safetensors file, and --output");
  }
  const training::DescribedWeights stored = training::read_described_weights(options, false);
  ModelDescription model = combined(options.model, stored.description);
  if (support::same_file(path, model.name)) {
    support::fail(
        "'{}' is the network from which the weights were trained; choose another --output", path);
  }
  const Model network = build_model(options, model, stored, {});
  std::map<std::string, std::string> metadata;
  if (stored.description.input_dtype) {
    model.name = std::filesystem::path(model.name).filename();  // Its folder is nobody's business.
    model.onnx_digest.clear();
    model.input_dtype = stored.description.input_dtype;
    model.mean = stored.description.mean;
    model.deviation = stored.description.deviation;
    metadata = to_metadata(model);
    metadata.erase("format");
  } else if (!model.class_names.empty()) {
    metadata["class_names"] = nlohmann::json(model.class_names).dump();
  }
  write_onnx(path, network, stored.members.front(), metadata);
}

}  // namespace millrace
