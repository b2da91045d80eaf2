#include "cli/job.hpp"
#include "cli/text.hpp"
#include "cli/values.hpp"
#include "cli/weights_file.hpp"

namespace millrace::cli {
namespace {

constexpr std::int64_t kSyntheticRows = 1024;

/// A ResNet ends in global pooling, so its weights suit any image size.
bool takes_any_image_size(const std::string& model) {
  return model.starts_with("resnet");
}

models::Options resolve_sizes(const ModelFacts& asked, const ModelFacts& stored,
                              const models::Options& fallback) {
  return {.image_size = asked.image_size.value_or(stored.image_size.value_or(fallback.image_size)),
          .channels = asked.channels.value_or(stored.channels.value_or(fallback.channels)),
          .classes = asked.classes.value_or(stored.classes.value_or(fallback.classes)),
          .widths = asked.widths.empty() ? stored.widths : asked.widths};
}

void use_synthetic_data(const Request& request, Task task, const ModelFacts& stored,
                        Workload& workload) {
  const models::Options imagenet;
  const models::Options mnist{.image_size = 28, .channels = 1, .classes = 10};
  const models::Options sizes = resolve_sizes(
      request.model, stored, takes_any_image_size(workload.model_name) ? imagenet : mnist);
  const std::int64_t whole_batches = ((kSyntheticRows - 1) / request.batch + 1) * request.batch;
  workload.model_options = sizes;
  workload.data.train =
      synthetic_dataset({.rows = task == Task::evaluate ? kSyntheticRows : whole_batches,
                         .image_size = sizes.image_size,
                         .channels = sizes.channels,
                         .classes = sizes.classes});
}

DatasetOptions resolve_data_options(const Request& request, const WeightsFile& weights) {
  const ModelFacts& asked = request.model;
  const ModelFacts& stored = weights.model;
  return {.image_size = asked.image_size ? asked.image_size : stored.image_size,
          .channels = asked.channels ? asked.channels : stored.channels,
          .augment = request.augment,
          .flip = !request.no_flip,
          .crop_fraction = asked.crop_fraction ? asked.crop_fraction : stored.crop_fraction,
          .interpolation = asked.interpolation.value_or(
              stored.interpolation.value_or(DatasetOptions().interpolation)),
          .class_names = weights.class_names};
}

Splits open_named_data(const Request& request, Task task, const DatasetOptions& options) {
  try {
    return open_dataset(request.data, options);
  } catch (const DataError& error) {
    const std::string cause = error.what();
    if (task == Task::train && cause.find("not among the model's classes") != std::string::npos) {
      refuse("{}, or train a new classifier with --weights and --replace-classifier", cause);
    }
    throw;
  }
}

void use_stored_data(const Request& request, Task task, ModelFacts stored, Workload& workload) {
  workload.data = open_named_data(request, task, workload.data_options);
  const Dataset& data = *workload.data.train;
  const Shape image = data.fields().front().shape;
  if (image[0] > kMaxCount || image[1] > kMaxCount) {
    refuse("the images of '{}' are {}, which is too large; crop them", request.data,
           to_string(image));
  }
  const models::Options offered{
      .image_size = {static_cast<int>(image[0]), static_cast<int>(image[1])},
      .channels = image[2],
      .classes = data.classes()};
  if (takes_any_image_size(workload.model_name)) {
    stored.image_size.reset();
  }
  const models::Options sizes = resolve_sizes(request.model, stored, offered);
  const Shape wanted{sizes.image_size.height, sizes.image_size.width, sizes.channels};
  if (wanted != image) {
    refuse("the images of '{}' are {} (height, width, channels), but the model takes {}; {}",
           request.data, to_string(image), to_string(wanted),
           request.model.image_size || request.model.channels
               ? "float32 images keep their size and only JPEG and PNG change their channels, so "
                 "leave --image-size and --channels out"
               : "use data like that on which the weights were trained");
  }
  if (data.classes() > sizes.classes) {
    refuse("the label {} in '{}' is out of range for a model with {} classes; {}",
           data.classes() - 1, request.data, sizes.classes,
           stored.classes ? "use data with the weights' classes, or train with --replace-classifier"
                          : fmt::format("use --classes {} or more", data.classes()));
  }
  workload.model_options = sizes;
}

InputOptions resolve_input(const ModelFacts& asked, const WeightsFile& stored, const Dataset& data,
                           Console& console) {
  InputOptions input = data.input_options();
  if (stored.input_dtype == input.dtype) {
    input.mean = stored.model.mean;
    input.deviation = stored.model.deviation;
  } else if (stored.input_dtype && asked.mean.empty() && asked.deviation.empty()) {
    console.warn(fmt::format(
        "the weights were trained on {} images and these are {}, so the stored normalisation is "
        "not applied; set one with --mean and --deviation if they need it",
        to_string(*stored.input_dtype), to_string(input.dtype)));
  }
  if (!asked.mean.empty()) {
    input.mean = asked.mean;
  }
  if (!asked.deviation.empty()) {
    input.deviation = asked.deviation;
  }
  return input;
}

}  // namespace

Workload resolve_workload(const Request& request, Task task, Console& console) {
  Workload workload{.model_name = request.model.name};
  WeightsFile stored;
  if (request.resumed) {
    stored = resumed_weights_file(request);
  } else if (!request.weights.empty()) {
    stored = read_weights_file(request);
    workload.model_name = stored.model.name;
    workload.weights = std::move(stored.tensors);
    workload.classifier = stored.classifier;
  } else if (request.replace_classifier) {
    refuse("--replace-classifier keeps the other layers of some weights; add --weights");
  }
  if (workload.model_name.empty()) {
    refuse("no model was named; add --model with one of {}", joined(models::names()));
  }
  if (request.data.empty()) {
    refuse("no data was named; add --data with a path, or --data {}", kSyntheticData);
  }
  workload.data_options = resolve_data_options(request, stored);
  if (request.data == kSyntheticData) {
    if (request.augment) {
      console.warn("synthetic data is not augmented");
    }
    use_synthetic_data(request, task, stored.model, workload);
  } else {
    use_stored_data(request, task, stored.model, workload);
  }
  if (task == Task::train && stored.model.classes == workload.model_options.classes &&
      workload.data.train->classes() < workload.model_options.classes) {
    console.warn(fmt::format(
        "the weights tell {} classes apart and the data has {}; --replace-classifier would train "
        "a new {} for those",
        workload.model_options.classes, workload.data.train->classes(), stored.classifier));
  }
  if (task == Task::evaluate && stored.class_names.empty() &&
      !workload.data.train->class_names().empty() &&
      workload.data.train->classes() < workload.model_options.classes) {
    console.warn(fmt::format(
        "the weights do not name their {} classes, so the data's {} are taken for the first of "
        "them; if they are others, the score is wrong",
        workload.model_options.classes, workload.data.train->classes()));
  }
  workload.model_options.input =
      resolve_input(request.model, stored, *workload.data.train, console);
  workload.model_options.loss =
      request.loss == "mse" ? models::Loss::mse : models::Loss::cross_entropy;
  return workload;
}

}  // namespace millrace::cli
