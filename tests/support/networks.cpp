#include "support/networks.hpp"

#include <algorithm>
#include <random>

#include <millrace/plan.hpp>

#include "support/support.hpp"

namespace millrace::test {
namespace {

Value conv_norm_relu(Model& model, const std::string& name, Value x, std::int64_t channels) {
  x = model.conv2d(name + ".conv", x, {.channels = channels, .padding = 1, .bias = false});
  return model.relu(name + ".relu", model.batch_norm(name + ".bn", x));
}

/// Keeps every value at 4x4 pixels, so that any two can be joined.
class DagBuilder {
 public:
  explicit DagBuilder(std::uint64_t seed) : random_(seed) {
    add(model_.conv2d("stem", model_.input("a", {4, 4, 2}), {.channels = 3, .padding = 1}));
    const Value second = model_.input("b", {4, 4, 3}, {.dtype = DType::uint8});
    const int layers = 6 + below(6);
    const int joins_at = below(layers);
    for (int layer = 0; layer < layers; ++layer) {
      add(layer == joins_at ? model_.concat(name(), {pick(), second}) : any_layer());
    }
    const Value side = model_.global_average_pool(name(), pick());
    model_.mse(side, model_.target("y", model_.shape(side)), 0.5F);
    Value x = model_.flatten(name(), model_.concat(name(), unused_.empty() ? values_ : unused_));
    x = model_.batch_norm(name(), model_.linear(name(), x, {.features = 5}));
    x = model_.linear(name(), x, {.features = 3});
    model_.output("logits", x);
    model_.cross_entropy(x, model_.labels("labels"));
  }

  [[nodiscard]] const Model& model() const { return model_; }

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }
  std::string name() { return "n" + std::to_string(names_++); }

  void add(Value value) {
    values_.push_back(value);
    unused_.push_back(value);
  }

  Value use(Value value) {
    std::erase_if(unused_, [&](Value other) { return other.index == value.index; });
    return value;
  }

  Value pick() {
    return use(below(2) == 0 ? values_.back() : values_[below(static_cast<int>(values_.size()))]);
  }

  Value pick_like(Value model) {
    std::vector<Value> alike;
    std::copy_if(values_.begin(), values_.end(), std::back_inserter(alike),
                 [&](Value value) { return model_.shape(value) == model_.shape(model); });
    return use(alike[below(static_cast<int>(alike.size()))]);
  }

  Value any_layer() {
    const Value x = pick();
    switch (below(10)) {
      case 0:
        return model_.conv2d(name(), x, {.channels = 3, .padding = 1, .bias = below(2) == 0});
      case 1:
        return model_.linear(name(), x, {.features = 3});
      case 2:
        return model_.relu(name(), model_.batch_norm(name(), x));
      case 3: {
        const Value normalised = model_.batch_norm(name(), x);
        return model_.relu(name(), model_.add(name(), pick_like(x), normalised));
      }
      case 4:
        return model_.add(name(), x, pick_like(x));
      case 5:
        return model_.relu(name(), x);
      case 6:
        return model_.upsample(name(), model_.max_pool(name(), x));
      case 7:
        return model_.average_pool(name(), x, {.kernel = 3, .stride = 1, .padding = 1});
      case 8:
        return model_.dropout(name(), x, 0.25F);
      default:
        return model_.concat(name(), {x, pick()});
    }
  }

  std::mt19937_64 random_;
  Model model_;
  std::vector<Value> values_;
  std::vector<Value> unused_;
  int names_ = 0;
};

}  // namespace

Model chain(int layers, std::int64_t width) {
  Model model;
  Value x = model.input("x", {width});
  for (int layer = 0; layer < layers; ++layer) {
    const bool last = layer == layers - 1;
    x = model.linear("fc" + std::to_string(layer), x, {.features = last ? 4 : width});
    x = last ? x : model.relu("relu" + std::to_string(layer), x);
  }
  model.output("logits", x);
  model.cross_entropy(x, model.labels("labels"));
  return model;
}

Model small_resnet() {
  Model model;
  Value x = conv_norm_relu(model, "stem", model.input("images", {8, 8, 3}, {DType::uint8}), 8);
  x = model.max_pool("pool", x);
  Value y = conv_norm_relu(model, "block.first", x, 8);
  y = model.conv2d("block.second.conv", y, {.channels = 8, .padding = 1, .bias = false});
  y = model.batch_norm("block.second.bn", y);
  x = model.relu("block.relu", model.add("block.add", y, x));
  x = model.dropout("drop", model.global_average_pool("average", x), 0.1F);
  x = model.linear("fc", x, {.features = 4});
  model.output("logits", x);
  model.cross_entropy(x, model.labels("labels"));
  return model;
}

Model unet() {
  Model model;
  const Value skip = conv_norm_relu(model, "down", model.input("image", {8, 8, 1}), 6);
  Value x = conv_norm_relu(model, "middle", model.max_pool("pool", skip), 8);
  x = conv_norm_relu(model, "up", model.concat("join", {skip, model.upsample("grow", x)}), 6);
  x = model.conv2d("head", x, {.channels = 3, .kernel = 1});
  model.output("mask", x);
  model.cross_entropy(x, model.labels("labels", {8, 8}));
  return model;
}

Model two_input_regressor() {
  Model model;
  const Value features = model.input("features", {3});
  Value x = model.conv2d("conv", model.input("image", {4, 4, 1}), {.channels = 4});
  x = model.concat("join", {model.global_average_pool("average", x), features});
  x = model.relu("relu", model.linear("hidden", x, {.features = 16}));
  x = model.linear("head", x, {.features = 2});
  model.output("estimate", x);
  model.mse(x, model.target("y", {2}));
  return model;
}

Model random_dag(std::uint64_t seed) {
  return DagBuilder(seed).model();
}

TensorMap random_batch(const Model& model, std::int64_t rows, std::uint64_t seed) {
  TensorMap batch;
  seed *= 16;
  for (const Field& field : model.fields()) {
    Shape shape = field.shape;
    shape.insert(shape.begin(), rows);
    batch[field.name] = field.dtype == DType::int64   ? random_labels(shape, 3, ++seed)
                        : field.dtype == DType::uint8 ? random_bytes(shape, ++seed)
                                                      : random_tensor(shape, ++seed);
  }
  return batch;
}

std::vector<std::string> random_cuts(const Model& model, int count, std::uint64_t seed) {
  std::vector<std::string> names = cut_points(model);
  std::shuffle(names.begin(), names.end(), std::mt19937_64(seed));
  names.resize(count);
  return names;
}

Schedule random_schedule(int devices, int seed) {
  std::mt19937 random(seed);
  const auto below = [&](std::size_t limit) { return static_cast<int>(random() % limit); };
  Schedule schedule{.stages = devices + below(4), .micro_batches = 1 + below(5)};
  schedule.devices.resize(devices);
  std::vector<int> placement(schedule.stages);
  for (int stage = 0; stage < schedule.stages; ++stage) {
    placement[stage] = stage < devices ? stage : below(devices);
  }
  std::shuffle(placement.begin(), placement.end(), random);

  std::vector<Action> ready(schedule.micro_batches);
  for (int micro_batch = 0; micro_batch < schedule.micro_batches; ++micro_batch) {
    ready[micro_batch].micro_batch = micro_batch;
  }
  while (!ready.empty()) {
    std::swap(ready[below(ready.size())], ready.back());
    const Action action = ready.back();
    ready.pop_back();
    schedule.devices[placement[action.stage]].push_back(action);
    const auto allow = [&](int stage, ActionKind kind) {
      ready.push_back({stage, kind, action.micro_batch});
    };
    const ActionKind back = below(2) == 0 ? ActionKind::backward : ActionKind::input_gradient;
    if (action.kind == ActionKind::forward) {
      const bool turns = action.stage + 1 == schedule.stages;
      allow(action.stage + (turns ? 0 : 1), turns ? back : ActionKind::forward);
    } else if (action.kind != ActionKind::weight_gradient && action.stage > 0) {
      allow(action.stage - 1, back);
    }
    if (action.kind == ActionKind::input_gradient) {
      allow(action.stage, ActionKind::weight_gradient);
    }
  }
  return schedule;
}

}  // namespace millrace::test
