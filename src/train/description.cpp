#include "train/description.hpp"

#include <millrace/checkpoint.hpp>

#include "data/safetensors_header.hpp"
#include "support/json.hpp"
#include "support/outputs.hpp"
#include "support/text.hpp"
#include "support/values.hpp"

namespace millrace {
namespace training {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr const char* kMetadataVersion = "1";
/// Without the prefix, because any program may write it.
constexpr const char* kClassNamesKey = "class_names";

/// None unless the metadata has a JSON list of strings.
std::vector<std::string> class_names_in(const Metadata& metadata) {
  std::vector<std::string> names;
  try {
    if (metadata.contains(kClassNamesKey)) {
      support::read_json(metadata.at(kClassNamesKey),
                         [&](const nlohmann::json& json) { json.get_to(names); });
    }
  } catch (const DataError&) {
    return {};
  }
  return names;
}

ModelDescription parse_own_metadata(const Metadata& metadata) {
  const auto entry = [&](const char* key) {
    if (!metadata.contains(key)) {
      support::fail("{} is missing", key);
    }
    return metadata.at(key);
  };
  const auto reals = [&](const char* key) {
    return entry(key).empty() ? std::vector<float>() : support::parse_reals(entry(key));
  };
  const bool bytes =
      support::parse_choice(entry("millrace.input_dtype"), {"uint8", "float32"}) == 0;
  ModelDescription description{
      .name = entry("millrace.model"),
      .image_size = support::parse_image_size(entry("millrace.image_size")),
      .channels = support::parse_count(entry("millrace.channels")),
      .input_dtype = bytes ? DType::uint8 : DType::float32,
      .mean = reals("millrace.mean"),
      .deviation = reals("millrace.deviation"),
      .class_names = class_names_in(metadata)};
  if (metadata.contains("millrace.crop_fraction")) {
    description.crop_fraction = support::parse_real(entry("millrace.crop_fraction"));
  }
  if (metadata.contains("millrace.onnx_digest")) {
    description.onnx_digest = entry("millrace.onnx_digest");
  }
  if (metadata.contains("millrace.interpolation")) {
    description.interpolation = support::parse_interpolation(entry("millrace.interpolation"));
  }
  if (metadata.contains(kClassNamesKey) && description.class_names.empty()) {
    support::fail("{} is not a JSON list of names", kClassNamesKey);
  }
  return description;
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
void read_shapes(DescribedWeights& file) {
  const TensorMap& tensors = file.members.front();
  ModelDescription& model = file.description;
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
  file.last_layer = layers.back();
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

/// From one file, or from a file for each member.
StoredWeights read_members(const ClassifierOptions& options) {
  const auto read = [&](const std::string& path, int expected) {
    StoredWeights stored = read_weights(path, options.on_warning);
    const std::int64_t found = std::ssize(stored.models);
    if (found != expected && options.members == 0) {
      support::fail("'{0}' holds an ensemble of {1}; add --ensemble {1}", path, found);
    }
    if (found != expected) {
      support::fail(
          "'{}' holds {}, not {}; give --ensemble their checkpoint, or a file for each, as '{}'",
          path, support::counted(found, "model"), expected, support::member_path(path, 0));
    }
    return stored;
  };
  const std::string first = support::member_path(options.weights, 0);
  if (options.members == 0 || (support::exists(options.weights) && !support::exists(first))) {
    return read(options.weights, std::max(options.members, 1));
  }
  StoredWeights all = read(first, 1);
  for (int member = 1; member < options.members; ++member) {
    all.models.push_back(
        std::move(read(support::member_path(options.weights, member), 1).models[0]));
  }
  return all;
}

}  // namespace

ModelDescription description_in(const Metadata& metadata, const std::string& path) {
  const auto version = metadata.find("millrace.format_version");
  if (version == metadata.end()) {
    return {.class_names = class_names_in(metadata)};
  }
  if (version->second != kMetadataVersion) {
    support::fail<DataError>(
        "'{}' has metadata of version {}, and this release reads version {}; upgrade millrace",
        path, version->second, kMetadataVersion);
  }
  try {
    return parse_own_metadata(metadata);
  } catch (const InvalidArgument& error) {
    support::fail<DataError>("the metadata of '{}' is damaged: {}; save the weights again", path,
                             error.what());
  }
}

DescribedWeights read_described_weights(const ClassifierOptions& options, bool resumes) {
  const std::string& path = resumes ? options.resume : options.weights;
  const std::string& asked = options.model.name;
  DescribedWeights file;
  ModelDescription& model = file.description;
  if (resumes) {
    model = read_description(path);
  } else if (!path.empty()) {
    StoredWeights stored = read_members(options);
    file = {description_in(stored.metadata, path), std::move(stored.models)};
  }
  if (support::names_onnx_file(asked.empty() ? model.name : asked)) {
    add_onnx_file(options, resumes, file);
  } else if (!file.members.empty()) {
    model.name = model.name.empty() ? asked : model.name;
    if (model.name.empty()) {
      support::fail("'{}' does not say which model it is for; add --model", path);
    }
    if (!asked.empty() && model.name != asked) {
      support::fail("'{}' holds the weights of {}, not of {}; leave --model out", path, model.name,
                    asked);
    }
    file.members[0] = without_prefix(std::move(file.members[0]), models::by_name(model.name, {}),
                                     options.on_warning);
    read_shapes(file);
  } else if (options.replace_classifier && !resumes) {
    support::fail("--replace-classifier keeps the other layers of some weights; add --weights");
  }
  if (options.replace_classifier && !resumes) {
    model.classes.reset();
    model.class_names.clear();
  }
  if (model.classes && std::ssize(model.class_names) > *model.classes) {
    support::fail("'{}' names {} classes and has {} outputs; correct its {}", path,
                  model.class_names.size(), *model.classes, kClassNamesKey);
  }
  return file;
}

}  // namespace training

ModelDescription read_description(const std::string& path) {
  return training::description_in(data::read_header(support::InputFile(path)).metadata, path);
}

std::map<std::string, std::string> to_metadata(const ModelDescription& description) {
  if (!description.image_size || !description.channels || !description.input_dtype) {
    support::fail(
        "a description without an image size, channels and an input type cannot be stored");
  }
  const auto reals_text = [](const std::vector<float>& values) {
    std::string text;
    for (const float value : values) {
      text += fmt::format("{}{}", text.empty() ? "" : ",", value);
    }
    return text;
  };
  const Size2d size = *description.image_size;
  training::Metadata metadata{
      {"format", "pt"},  // Hugging Face's loaders ask for it.
      {"millrace.format_version", training::kMetadataVersion},
      {"millrace.model", description.name},
      {"millrace.image_size", fmt::format("{}x{}", size.height, size.width)},
      {"millrace.channels", std::to_string(*description.channels)},
      {"millrace.input_dtype", to_string(*description.input_dtype)},
      {"millrace.mean", reals_text(description.mean)},
      {"millrace.deviation", reals_text(description.deviation)}};
  if (description.crop_fraction) {
    metadata["millrace.crop_fraction"] = fmt::format("{}", *description.crop_fraction);
    metadata["millrace.interpolation"] =
        support::interpolation_text(description.interpolation.value_or(Interpolation::bilinear));
  }
  if (!description.onnx_digest.empty()) {
    metadata["millrace.onnx_digest"] = description.onnx_digest;
  }
  if (!description.class_names.empty()) {
    metadata[training::kClassNamesKey] = nlohmann::json(description.class_names).dump();
  }
  return metadata;
}

}  // namespace millrace
