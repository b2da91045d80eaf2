#include "custom/layers.hpp"

#include <atomic>
#include <cmath>

#include "custom/portable.hpp"

namespace millrace::test {
namespace {

using std::int64_t;

class Gate final : public Layer {
 public:
  explicit Gate(Mistake mistake) : mistake_(mistake) {}

  LayerDescription describe(const std::vector<Shape>& inputs) const override {
    if (inputs.size() != 2 || inputs[0] != inputs[1]) {
      throw InvalidArgument("a gate takes two inputs of one shape");
    }
    const Shape channels{inputs[0].back()};
    return {.output = inputs[0],
            .parameters = {{"weight", channels, {Initializer::Kind::uniform, 1}},
                           {"bias", {}, {.value = 0.25}}},
            .statistics = {{"mean", channels}},
            .saved = {{inputs[0], std::nullopt}},
            .workspace = Storage{inputs[0]},
            .input_gradient_reads = {.inputs = !makes(Mistake::undeclared_inputs)},
            .weight_gradient_reads = {.saved = !makes(Mistake::undeclared_saved)},
            .random = !makes(Mistake::undeclared_random),
            .support = kEverywhere};
  }

  void forward(const LayerPass& pass) const override {
    const Operands at = operands(pass);
    const Array y(pass, pass.output);
    const bool centres = pass.mode == Mode::evaluate || makes(Mistake::trains_with_statistics);
    const bool mixes = makes(Mistake::mixes_rows) && pass.mode == Mode::evaluate;
    const float offset = offset_of(pass) + (mixes ? static_cast<float>(pass.rows) : 0.0F);
    const int64_t shift = makes(Mistake::reads_past_the_end) ? 1 : 0;
    for_each_item(pass, pass.output.count, [=](int64_t i) {
      const float a = at.a[i + shift] - (centres ? at.mean[i % at.channels] : 0);
      at.bent.set(i, std::tanh(at.weight[i % at.channels] * a + at.bias[0]));
    });
    const int64_t first = makes(Mistake::writes_before_the_start) ? -1 : 0;
    const int64_t end = pass.output.count + (makes(Mistake::writes_past_the_end) ? 1 : 0) -
                        (makes(Mistake::misses_last_element) ? 1 : 0);
    for_each_item(pass, end - first, [=](int64_t item) {
      const int64_t i = item + first;
      y.set(i, i < 0 || i >= at.count ? 0 : at.kept(i) * at.bent[i] * at.b[i] + offset);
    });
    if (pass.mode == Mode::train ||
        makes(pass.mode == Mode::recompute ? Mistake::updates_when_recomputing
                                           : Mistake::updates_when_evaluating)) {
      follow_mean(pass, at);
    }
    if (makes(Mistake::keeps_a_value)) {
      kept_ = at.a[0];
    }
  }

  void input_gradient(const LayerPass& pass) const override {
    const Operands at = operands(pass);
    const Array da(pass, pass.input_gradients[0]);
    const Array db(pass, pass.input_gradients[1]);
    if (makes(Mistake::assumes_every_gradient)) {
      static_cast<void>(pass.input_gradients[1].get<float>());
    }
    const float scale = makes(Mistake::wrong_input_gradient)                       ? 1.02F
                        : makes(Mistake::keeps_a_value)                            ? kept_
                        : makes(Mistake::skips_both_gradients) && !da.is_present() ? 0.0F
                                                                                   : 1.0F;
    const bool adds = makes(Mistake::adds_to_input_gradient);
    for_each_item(pass, at.count, [=](int64_t i) {
      if (da.is_present()) {
        da.set(i, (adds ? da[i] : 0) + at.inner_gradient(i) * at.weight[i % at.channels]);
      }
      if (db.is_present()) {
        db.set(i, scale * at.dy[i] * at.kept(i) * at.bent[i]);
      }
    });
    if (makes(Mistake::changes_output_gradient)) {
      for_each_item(pass, 1, [=](int64_t i) { at.dy.set(i, 7); });
    }
  }

  void weight_gradient(const LayerPass& pass) const override {
    const Operands at = operands(pass);
    const Array inner(pass, pass.workspace);
    const Array dweight(pass, pass.parameter_gradients[0]);
    const Array dbias(pass, pass.parameter_gradients[1]);
    const bool trusts = makes(Mistake::trusts_workspace);
    const bool overwrites = makes(Mistake::overwrites_weight_gradient);
    const int64_t missed = makes(Mistake::wrong_weight_gradient) ? at.channels - 1 : -1;
    for_each_item(pass, at.count,
                  [=](int64_t i) { inner.set(i, (trusts ? inner[i] : 0) + at.inner_gradient(i)); });
    for_each_item(pass, at.channels, [=](int64_t channel) {
      float sum = 0;
      for (int64_t i = channel; i < at.count && channel != missed; i += at.channels) {
        sum += inner[i] * at.a[i];
      }
      dweight.set(channel, dweight[channel] + sum);
    });
    for_each_item(pass, 1, [=](int64_t /*item*/) {
      float sum = 0;
      for (int64_t i = 0; i < at.count; ++i) {
        sum += inner[i];
      }
      dbias.set(0, (overwrites ? 0 : dbias[0]) + sum);
    });
  }

 private:
  struct Operands {
    Array a, b, weight, bias, mean, bent, dy;
    Draws draws;
    int64_t count;
    int64_t channels;

    [[nodiscard]] float kept(int64_t i) const {
      return !draws.is_present() || draws.uniform(i) >= 0.25F ? 1.0F : 0.0F;
    }
    [[nodiscard]] float inner_gradient(int64_t i) const {
      return dy[i] * kept(i) * b[i] * (1 - bent[i] * bent[i]);
    }
  };

  [[nodiscard]] bool makes(Mistake mistake) const { return mistake == mistake_; }

  [[nodiscard]] Operands operands(const LayerPass& pass) const {
    const bool draws = makes(Mistake::draws_only_in_train) ? pass.mode == Mode::train
                                                           : pass.mode != Mode::evaluate;
    return {{pass, pass.inputs[0]},       {pass, pass.inputs[1]},        {pass, pass.parameters[0]},
            {pass, pass.parameters[1]},   {pass, pass.statistics[0]},    {pass, pass.saved[0]},
            {pass, pass.output_gradient}, draws ? Draws(pass) : Draws(), pass.output.count,
            pass.parameters[0].count};
  }

  /// Errors in the output that leave the gradients right.
  [[nodiscard]] float offset_of(const LayerPass& pass) const {
    if (makes(Mistake::counts_its_calls)) {
      return static_cast<float>(++calls_) * 1e-6F;
    }
    if (makes(Mistake::not_finite)) {
      return INFINITY;
    }
    const bool wrong = (makes(Mistake::wrong_on_the_gpu) && pass.gpu >= 0) ||
                       (makes(Mistake::wrong_in_bf16) && pass.precision == Precision::bf16);
    return wrong ? 0.1F : 0.0F;
  }

  static void follow_mean(const LayerPass& pass, const Operands& at) {
    for_each_item(pass, at.channels, [=](int64_t channel) {
      float sum = 0;
      for (int64_t i = channel; i < at.count; i += at.channels) {
        sum += at.a[i];
      }
      const float mean = sum * static_cast<float>(at.channels) / static_cast<float>(at.count);
      at.mean.set(channel, (at.mean[channel] + mean) / 2);
    });
  }

  Mistake mistake_;
  mutable std::atomic<int> calls_ = 0;
  mutable float kept_ = 0;
};

}  // namespace

std::shared_ptr<Layer> gate(Mistake mistake) {
  return std::make_shared<Gate>(mistake);
}

}  // namespace millrace::test
