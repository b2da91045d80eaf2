#include "custom/layers.hpp"

#include <cmath>

#include "custom/portable.hpp"

namespace millrace::test {
namespace {

using std::int64_t;

class Growth final : public Layer {
 public:
  Growth(std::function<void(LayerDescription&)> edit,
         std::function<void(const std::string&, const LayerPass&)> hook)
      : edit_(std::move(edit)), hook_(std::move(hook)) {}

  LayerDescription describe(const std::vector<Shape>& inputs) const override {
    constexpr Reads kOutput{.inputs = false, .output = true};
    LayerDescription description{.output = inputs[0],
                                 .parameters = {{"rate", {1}, {.value = 0.5}}},
                                 .input_gradient_reads = kOutput,
                                 .weight_gradient_reads = kOutput,
                                 .support = kEverywhere};
    if (edit_) {
      edit_(description);
    }
    return description;
  }

  void forward(const LayerPass& pass) const override {
    announce("forward", pass);
    const Array x(pass, pass.inputs[0]);
    const Array y(pass, pass.output);
    const Array rate(pass, pass.parameters[0]);
    for_each_item(pass, pass.output.count, [=](int64_t i) { y.set(i, std::exp(rate[0] * x[i])); });
  }

  void input_gradient(const LayerPass& pass) const override {
    announce("input_gradient", pass);
    const Array y(pass, pass.output);
    const Array dy(pass, pass.output_gradient);
    const Array dx(pass, pass.input_gradients[0]);
    const Array rate(pass, pass.parameters[0]);
    if (dx.is_present()) {
      for_each_item(pass, pass.output.count, [=](int64_t i) { dx.set(i, dy[i] * y[i] * rate[0]); });
    }
    if (pass.parameter_gradients[0].data != nullptr) {
      add_rate_gradient(pass);
    }
  }

  void weight_gradient(const LayerPass& pass) const override {
    announce("weight_gradient", pass);
    add_rate_gradient(pass);
  }

 private:
  void announce(const char* name, const LayerPass& pass) const {
    if (hook_) {
      hook_(name, pass);
    }
  }

  static void add_rate_gradient(const LayerPass& pass) {
    const Array y(pass, pass.output);
    const Array dy(pass, pass.output_gradient);
    const Array rate(pass, pass.parameters[0]);
    const Array drate(pass, pass.parameter_gradients[0]);
    for_each_item(pass, 1, [=, count = pass.output.count](int64_t /*item*/) {
      float sum = 0;
      for (int64_t i = 0; i < count; ++i) {
        sum += dy[i] * y[i] * std::log(y[i]) / rate[0];
      }
      drate.set(0, drate[0] + sum);
    });
  }

  std::function<void(LayerDescription&)> edit_;
  std::function<void(const std::string&, const LayerPass&)> hook_;
};

class OwnDropout final : public Layer {
 public:
  LayerDescription describe(const std::vector<Shape>& inputs) const override {
    return {.output = inputs[0],
            .input_gradient_reads = {.inputs = false},
            .random = true,
            .support = kEverywhere};
  }
  void forward(const LayerPass& pass) const override {
    apply(pass, {pass, pass.inputs[0]}, {pass, pass.output});
  }
  void input_gradient(const LayerPass& pass) const override {
    apply(pass, {pass, pass.output_gradient}, {pass, pass.input_gradients[0]});
  }

 private:
  static void apply(const LayerPass& pass, Array from, Array to) {
    const Draws draws = pass.mode == Mode::evaluate ? Draws() : Draws(pass);
    for_each_item(pass, pass.output.count, [=](int64_t i) {
      to.set(i, !draws.is_present() ? from[i] : draws.uniform(i) >= 0.5F ? 2 * from[i] : 0);
    });
  }
};

class OwnRelu final : public Layer {
 public:
  LayerDescription describe(const std::vector<Shape>& inputs) const override {
    return {.output = inputs[0], .support = kEverywhere};
  }
  void forward(const LayerPass& pass) const override {
    apply(pass, {pass, pass.inputs[0]}, {pass, pass.output});
  }
  void input_gradient(const LayerPass& pass) const override {
    apply(pass, {pass, pass.output_gradient}, {pass, pass.input_gradients[0]});
  }

 private:
  static void apply(const LayerPass& pass, Array from, Array to) {
    const Array x(pass, pass.inputs[0]);
    for_each_item(pass, pass.output.count, [=](int64_t i) { to.set(i, x[i] > 0 ? from[i] : 0); });
  }
};

class OwnMse final : public Loss {
 public:
  explicit OwnMse(Mistake mistake) : mistake_(mistake) {}

  LossDescription describe(const Shape& prediction, const Field& /*target*/) const override {
    if (prediction.size() != 1) {
      throw InvalidArgument("it takes a vector");
    }
    return {.least_label = -1, .workspace = Storage{prediction}, .support = kEverywhere};
  }

  void score(const LossPass& pass) const override {
    const Array prediction(pass, pass.prediction);
    const Array target(pass, pass.target);
    const Array gradient(pass, pass.gradient);
    const Array error(pass, pass.workspace);
    const auto* labels = pass.target.dtype == DType::int64 ? pass.target.get<int64_t>() : nullptr;
    const int64_t width = pass.prediction.shape[0];
    const float weight = (mistake_ == Mistake::ignores_loss_weight ? 1 : pass.weight) /
                         static_cast<float>(mistake_ == Mistake::divides_by_rows ? pass.rows : 1);
    const auto row = [=, mistake = mistake_, gpu = pass.gpu >= 0, scores = pass.scores](int64_t r) {
      const int64_t label = labels == nullptr ? width : load_from(labels + r, gpu);
      float loss = 0;
      int64_t best = r * width;
      for (int64_t i = r * width; i < (r + 1) * width; ++i) {
        const float wanted = labels == nullptr ? target[i] : i % width == label ? 1.0F : 0.0F;
        error.set(i, label < 0 ? 0 : prediction[i] - wanted);
        loss += error[i] * error[i] / static_cast<float>(width);
        best = prediction[i] > prediction[best] ? i : best;
        if (gradient.is_present()) {
          gradient.set(i, weight * 2 * error[i] / static_cast<float>(width));
        }
      }
      store_to(&scores[r].loss, loss, gpu);
      if (mistake != Mistake::forgets_correct) {
        const int correct = best % width == label ? 1 : 0;
        store_to(&scores[r].correct, mistake == Mistake::counts_too_many ? 2 : correct, gpu);
      }
    };
    for_each_item(pass, pass.rows, row);
  }

 private:
  Mistake mistake_;
};

}  // namespace

std::shared_ptr<Layer> growth(std::function<void(LayerDescription&)> edit,
                              std::function<void(const std::string&, const LayerPass&)> hook) {
  return std::make_shared<Growth>(std::move(edit), std::move(hook));
}

std::shared_ptr<Layer> own_dropout() {
  return std::make_shared<OwnDropout>();
}

std::shared_ptr<Layer> own_relu() {
  return std::make_shared<OwnRelu>();
}

std::shared_ptr<Loss> own_mse(Mistake mistake) {
  return std::make_shared<OwnMse>(mistake);
}

Model custom_model(std::function<void(LayerDescription&)> edit) {
  const std::shared_ptr<Layer> shared = gate();
  const auto fuse = [](LayerDescription& description) { description.fused_gradients = true; };
  Model model;
  const Value x = model.input("x", {6});
  const Value first = model.linear("fc0", x, {.features = 6});
  const Value gated = model.layer("gate0", shared, {x, first});
  const Value grown = model.layer("grow0", growth(fuse), {gated});
  const Value second = model.linear("fc1", grown, {.features = 6});
  const Value late = model.layer("grow1", growth(std::move(edit)), {second});
  const Value joined = model.layer("gate1", shared, {late, first});
  const Value dropped = model.layer("drop", own_dropout(), {joined});
  const Value logits = model.linear("fc2", dropped, {.features = 3});
  model.output("logits", logits);
  model.output("late", late);
  model.loss(own_mse(), logits, model.labels("labels"));
  model.loss(own_mse(), late, model.target("wanted", {6}), 0.5F);
  return model;
}

Devices OnEachDevice::devices_of(const std::string& kind, int count) {
  std::string list;
  for (int index = 0; index < count; ++index) {
    list += (index == 0 ? "" : ",") + kind + ":" + std::to_string(index % 4);
  }
  return open_devices(list, {.threads = 1});
}

std::vector<std::string> device_kinds() {
#ifdef MILLRACE_SIMULATED
  return {"cpu", "cuda"};
#else
  return {"cpu"};
#endif
}

TensorMap trained_weights(const Model& model, const std::string& kind, const PlanOptions& options,
                          const TrainerOptions& trainer_options) {
  const Plan planned = plan(model, options);
  Trainer trainer(planned, OnEachDevice::devices_of(kind, planned.device_count()), Adam{.lr = 0.01},
                  trainer_options);
  for (int step = 0; step < 2; ++step) {
    trainer.step(views_of(random_batch(model, options.batch, step)));
  }
  return trainer.weights();
}

INSTANTIATE_TEST_SUITE_P(Custom, OnEachDevice, testing::ValuesIn(device_kinds()),
                         [](const auto& kind) { return kind.param; });

}  // namespace millrace::test
