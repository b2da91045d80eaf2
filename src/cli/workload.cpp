#include <algorithm>
#include <cstring>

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

DatasetOptions resolve_data_options(const Request& request, Task task, const WeightsFile& weights) {
  const ModelFacts& asked = request.model;
  const ModelFacts& stored = weights.model;
  if (!asked.class_names.empty() && !stored.class_names.empty() &&
      asked.class_names != stored.class_names) {
    refuse("the weights name other classes than --class-names does; leave that out");
  }
  // Floats without a crop came from a tensor file, on a scale of their own.
  const bool fixes_type = (task == Task::evaluate || request.resumed) &&
                          (weights.input_dtype == DType::uint8 || stored.crop_fraction);
  return {.image_size = asked.image_size ? asked.image_size : stored.image_size,
          .channels = asked.channels ? asked.channels : stored.channels,
          .augment = request.augment,
          .flip = !request.no_flip,
          .crop_fraction = asked.crop_fraction ? asked.crop_fraction : stored.crop_fraction,
          .interpolation = asked.interpolation.value_or(
              stored.interpolation.value_or(DatasetOptions().interpolation)),
          .class_names = asked.class_names.empty() ? stored.class_names : asked.class_names,
          .dtype = fixes_type ? weights.input_dtype : std::nullopt};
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
               ? "a tensor file's images keep their size, and only a folder's become grey, so "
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

/// Weights that do not name their classes say nothing of which output is which.
void require_clear_order(const Request& request, Task task, const Workload& workload) {
  const std::vector<std::string> names = workload.data.train->class_names();
  const std::int64_t outputs = workload.model_options.classes;
  if (task == Task::evaluate && !names.empty() && std::ssize(names) < outputs) {
    refuse(
        "'{}' does not name its {} classes, and the data has only {}, so it is unknown which "
        "outputs are theirs; list all {} in order with --class-names",
        request.weights, outputs, names.size(), outputs);
  }
  const auto by_number = [](const std::string& a, const std::string& b) {
    return ::strverscmp(a.c_str(), b.c_str()) < 0;
  };
  const auto late = std::is_sorted_until(names.begin(), names.end(), by_number);
  if (std::ssize(names) == outputs && late != names.end() && *(late - 1) < *late) {
    refuse(
        "'{0}' does not name its classes, and their order is ambiguous: '{1}' comes before '{2}' "
        "as "
        "text, which is how torchvision sorts, and after it as a number; give the order with "
        "--class-names",
        request.weights, *(late - 1), *late);
  }
}

InputOptions resolve_input(const ModelFacts& asked, Task task, const WeightsFile& stored,
                           const Dataset& data, Console& console) {
  InputOptions input = data.input_options();
  if (stored.input_dtype == input.dtype) {
    input.mean = stored.model.mean;
    input.deviation = stored.model.deviation;
  } else if (stored.input_dtype && asked.mean.empty() && asked.deviation.empty()) {
    const std::string cause = fmt::format("the weights were trained on {} images and these are {}",
                                          to_string(*stored.input_dtype), to_string(input.dtype));
    if (task == Task::evaluate) {
      refuse("{}, so their scale is unknown; give --mean and --deviation (0 and 1 change nothing)",
             cause);
    }
    console.line(cause + ", so the data's own normalisation is used");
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
    stored = read_weights_file(request, console);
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
  workload.data_options = resolve_data_options(request, task, stored);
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
  if ((task == Task::train || task == Task::evaluate) && stored.model.classes &&
      workload.data_options.class_names.empty()) {
    require_clear_order(request, task, workload);
  }
  workload.model_options.input =
      resolve_input(request.model, task, stored, *workload.data.train, console);
  if (task == Task::train && request.data != kSyntheticData) {
    workload.fingerprint = workload.data.train->fingerprint();
  }
  workload.model_options.loss =
      request.loss == "mse" ? models::Loss::mse : models::Loss::cross_entropy;
  return workload;
}

}  // namespace millrace::cli
