#include <filesystem>

#include <millrace/checkpoint.hpp>
#include <millrace/onnx.hpp>

#include "support/file.hpp"
#include "support/text.hpp"
#include "train/description.hpp"

namespace millrace::training {
namespace {

void require_same_file(const ClassifierOptions& options, bool resumes, const std::string& path) {
  if (resumes) {
    support::fail(
        "'{}' is not the ONNX file from which '{}' was trained, or has changed since; name the "
        "original with --model, or start a new run with --weights and --model",
        path, options.resume);
  }
  if (options.model.name.empty()) {
    support::fail(
        "'{}' has changed since '{}' was trained from it; if it is still the same network, name it "
        "with --model",
        path, options.weights);
  }
  support::tell(options.on_warning, "'{}' is not the ONNX file from which '{}' was trained", path,
                options.weights);
}

}  // namespace

void add_onnx_file(const ClassifierOptions& options, bool resumes, DescribedWeights& stored) {
  ModelDescription& model = stored.description;
  const std::string path = options.model.name.empty() ? model.name : options.model.name;
  if (!support::exists(path) && !model.name.empty()) {
    support::fail("the network was in '{}', which is missing; say where it is with --model", path);
  }
  OnnxModel file = read_onnx(
      path, {.image_size = options.model.image_size ? options.model.image_size : model.image_size,
             .on_warning = options.purpose == Purpose::train ? options.on_warning : nullptr});
  if (!model.onnx_digest.empty() && model.onnx_digest != file.digest) {
    require_same_file(options, resumes, path);
  }
  if (file.image.size() != 3 || !options.model.widths.empty()) {
    support::fail("'{}' {}", path,
                  file.image.size() != 3 ? "does not take images; train it from C++, with read_onnx"
                                         : "fixes its own widths; leave --widths out");
  }
  stored.last_layer = file.last_layer;
  stored.onnx_classes = file.logits.back();
  std::int64_t classes = file.logits.back();
  if (!stored.members.empty()) {
    TensorMap& given = stored.members[0];
    given = without_prefix(std::move(given), file.model, options.on_warning);
    const auto last = given.find(file.last_layer + ".weight");
    if (last != given.end() && !last->second.shape().empty() &&
        last->second.shape() != file.weights.at(last->first).shape()) {
      classes = last->second.shape()[0];  // They were trained with a new classifier.
    }
  } else if (!resumes) {
    model = description_in(file.metadata, path);
    stored.members.assign(std::max(options.members, 1) - 1, file.weights);
    stored.members.push_back(std::move(file.weights));
    if (options.members > 1 && options.purpose == Purpose::train) {
      support::tell(options.on_warning, "all members start from the weights in '{}'", path);
    }
  }
  model.name = std::filesystem::absolute(path).lexically_normal();
  model.onnx_digest = file.digest;
  model.channels = file.image[2];
  if (!file.any_image_size) {
    model.image_size = Size2d(static_cast<int>(file.image[0]), static_cast<int>(file.image[1]));
  }
  model.classes = resumes ? options.model.classes.value_or(classes) : classes;
}

}  // namespace millrace::training
