// Each distinct convolution of ResNet-50, and its classifier, in each pass that a step runs.

#include <algorithm>

#include <fmt/core.h>

#include <millrace/models.hpp>
#include <millrace/plan.hpp>

#include "bench/families.hpp"
#include "bench/primitive.hpp"

namespace millrace::bench {
namespace {

constexpr std::pair<core::PassKind, const char*> kPasses[] = {
    {core::PassKind::forward, "forward"},
    {core::PassKind::input_gradient, "input_gradient"},
    {core::PassKind::weight_gradient, "weight_gradient"}};

struct Convolution {
  core::ConvShape shape;
  int layers = 0;  ///< That have this shape.
};

/// In the order of the model, so the stem is the first.
std::vector<Convolution> resnet50_convolutions(const Target& target) {
  std::vector<Convolution> found{{target.stem(), 1}};
  const auto convolve = [&](const core::ImageShape& x, std::int64_t channels, int side,
                            int stride) {
    const core::ConvShape shape{x,
                                target.activation(1, channels).channels,
                                {side, side, stride, stride, side / 2, side / 2}};
    const auto known = std::find_if(found.begin(), found.end(),
                                    [&](const Convolution& each) { return each.shape == shape; });
    ++(known == found.end() ? found.emplace_back(Convolution{shape}) : *known).layers;
    return shape.output();
  };
  core::ImageShape x = target.activation(56, 64);
  std::int64_t width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      const int stride = block == 0 && width > 64 ? 2 : 1;
      const core::ImageShape narrow = convolve(convolve(x, width, 1, 1), width, 3, stride);
      if (block == 0) {
        convolve(x, 4 * width, 1, stride);
      }
      x = convolve(narrow, 4 * width, 1, 1);
    }
    width *= 2;
  }
  return found;
}

/// The workspace decides which engines a device can choose from.
std::int64_t planned_workspace(const Target& target) {
  if (target.tiny()) {
    return 0;
  }
  const Model model = models::resnet50({.image_size = target.image_size()});
  return plan(model, {.batch = target.rows(), .precision = target.precision()})
      .options()
      .workspace_bytes;
}

void add_product(Target& target, const char* family, const std::string& name,
                 const checks::Case& entry, int layers, std::int64_t workspace = 0) {
  target.add(family, name, [&target, entry, layers, workspace] {
    const double ceiling = target.large_gemm().rate();
    checks::Call call = checks::make_call(entry, target.precision());
    return Measurement{
        time_primitive(target, entry, call, workspace > 0 ? workspace : planned_workspace(target))
            .seconds,
        Unit::flops,
        product_flops(entry),
        ceiling,
        {{"layers", layers}}};
  });
}

}  // namespace

void add_own_products(Target& target, const Settings& settings) {
  for (const std::vector<int>& n : settings.convolutions) {
    const int side = n[5];
    Model model;  // It checks the sizes, and its plan gives the workspace that a step would have.
    const Value y = model.conv2d(
        "--conv", model.input("x", {n[1], n[2], n[3]}),
        {.channels = n[4], .kernel = side, .stride = n[6], .padding = side / 2, .groups = n[7]});
    model.mse(y, model.target("y", model.shape(y)));
    const std::int64_t workspace = plan(model, {.batch = n[0]}).options().workspace_bytes;
    const core::ConvShape shape{
        {n[0], n[1], n[2], n[3]}, n[4], {side, side, n[6], n[6], side / 2, side / 2}, n[7]};
    for (const auto& [pass, pass_name] : kPasses) {
      add_product(target, "conv",
                  fmt::format("{0}/{1}-{2}x{2}s{3}-{4}g{5}", pass_name, shape_text(shape.input),
                              side, n[6], n[4], n[7]),
                  checks::ConvCase{shape, pass}, 1, workspace);
    }
  }
  for (const std::vector<int>& n : settings.linears) {
    for (const auto& [pass, pass_name] : kPasses) {
      add_product(target, "linear", fmt::format("{}/{}x{}-{}", pass_name, n[0], n[1], n[2]),
                  checks::LinearCase{{n[0], n[1], n[2]}, pass}, 1);
    }
  }
}

void add_products(Target& target) {
  const std::vector<Convolution> convolutions = resnet50_convolutions(target);
  for (const auto& [shape, layers] : convolutions) {
    for (const auto& [pass, pass_name] : kPasses) {
      if (pass == core::PassKind::input_gradient && shape == convolutions.front().shape) {
        continue;  // Images need no gradient.
      }
      add_product(target, "conv",
                  fmt::format("{0}/{1}-{2}x{2}s{3}-{4}", pass_name, shape_text(shape.input),
                              shape.window.height, shape.window.stride_height, shape.out_channels),
                  checks::ConvCase{shape, pass}, layers);
    }
  }
  const core::LinearShape classifier{target.rows(), target.activation(1, 2048).channels,
                                     target.choose(40, 1000, 1000)};
  for (const auto& [pass, pass_name] : kPasses) {
    add_product(target, "linear",
                fmt::format("{}/{}x{}-{}", pass_name, classifier.rows, classifier.inputs,
                            classifier.outputs),
                checks::LinearCase{classifier, pass}, 1);
  }
}

}  // namespace millrace::bench
