// What only a GPU has: graphs, launch errors, bf16 and a current device.

#include <algorithm>
#include <set>

#include "custom/layers.hpp"
#include "custom/portable.hpp"
#include "simgpu/fixture.hpp"

namespace millrace::test {
namespace {

using OnAGpu = Simulated;

void keep_out_of_graphs(LayerDescription& description) {
  description.support.graphs = false;
}

TEST_F(OnAGpu, ALayerThatCannotBeCapturedLeavesTheRestInGraphs) {
  const Model model = custom_model(keep_out_of_graphs);
  Trainer trainer(plan(model, {.batch = 4}), open_devices("cuda:0"));
  const simgpu::Counters before = simgpu::counters();
  trainer.forward_backward(views_of(random_batch(model, 4, 0)));
  const simgpu::Counters step = simgpu::counters() - before;
  EXPECT_EQ(step.kernel_launches, 3);  // Its three passes.
  EXPECT_EQ(step.graph_launches, 4);   // Before and after it, in each direction.

  const PlanOptions options{.stages = 2, .batch = 9, .schedule = "zb-v", .recompute = true};
  EXPECT_TRUE(same_bits(trained_weights(model, "cuda", options),
                        trained_weights(custom_model(), "cuda", options)));
}

TEST_F(OnAGpu, Bf16FollowsFp32AndDoesNotDependOnTheCut) {
  const Model model = custom_model();
  const auto gradients = [&](const PlanOptions& options) {
    Trainer trainer(plan(model, options), OnEachDevice::devices_of("cuda", options.stages));
    trainer.forward_backward(views_of(random_batch(model, 32, 0)));
    return trainer.gradients();
  };
  PlanOptions options{.stages = 1, .micro_batches = 4, .precision = Precision::bf16};
  const TensorMap whole = gradients(options);
  // By layer, because a gate's bias is one number whose terms may cancel.
  const auto by_layer = [](const TensorMap& tensors) {
    std::map<std::string, std::vector<float>> layers;
    for (const auto& [name, tensor] : tensors) {
      std::ranges::copy(tensor.values<float>(),
                        std::back_inserter(layers[name.substr(0, name.find('.'))]));
    }
    return layers;
  };
  for (const auto& [layer, exact] : by_layer(gradients({.stages = 1}))) {
    EXPECT_LE(relative_error(by_layer(whole).at(layer), exact), 0.05) << layer;
  }
  options.stages = 3;
  options.schedule = "zb-h1";
  options.recompute = true;
  EXPECT_TRUE(same_bits(gradients(options), whole));
}

TEST_F(OnAGpu, APassHasItsDeviceCurrentAndTheCallerKeepsItsOwn) {
  std::set<std::pair<int, int>> seen;
  const auto hook = [&](const std::string& /*name*/, const LayerPass& pass) {
    seen.emplace(pass.gpu, simgpu::current_context().value_or(-1));
  };
  check_layer(*growth({}, hook), {{2}}, open_devices("cuda:2"), {.probes = 1});
  EXPECT_EQ(seen, (std::set<std::pair<int, int>>{{-1, -1}, {2, 2}}));  // With the CPU beside it.
  EXPECT_EQ(simgpu::current_context(), std::nullopt);
}

TEST_F(OnAGpu, CheckLayerFindsALaunchThatFailsWhetherOrNotThePassSaysSo) {
  const Devices gpu = open_devices("cuda:0");
  simgpu::fail_call(1, "cudaLaunchKernel");
  EXPECT_ERROR(check_layer(*growth(), {{2}}, gpu), CheckFailure,
               "layer 'under test' failed in forward on cuda:0", "cudaError");

  struct Silent final : Layer {
    LayerDescription describe(const std::vector<Shape>& inputs) const override {
      return {.output = inputs[0], .support = kEverywhere};
    }
    void forward(const LayerPass& /*pass*/) const override {}
    void input_gradient(const LayerPass& /*pass*/) const override {}
  };
  EXPECT_ERROR(check_layer(Silent(), {{2}}, gpu), CheckFailure, "forward writes nothing to output",
               "throw if a launch fails");
}

TEST_F(OnAGpu, WarmingUpGivesEachGradientPassWhatItsForwardPassSaved) {
  // What is saved could be indices, with which a kernel would fault.
  struct Marking final : Layer {
    LayerDescription describe(const std::vector<Shape>& inputs) const override {
      return {.output = inputs[0], .saved = {Storage{{1}}}, .support = kEverywhere};
    }
    void forward(const LayerPass& pass) const override {
      whole->forward(pass);
      const Array marks(pass, pass.saved[0]);
      for_each_item(pass, pass.rows,
                    [=, mark = static_cast<float>(pass.rows)](auto row) { marks.set(row, mark); });
    }
    void input_gradient(const LayerPass& pass) const override {
      whole->input_gradient(pass);
      const Array marks(pass, pass.saved[0]);
      for_each_item(pass, pass.rows, [=, mark = static_cast<float>(pass.rows)](auto row) {
        EXPECT_EQ(marks[row], mark);
      });
    }
    std::shared_ptr<Layer> whole = own_relu();
  };
  Model model;
  Value x = model.linear("fc0", model.input("x", {3}), {.features = 3});
  x = model.linear("fc1", model.layer("mark", std::make_shared<Marking>(), {x}), {.features = 3});
  model.cross_entropy(x, model.labels("labels"));
  for (const char* schedule : {"gpipe", "1f1b", "zb-h1"}) {
    static_cast<void>(trained_weights(
        model, "cuda",
        {.split_before = {"fc1"}, .batch = 5, .micro_batches = 2, .schedule = schedule}));
  }
}

TEST_F(OnAGpu, ALayerForTheCpuAloneIsRefused) {
  const Model model = custom_model([](LayerDescription& own) { own.support = {}; });
  EXPECT_ERROR(Trainer(plan(model), open_devices("cuda:0")), InvalidArgument, "'grow1'", "cuda:0");
  EXPECT_EQ(simgpu::counters().allocations, 0);
}

TEST_F(OnAGpu, CheckLayerComparesWithTheCpuAndWithFp32) {
  const auto check = [](Mistake mistake) {
    check_layer(*gate(mistake), {{3}, {3}}, open_devices("cuda:0"));
  };
  EXPECT_ERROR(check(Mistake::wrong_on_the_gpu), CheckFailure, "on cuda:0 in fp32, forward differs",
               "from the same pass on cpu:0");
  EXPECT_ERROR(check(Mistake::wrong_in_bf16), CheckFailure, "on cuda:0 in bf16, forward differs",
               "from the same pass on cuda:0 in fp32");
}

TEST_F(OnAGpu, CheckLayerFindsAPassThatWaitsUnlessItStaysOutOfGraphs) {
  simgpu::reset({.print_violations = false});
  const auto wait = [](const std::string& /*name*/, const LayerPass& pass) {
    if (pass.gpu >= 0) {
      static_cast<void>(cudaStreamSynchronize(pass.stream));
    }
  };
  const Devices gpu = open_devices("cuda:0");
  EXPECT_NO_THROW(check_layer(*growth(keep_out_of_graphs, wait), {{2}}, gpu));
  EXPECT_ERROR(check_layer(*growth({}, wait), {{2}}, gpu), CheckFailure,
               "forward cannot be captured", "clear support.graphs");
  EXPECT_FALSE(simgpu::violations().empty());
}

TEST_F(OnAGpu, CheckLayerFindsAPassThatAGraphReplaysDifferently) {
  // Stands for work that escapes the capture.
  struct Escaping final : Layer {
    LayerDescription describe(const std::vector<Shape>& inputs) const override {
      return whole->describe(inputs);
    }
    void forward(const LayerPass& pass) const override {
      whole->forward(pass);
      if (simgpu::counters().captures == 0) {
        for_each_item(pass, 1, [y = Array(pass, pass.output)](auto i) { y.set(i, y[i] + 1); });
      }
    }
    void input_gradient(const LayerPass& pass) const override { whole->input_gradient(pass); }
    std::shared_ptr<Layer> whole = own_relu();
  };
  EXPECT_ERROR(check_layer(Escaping(), {{2}}, open_devices("cuda:0")), CheckFailure,
               "other bits in output when a CUDA graph replays it", "pass.stream");
}

}  // namespace
}  // namespace millrace::test
