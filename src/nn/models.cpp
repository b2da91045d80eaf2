#include <millrace/models.hpp>

#include <array>

#include "nn/head.hpp"
#include "support/text.hpp"

void millrace::nn::add_head(Model& model, Value logits, const models::Options& options) {
  model.output("logits", logits);
  const bool mse = options.loss == models::Loss::mse;
  if (options.label_smoothing != 0 && (options.custom_loss || mse)) {
    support::fail("label smoothing is for the built-in cross-entropy; leave it out with this loss");
  }
  Shape positions = model.shape(logits);
  positions.pop_back();
  if (options.custom_loss) {
    options.custom_loss(model, logits);
  } else if (mse) {
    model.mse(logits, model.labels("labels", positions));
  } else {
    model.cross_entropy(logits, model.labels("labels", positions),
                        {.label_smoothing = options.label_smoothing});
  }
}

namespace millrace::models {
namespace {

Value add_images(Model& model, const Options& options) {
  return model.input("images",
                     {options.image_size.height, options.image_size.width, options.channels},
                     options.input);
}

void add_classifier(Model& model, const std::string& name, Value features, const Options& options) {
  if (options.classes < 1) {
    support::fail("a classifier with {} classes is not possible; use 1 or more", options.classes);
  }
  nn::add_head(model, model.linear(name, features, {.features = options.classes}), options);
}

struct ConvUnit {
  std::string conv;
  std::string norm;
  std::int64_t channels = 0;
  int kernel = 1;
  int stride = 1;
};

Value add_conv_unit(Model& model, Value x, const ConvUnit& unit) {
  x = model.conv2d(unit.conv, x,
                   {.channels = unit.channels,
                    .kernel = unit.kernel,
                    .stride = unit.stride,
                    .padding = unit.kernel / 2,
                    .bias = false,
                    .fan_out_init = true});
  return model.batch_norm(unit.norm, x);
}

Value add_residual_block(Model& model, const std::string& prefix, Value x, bool bottleneck,
                         std::int64_t width, int stride) {
  const std::int64_t channels = bottleneck ? 4 * width : width;
  const int units = bottleneck ? 3 : 2;
  Value y = x;
  for (int unit = 1; unit <= units; ++unit) {
    const int kernel = bottleneck && unit != 2 ? 1 : 3;
    y = add_conv_unit(model, y,
                      {fmt::format("{}conv{}", prefix, unit), fmt::format("{}bn{}", prefix, unit),
                       unit == units ? channels : width, kernel, unit == units - 1 ? stride : 1});
    if (unit < units) {
      y = model.relu(fmt::format("{}relu{}", prefix, unit), y);
    }
  }
  if (stride != 1 || model.shape(x).back() != channels) {
    x = add_conv_unit(model, x,
                      {prefix + "downsample.0", prefix + "downsample.1", channels, 1, stride});
  }
  return model.relu(prefix + "relu", model.add(prefix + "add", y, x));
}

Model resnet(const Options& options, bool bottleneck, const std::array<int, 4>& blocks) {
  if (!options.widths.empty()) {
    support::fail("a ResNet's widths are fixed; give widths only for mlp and cnn");
  }
  Model model;
  Value x = add_conv_unit(model, add_images(model, options), {"conv1", "bn1", 64, 7, 2});
  x = model.max_pool("maxpool", model.relu("relu", x), {.kernel = 3, .stride = 2, .padding = 1});
  for (std::size_t layer = 0; layer < blocks.size(); ++layer) {
    for (int block = 0; block < blocks[layer]; ++block) {
      x = add_residual_block(model, fmt::format("layer{}.{}.", layer + 1, block), x, bottleneck,
                             std::int64_t{64} << layer, layer > 0 && block == 0 ? 2 : 1);
    }
  }
  add_classifier(model, "fc", model.global_average_pool("avgpool", x), options);
  return model;
}

struct ZooEntry {
  const char* name;
  Model (*build)(const Options&);
};

constexpr std::array<ZooEntry, 7> kZoo{{{"mlp", mlp},
                                        {"cnn", cnn},
                                        {"resnet18", resnet18},
                                        {"resnet34", resnet34},
                                        {"resnet50", resnet50},
                                        {"resnet101", resnet101},
                                        {"resnet152", resnet152}}};

}  // namespace

Model mlp(const Options& options) {
  const Shape widths = options.widths.empty() ? Shape{256, 128} : options.widths;
  Model model;
  Value x = model.flatten("flatten", add_images(model, options));
  for (std::size_t i = 0; i < widths.size(); ++i) {
    x = model.linear(fmt::format("fc{}", i + 1), x, {.features = widths[i]});
    x = model.relu(fmt::format("relu{}", i + 1), x);
  }
  add_classifier(model, fmt::format("fc{}", widths.size() + 1), x, options);
  return model;
}

Model cnn(const Options& options) {
  const Shape widths = options.widths.empty() ? Shape{16, 32, 128} : options.widths;
  if (widths.size() != 3) {
    support::fail("cnn was given {} widths; give three: two channel counts and the hidden width",
                  widths.size());
  }
  Model model;
  Value x = add_images(model, options);
  for (int block = 1; block <= 2; ++block) {
    x = model.conv2d(fmt::format("conv{}", block), x,
                     {.channels = widths[block - 1], .kernel = 3, .padding = 1, .bias = false});
    x = model.batch_norm(fmt::format("bn{}", block), x);
    x = model.relu(fmt::format("relu{}", block), x);
    x = model.max_pool(fmt::format("pool{}", block), x);
  }
  x = model.linear("fc1", model.flatten("flatten", x), {.features = widths[2]});
  add_classifier(model, "fc2", model.relu("relu3", x), options);
  return model;
}

Model resnet18(const Options& options) {
  return resnet(options, false, {2, 2, 2, 2});
}

Model resnet34(const Options& options) {
  return resnet(options, false, {3, 4, 6, 3});
}

Model resnet50(const Options& options) {
  return resnet(options, true, {3, 4, 6, 3});
}

Model resnet101(const Options& options) {
  return resnet(options, true, {3, 4, 23, 3});
}

Model resnet152(const Options& options) {
  return resnet(options, true, {3, 8, 36, 3});
}

std::vector<std::string> names() {
  std::vector<std::string> found;
  found.reserve(kZoo.size());
  for (const ZooEntry& entry : kZoo) {
    found.emplace_back(entry.name);
  }
  return found;
}

Model by_name(const std::string& name, const Options& options) {
  for (const ZooEntry& entry : kZoo) {
    if (name == entry.name) {
      return entry.build(options);
    }
  }
  support::fail("there is no model '{}'; choose one of {}", name, support::join(names()));
}

}  // namespace millrace::models
