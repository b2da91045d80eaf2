#include "cli/weights_file.hpp"

#include <algorithm>

#include <millrace/checkpoint.hpp>

#include "cli/text.hpp"
#include "cli/values.hpp"
#include "support/json.hpp"

namespace millrace::cli {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr const char* kMetadataVersion = "1";
/// Without the prefix, because any program may write it.
constexpr const char* kClassNamesKey = "class_names";

const std::string& metadata_entry(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  if (found == metadata.end()) {
    refuse("{} is missing", key);
  }
  return found->second;
}

/// None unless the text is a JSON list of strings.
std::vector<std::string> parse_class_names(const std::string& text) {
  std::vector<std::string> names;
  try {
    support::read_json(text, [&](const nlohmann::json& json) { json.get_to(names); });
  } catch (const DataError&) {
    return {};
  }
  return names;
}

void read_metadata(const Metadata& metadata, WeightsFile& file) {
  const auto entry = [&](const char* key) { return metadata_entry(metadata, key); };
  const auto reals = [&](const char* key) {
    return entry(key).empty() ? std::vector<float>() : parse_reals(entry(key));
  };
  file.model = {.name = entry("millrace.model"),
                .image_size = parse_image_size(entry("millrace.image_size")),
                .channels = parse_count(entry("millrace.channels")),
                .mean = reals("millrace.mean"),
                .deviation = reals("millrace.deviation")};
  const bool bytes = parse_choice(entry("millrace.input_dtype"), {"uint8", "float32"}) == 0;
  file.input_dtype = bytes ? DType::uint8 : DType::float32;
  if (metadata.contains("millrace.crop_fraction")) {
    file.model.crop_fraction = parse_real(entry("millrace.crop_fraction"));
  }
  if (metadata.contains("millrace.interpolation")) {
    file.model.interpolation = parse_interpolation(entry("millrace.interpolation"));
  }
}

std::optional<std::int64_t> weight_size(const TensorMap& tensors, const std::string& layer,
                                        std::size_t dimension) {
  const auto found = tensors.find(layer + ".weight");
  if (found == tensors.end() || found->second.shape().size() <= dimension) {
    return std::nullopt;
  }
  return found->second.shape()[dimension];
}

/// Whatever does not show here is named when the tensors are loaded.
void read_shapes(WeightsFile& file) {
  const TensorMap& tensors = file.tensors;
  ModelFacts& model = file.model;
  if (const auto channels = weight_size(tensors, "conv1", 1)) {
    model.channels = channels;
  }
  std::vector<std::string> layers{"fc"};
  if (model.name == "cnn") {
    layers = {"conv1", "conv2", "fc1", "fc2"};
  } else if (model.name == "mlp") {
    layers = {"fc1"};
    while (tensors.contains(fmt::format("fc{}.weight", layers.size() + 1))) {
      layers.push_back(fmt::format("fc{}", layers.size() + 1));
    }
  }
  file.classifier = layers.back();
  std::vector<std::int64_t> outputs;
  for (const std::string& layer : layers) {
    if (const auto size = weight_size(tensors, layer, 0)) {
      outputs.push_back(*size);
    }
  }
  if (outputs.size() == layers.size()) {
    model.classes = outputs.back();
    model.widths.assign(outputs.begin(), outputs.end() - 1);
  }
}

std::string reals_text(const std::vector<float>& values) {
  std::string text;
  for (const float value : values) {
    text += fmt::format("{}{}", text.empty() ? "" : ",", value);
  }
  return text;
}

void read_any_metadata(const Metadata& metadata, const std::string& path, WeightsFile& file) {
  const auto version = metadata.find("millrace.format_version");
  if (version != metadata.end() && version->second != kMetadataVersion) {
    refuse("'{}' has metadata of version {}, and this program reads version {}; upgrade millrace",
           path, version->second, kMetadataVersion);
  }
  const auto names = metadata.find(kClassNamesKey);
  std::vector<std::string> class_names =
      names != metadata.end() ? parse_class_names(names->second) : std::vector<std::string>();
  try {
    if (version != metadata.end()) {
      read_metadata(metadata, file);
      if (names != metadata.end() && class_names.empty()) {
        refuse("{} is not a JSON list of names", kClassNamesKey);
      }
    }
  } catch (const InvalidArgument& error) {
    refuse("the metadata of '{}' is damaged: {}; save the weights again", path, error.what());
  }
  file.model.class_names = std::move(class_names);
}

}  // namespace

WeightsFile read_weights_file(const Request& request, Console& console) {
  const std::string& path = request.weights;
  const std::string& model = request.model.name;
  StoredWeights stored = read_weights(path, console.warning_handler());
  if (stored.models.size() > 1 && request.ensemble == 0) {
    refuse("'{0}' holds an ensemble of {1}; add --ensemble {1}", path, stored.models.size());
  }
  WeightsFile file{.tensors = std::move(stored.models.front()), .model = {.name = model}};
  read_any_metadata(stored.metadata, path, file);
  if (file.model.name.empty()) {
    refuse("'{}' does not say which model it is for; add --model", path);
  }
  if (!model.empty() && file.model.name != model) {
    refuse("'{}' holds the weights of {}, not of {}; leave --model out", path, file.model.name,
           model);
  }
  file.tensors = without_prefix(std::move(file.tensors), models::by_name(file.model.name, {}),
                                console.warning_handler());
  read_shapes(file);
  if (request.replace_classifier) {
    file.model.classes.reset();
    file.model.class_names.clear();
  }
  if (file.model.classes && std::ssize(file.model.class_names) > *file.model.classes) {
    refuse("'{}' names {} classes and has {} outputs; correct its {}", path,
           file.model.class_names.size(), *file.model.classes, kClassNamesKey);
  }
  return file;
}

WeightsFile resumed_weights_file(const Request& request) {
  WeightsFile file;
  read_any_metadata(request.resumed.value().checkpoint.metadata, request.resume, file);
  return file;
}

Metadata weights_metadata(const Workload& workload) {
  const models::Options& options = workload.model_options;
  Metadata metadata{{"format", "pt"},  // Hugging Face's loaders ask for it.
                    {"millrace.format_version", kMetadataVersion},
                    {"millrace.model", workload.model_name},
                    {"millrace.image_size", image_size_text(options.image_size)},
                    {"millrace.channels", std::to_string(options.channels)},
                    {"millrace.input_dtype", to_string(options.input.dtype)},
                    {"millrace.mean", reals_text(options.input.mean)},
                    {"millrace.deviation", reals_text(options.input.deviation)}};
  if (const std::optional<double> fraction = workload.data.crop_fraction) {
    metadata["millrace.crop_fraction"] = fmt::format("{}", *fraction);
    metadata["millrace.interpolation"] = interpolation_text(workload.data_options.interpolation);
  }
  if (const std::vector<std::string> names = workload.data.train->class_names(); !names.empty()) {
    metadata[kClassNamesKey] = nlohmann::json(names).dump();
  }
  return metadata;
}

}  // namespace millrace::cli
