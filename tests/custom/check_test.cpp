#include <algorithm>
#include <cmath>

#include "custom/layers.hpp"

namespace millrace::test {
namespace {

struct Finding {
  Mistake mistake;
  std::vector<std::string> words;
};

const std::vector<Shape> gate_inputs{{2, 3}, {2, 3}};
const Field one_label{.dtype = DType::int64};

TEST_P(OnEachDevice, RightLayersAndLossesPassTheirChecksOnAnyData) {
  const Devices device = devices();
  for (std::uint64_t seed = 0; seed < 3; ++seed) {
    const auto width = static_cast<std::int64_t>(1 + 4 * seed);
    const CheckOptions options{.rows = 2 + width % 4, .seed = seed, .probes = 12};
    EXPECT_NO_THROW(check_layer(*gate(), {{width}, {width}}, device, options));
    EXPECT_NO_THROW(check_layer(*own_dropout(), {{2, width}}, device, options));
    EXPECT_NO_THROW(check_loss(*own_mse(), {width}, one_label, device, options));
    EXPECT_NO_THROW(check_loss(*own_mse(), {width}, {.shape = {width}}, device, options));
  }
  EXPECT_NO_THROW(check_layer(*growth(), {{4}}, device));
  EXPECT_NO_THROW(check_layer(*growth([](LayerDescription& own) { own.fused_gradients = true; }),
                              {{4}}, device));
}

TEST_P(OnEachDevice, AKinkIsNoMistake) {
  Tensor input(DType::float32, {2, 3});
  std::ranges::copy(std::array{0.0F, 1e-3F, -1e-3F, 1e-6F, 1.0F, -1.0F},
                    input.values<float>().begin());
  EXPECT_NO_THROW(check_layer(*own_relu(), {{3}}, devices(), {.rows = 2, .inputs = {input}}));
}

TEST_P(OnEachDevice, CheckLayerNamesEachMistakeAndItsRemedy) {
  const std::vector<Finding> findings{
      {Mistake::wrong_input_gradient,
       {"input_gradient gives", "input_gradients[1]", "finite differences"}},
      {Mistake::wrong_weight_gradient,
       {"weight_gradient gives", "element 2 of parameter_gradients[0] ('weight')"}},
      {Mistake::overwrites_weight_gradient,
       {"weight_gradient overwrites parameter_gradients[1] ('bias')", "add to it"}},
      {Mistake::adds_to_input_gradient, {"reads input_gradients[0] before it writes", "assign"}},
      {Mistake::misses_last_element, {"forward leaves element 29 of output unwritten"}},
      {Mistake::writes_past_the_end, {"forward writes past the end of output"}},
      {Mistake::writes_before_the_start, {"forward writes before the start of output"}},
      {Mistake::reads_past_the_end, {"forward reads outside its operands"}},
      {Mistake::changes_output_gradient, {"input_gradient changes output_gradient"}},
      {Mistake::undeclared_inputs, {"reads inputs[1] without declaring", "input_gradient_reads"}},
      {Mistake::undeclared_saved, {"reads saved[0] without declaring", "weight_gradient_reads"}},
      {Mistake::undeclared_random, {"forward does not run", "set `random`"}},
      {Mistake::trusts_workspace, {"weight_gradient reads the workspace before it writes"}},
      {Mistake::assumes_every_gradient, {"asks for input_gradients[1]", "get_if"}},
      {Mistake::skips_both_gradients, {"input_gradients[1] wrong when nobody needs"}},
      {Mistake::counts_its_calls, {"other bits in output when it runs again", "atomics"}},
      {Mistake::updates_when_recomputing, {"Mode::recompute changes statistics[0] ('mean')"}},
      {Mistake::updates_when_evaluating, {"Mode::evaluate changes statistics[0] ('mean')"}},
      {Mistake::draws_only_in_train, {"Mode::recompute gives other bits in output"}},
      {Mistake::trains_with_statistics, {"makes output depend on running statistics"}},
      {Mistake::mixes_rows, {"Mode::evaluate makes a row's result depend on the other rows"}},
      {Mistake::not_finite, {"NaN or infinity into output", "CheckOptions::inputs"}}};
  const Devices device = devices();
  for (const Finding& finding : findings) {
    std::vector<std::string> words = finding.words;
    words.push_back("on " + GetParam() + ":0 in fp32");
    EXPECT_TRUE(throws([&] { check_layer(*gate(finding.mistake), gate_inputs, device); },
                       typeid(CheckFailure), words))
        << words[0];
  }
}

TEST(CheckLayer, FindsAValueThatIsKeptInTheObject) {
  EXPECT_ERROR(check_layer(*gate(Mistake::keeps_a_value), gate_inputs, open_devices("cpu:0")),
               CheckFailure, "input_gradient", "after another micro-batch's passes");
}

TEST_P(OnEachDevice, CheckLossNamesEachMistakeAndItsRemedy) {
  const std::vector<Finding> findings{
      {Mistake::ignores_loss_weight, {"score gives", "finite differences", "pass.weight"}},
      {Mistake::divides_by_rows, {"score gives", "the row's own loss"}},
      {Mistake::forgets_correct, {"scores[0] unwritten", "`correct`"}},
      {Mistake::counts_too_many, {"counts 2 correct labels in a row that has 1"}}};
  for (const Finding& finding : findings) {
    EXPECT_TRUE(throws([&] { check_loss(*own_mse(finding.mistake), {4}, one_label, devices()); },
                       typeid(CheckFailure), finding.words));
  }
}

TEST(CheckLayer, UsesTheGivenStateAndLeavesConstantInputsAlone) {
  const Devices cpu = open_devices("cpu:0");
  EXPECT_NO_THROW(check_layer(*gate(Mistake::wrong_input_gradient), gate_inputs, cpu,
                              {.constant_inputs = {1}}));
  // Its weight gradient divides by the rate.
  EXPECT_ERROR(check_layer(*growth(), {{2}}, cpu, {.state = {{"rate", {DType::float32, {1}}}}}),
               CheckFailure, "weight_gradient puts NaN");
}

TEST(CheckLayer, AsksForTheWeightGradientThatALayerLacks) {
  struct Lacking final : Layer {
    LayerDescription describe(const std::vector<Shape>& inputs) const override {
      return whole->describe(inputs);
    }
    void forward(const LayerPass& pass) const override { whole->forward(pass); }
    void input_gradient(const LayerPass& pass) const override { whole->input_gradient(pass); }
    std::shared_ptr<Layer> whole = growth();
  };
  EXPECT_ERROR(check_layer(Lacking(), {{2}}, open_devices("cpu:0")), CheckFailure,
               "weight_gradient", "override it, or set fused_gradients");
}

TEST(CheckLayer, RefusesAWrongRequest) {
  const Devices cpu = open_devices("cpu:0");
  const auto check = [&](const CheckOptions& options) {
    check_layer(*growth(), {{2}}, cpu, options);
  };
  const Tensor three(DType::float32, {3});
  EXPECT_ERROR(check({.rows = 1}), InvalidArgument, "1 rows");
  EXPECT_ERROR(check({.tolerance = NAN}), InvalidArgument, "tolerance of nan");
  EXPECT_ERROR(check({.inputs = {three}}), InvalidArgument, "give float32 of shape [5, 2]");
  EXPECT_ERROR(check({.inputs = {three, three}}), InvalidArgument, "holds 2 tensors");
  EXPECT_ERROR(check({.state = {{"rate", three}}}), InvalidArgument, "no 'rate' of shape [3]");
  EXPECT_ERROR(check({.constant_inputs = {1}}), InvalidArgument, "no input 1");
  EXPECT_ERROR(check_layer(*growth(), {{0}}, cpu), InvalidArgument, "shape [0]");
  EXPECT_ERROR(check_layer(*growth(), {}, cpu), InvalidArgument, "no input");
  EXPECT_ERROR(check_loss(*own_mse(), {2}, {.dtype = DType::uint8}, cpu), InvalidArgument, "uint8");
  EXPECT_ERROR(check_loss(*own_mse(), {2}, one_label, cpu,
                          {.inputs = {random_tensor({5, 2}, 1), random_labels({5}, 99, 1)}}),
               InvalidArgument, "use -1 to 1");
}

}  // namespace
}  // namespace millrace::test
