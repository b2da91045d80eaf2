// The kernels that are bound by memory, and the optimizers, at ResNet-50's sizes.

#include <algorithm>
#include <map>

#include <fmt/core.h>

#include "bench/families.hpp"
#include "bench/primitive.hpp"

namespace millrace::bench {
namespace {

using core::ImageShape;

constexpr std::int64_t kResNet50Parameters = 25'557'032;
constexpr std::int64_t kClasses = 1000;
constexpr core::Window kStemPool{3, 3, 2, 2, 1, 1};

struct Kernel {
  std::string name;
  checks::Case entry;
  /// Passes over a buffer, where that is not one read, one write, or one of each if it is updated.
  std::map<std::string, int> passes;
};

std::int64_t bytes_moved(const Kernel& kernel, const checks::Call& call) {
  std::int64_t bytes = 0;
  for (const auto& [name, buffer] : call.buffers) {
    const int usual = buffer.role == checks::Role::updated ? 2 : 1;
    const int passes = kernel.passes.contains(name) ? kernel.passes.at(name) : usual;
    bytes += passes * std::ssize(buffer.values) * size_of(buffer.dtype);
  }
  return bytes;
}

Measurement measure_kernel(Target& target, const Kernel& kernel) {
  const double ceiling = target.large_copy().rate();
  checks::Call call = checks::make_call(kernel.entry, target.precision());
  Measurement measured = time_primitive(target, kernel.entry, call);
  measured.unit = Unit::bytes;
  measured.amount = static_cast<double>(bytes_moved(kernel, call));
  measured.ceiling = ceiling;
  return measured;
}

/// Builds the list at the target's sizes.
class Catalogue {
 public:
  Catalogue(const Target& target, const std::vector<std::vector<int>>& norms)
      : target_(target), rows_(target.rows()) {
    for (const std::vector<int>& n : norms) {
      add_batch_norm({n[0], n[1], n[2], n[3]}, false);
      add_batch_norm({n[0], n[1], n[2], n[3]}, true);
    }
  }

  explicit Catalogue(const Target& target) : target_(target), rows_(target.rows()) {
    add_batch_norm(image(112, 64), false, {.pool = {nn::with_rows(image(112, 64), 1), kStemPool}});
    add_batch_norm(image(28, 512), true, {.shortcut = true});
    add_batch_norm(image(7, 512), false);
    add_batch_norm(image(56, 256), true);
    add_batch_norm(image(14, 256), false);
    add_batch_norm(image(7, 2048), true);
    const ImageShape wide = image(56, 256);
    add("batch_norm_relu_evaluate", wide,
        checks::NormForwardCase{wide.pixels(), wide.channels, Mode::evaluate, true});
    add_pooling("max_pool", {image(112, 64), kStemPool}, true);
    const ImageShape last = image(7, 2048);
    const auto side = static_cast<int>(last.height);
    add_pooling("average_pool", {last, {side, side}}, false);
    add_ends();
    add_others(wide, image(28, 256));
    add_optimizer(target.tiny() ? 2 * std::int64_t{core::kSliceElements} : kResNet50Parameters);
  }

  std::vector<Kernel> kernels;

 private:
  [[nodiscard]] ImageShape image(std::int64_t side, std::int64_t channels) const {
    return target_.activation(side, channels);
  }

  void add(const std::string& name, const ImageShape& shape, checks::Case entry,
           std::map<std::string, int> passes = {}) {
    kernels.push_back({name + "/" + shape_text(shape), std::move(entry), std::move(passes)});
  }

  /// The mask is too small to count, and "y" and "unused" only serve to make one.
  void add_batch_norm(const ImageShape& x, bool residual, const checks::NormExtras& extras = {}) {
    const std::string name = extras.pools()    ? "batch_norm_relu_pool"
                             : extras.shortcut ? "batch_norm_shortcut_relu"
                             : residual        ? "batch_norm_add_relu"
                                               : "batch_norm_relu";
    const std::int64_t positions = x.height * x.width;
    const core::Runs runs{x.rows, x.rows};
    add(name, x,
        checks::NormForwardCase{positions, x.channels, Mode::train, true, residual, 0.5, runs,
                                false, extras},
        {{"x", 2}, {"x2", 2}, {"mask", 0}});
    const int terms = residual && !extras.shortcut ? 1 : 2;
    add(name + "_backward", x,
        checks::NormBackwardCase{positions, x.channels, true, residual, residual || extras.pools(),
                                 runs, false, extras},
        {{"x", 2},
         {"x2", 2},
         {"term1", terms},
         {"term2", terms},
         {"winners", 2},
         {"dresidual", 2},
         {"mask", 0},
         {"y", 0},
         {"unused", 0}});
  }

  void add_pooling(const std::string& name, const core::PoolShape& shape, bool maximum) {
    add(name, shape.input, checks::PoolCase{shape, maximum});
    add(name + "_backward", shape.input, checks::PoolCase{shape, maximum, true});
  }

  /// What comes before the first convolution and after the last.
  void add_ends() {
    const ImageShape stored = target_.stem().input;
    add("convert_input", {rows_, target_.image_size(), target_.image_size(), 3},
        core::InputConversion{.positions = stored.pixels(),
                              .channels = 3,
                              .padded_channels = stored.channels,
                              .dtype = DType::uint8,
                              .folding = target_.image_layout().folding});
    const ImageShape logits{rows_, 1, 1, kClasses};
    add("add_bias", logits, checks::BiasCase{rows_, kClasses});
    add("bias_gradient", logits, checks::BiasCase{rows_, kClasses, true});
    add("cross_entropy", logits,
        checks::LossCase{rows_, 1, kClasses, checks::LossKind::cross_entropy});
    add("mse", logits, checks::LossCase{rows_, 1, kClasses, checks::LossKind::mse_on_labels});
  }

  /// What ResNet-50 fuses or lacks, on one of its tensors.
  void add_others(const ImageShape& x, const ImageShape& half) {
    add("add_relu", x, checks::SumCase{x.elements(), true, true});
    add("relu_backward", x, checks::SumCase{.count = x.elements(), .relu = true, .backward = true});
    add("dropout", x, checks::DropoutCase{rows_, x.elements() / rows_, 0.5F});
    add("dropout_backward", x, checks::DropoutCase{rows_, x.elements() / rows_, 0.5F, true});
    add("upsample", half, checks::UpsampleCase{{half, 2, 2}});
    add("upsample_backward", half, checks::UpsampleCase{{half, 2, 2}, true});
    add("transpose", x, checks::TransposeCase{rows_, x.height * x.width, x.channels});
    // Half of the destination is written, which makes one more pass of the source's size.
    add("copy_columns", x,
        core::ColumnCopy{.positions = x.pixels(),
                         .columns = x.channels,
                         .source_width = x.channels,
                         .destination_width = 2 * x.channels},
        {{"source", 2}, {"destination", 0}});
  }

  void add_optimizer(std::int64_t parameters) {
    std::vector<core::ParameterSlice> slices;
    for (std::int64_t offset = 0; offset < parameters; offset += core::kSliceElements) {
      const std::int64_t count = std::min<std::int64_t>(core::kSliceElements, parameters - offset);
      slices.push_back({offset, static_cast<std::int32_t>(count)});
    }
    kernels.push_back({fmt::format("slice_squares/{}", parameters), checks::SquaresCase{slices}});
    kernels.push_back(
        {fmt::format("sum/{}", slices.size()), checks::TotalCase{std::ssize(slices)}});
    using Kind = core::OptimizerKind;
    const std::pair<const char*, checks::UpdateCase> optimizers[] = {
        {"sgd", {slices, Kind::sgd}},
        {"sgd_momentum", {slices, Kind::sgd, 0.9}},
        {"adam", {slices, Kind::adam, 0.9}},
        {"adamw_clipped", {slices, Kind::adamw, 0.9, 0.01, 1}}};
    for (const auto& [name, entry] : optimizers) {
      kernels.push_back({fmt::format("{}/{}", name, parameters), entry, {{"rounded_weights", 1}}});
    }
  }

  const Target& target_;
  std::int64_t rows_;
};

void add_all(Target& target, const Catalogue& catalogue) {
  for (const Kernel& kernel : catalogue.kernels) {
    target.add("kernel", kernel.name, [&target, kernel] { return measure_kernel(target, kernel); });
  }
}

}  // namespace

void add_kernels(Target& target) {
  add_all(target, Catalogue(target));
}

void add_own_norms(Target& target, const Settings& settings) {
  add_all(target, Catalogue(target, settings.norms));
}

}  // namespace millrace::bench
