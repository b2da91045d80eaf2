// Parameter views and DLPack, where the host can touch the memory.

#include <millrace/dlpack.hpp>

#include "train/training.hpp"

namespace millrace::test {
namespace {

/// The elements of a strided tensor in row-major order.
Tensor gathered(const DLTensor& tensor) {
  Tensor result(DType::float32, Shape(tensor.shape, tensor.shape + tensor.ndim));
  for (std::int64_t element = 0; element < element_count(result.shape()); ++element) {
    std::int64_t offset = 0;
    for (std::int64_t axis = tensor.ndim - 1, rest = element; axis >= 0; --axis) {
      offset += rest % tensor.shape[axis] * tensor.strides[axis];
      rest /= tensor.shape[axis];
    }
    result.values<float>()[element] = static_cast<const float*>(tensor.data)[offset];
  }
  return result;
}

TEST(HostViews, AnOptimizerOfOnesOwnEqualsTheBuiltInSgd) {
  const Model model = small_resnet();
  const Recipe run{{.stages = 2, .replicas = 2, .batch = 8, .optimizer_states = 0}, Sgd{.lr = 0.1}};
  Trainer built_in = make_trainer(model, run);
  Trainer own = make_trainer(model, run);
  const std::vector<ParameterView> views = own.parameters();
  for (int step = 0; step < 3; ++step) {
    for (Trainer* trainer : {&built_in, &own}) {
      trainer->forward_backward(views_of(random_batch(model, 8, step)), Accumulate::more);
      trainer->forward_backward(views_of(random_batch(model, 8, 9 + step)), Accumulate::more);
      if (step == 1) {
        trainer->clip_grad_norm(0.01);
      }
    }
    built_in.update();
    const auto scale = static_cast<float>(own.gradient_scale());
    own.synchronize();
    for (const ParameterView& view : views) {
      for (std::int64_t i = 0; i < view.extent; ++i) {
        view.values[i] -= 0.1F * scale * view.gradients[i];
      }
    }
    own.commit_parameters();
  }
  own.commit_parameters();  // With no gradients it is no step.
  EXPECT_EQ(own.steps(), 3);
  EXPECT_TRUE(all_close(own.weights(), built_in.weights(), 1e-5));
  EXPECT_EQ(views.back().replica, 1);
  EXPECT_EQ(views.back().device, 3);
}

TEST(HostViews, TheirStridesGivePyTorchsLayout) {
  const Model model = small_resnet();
  Trainer trainer = make_trainer(model, {{.stages = 2, .inference_only = true}});
  const TensorMap expected = initial_weights(model, 0);
  std::int64_t elements = 0;
  for (const ParameterView& view : trainer.parameters()) {
    DLManagedTensor* exported = to_dlpack(view, ParameterPart::values);
    EXPECT_EQ(exported->dl_tensor.device.device_type, kDLCPU);
    EXPECT_TRUE(same_bits({{"", gathered(exported->dl_tensor)}}, {{"", expected.at(view.name)}}));
    exported->deleter(exported);
    elements += element_count(view.shape);
    EXPECT_ERROR(to_dlpack(view, ParameterPart::gradients), InvalidArgument, view.name);
  }
  EXPECT_EQ(elements, model.parameter_count());
  trainer.commit_parameters();
  EXPECT_TRUE(same_bits(trainer.weights(), expected));
}

TEST(HostViews, TheCpuRefusesWhatOnlyAGpuCanDoAndTrainsOn) {
  const Model model = chain(2);
  Trainer trainer = make_trainer(model, {{.batch = 4}});
  const TensorMap rows = random_batch(model, 4, 0);
  Batch batch = views_of(rows);
  batch.at("x").residence = Residence::gpu;
  EXPECT_ERROR(trainer.step(batch), DataError, "'x' lies on cuda:0", "host");
  EXPECT_ERROR(Tensor(batch.at("x")), InvalidArgument, "cuda:0");
  EXPECT_ERROR(trainer.run_before(nullptr), InvalidArgument, "CPU", "synchronize");
  EXPECT_ERROR(trainer.run_after(nullptr), InvalidArgument, "CPU");
  EXPECT_ERROR(trainer.gradient_scale(), InvalidArgument, "forward_backward first");
  EXPECT_GT(trainer.step(views_of(rows)).loss(), 0);
}

TEST(Dlpack, EveryTypeMakesTheRoundTripAndItsOwnerGoesWithTheLastView) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16, DType::float64,
                            DType::uint8, DType::int32, DType::int64}) {
    auto memory = std::make_shared<Tensor>(dtype, Shape{2, 1, 3});
    const std::weak_ptr<Tensor> watch = memory;
    DLManagedTensor* exported =
        to_dlpack({memory->bytes().data(), dtype, {2, 1, 3}, Residence::gpu, 2, memory});
    memory.reset();
    EXPECT_EQ(exported->dl_tensor.dtype.bits, 8 * size_of(dtype));
    exported->dl_tensor.strides[1] = 77;  // Any stride suits a size of one.
    exported->dl_tensor.byte_offset = 8;
    TensorView view = from_dlpack(exported);
    EXPECT_EQ(view.data, watch.lock()->bytes().data() + 8);
    EXPECT_EQ(std::tuple(view.dtype, view.shape, view.residence, view.gpu),
              std::tuple(dtype, Shape{2, 1, 3}, Residence::gpu, 2));
    view = {};
    EXPECT_TRUE(watch.expired());
  }
}

/// DLManagedTensorVersioned, which older headers lack.
struct Versioned {
  struct {
    std::uint32_t major;
    std::uint32_t minor;
  } version;
  void* manager_ctx;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};

TEST(Dlpack, AViewIsExportedAsReadOnly) {
  const auto flags_of = [](Versioned* exported) {
    const std::uint64_t flags = exported->flags;
    exported->deleter(exported);
    return flags;
  };
  float value = 0;
  const Tensor tensor(DType::float32, {1});
  EXPECT_EQ(flags_of(to_dlpack<Versioned>(tensor.view())), 1);
  EXPECT_EQ(flags_of(to_dlpack<Versioned>(tensor)), 0);
  EXPECT_EQ(flags_of(to_dlpack<Versioned>({.values = &value}, ParameterPart::values)), 0);
}

TEST(Dlpack, WhatCannotBeViewedIsRefused) {
  const auto changed = [](const std::function<void(DLTensor&)>& change) {
    DLManagedTensor* exported = to_dlpack(Tensor(DType::float32, {2, 3}));
    change(exported->dl_tensor);
    return from_dlpack(exported);
  };
  EXPECT_ERROR(changed([](DLTensor& t) { std::swap(t.strides[0], t.strides[1]); }), DataError,
               "strides [1, 3]", "contiguous");
  EXPECT_ERROR(changed([](DLTensor& t) { t.dtype.code = kDLComplex; }), DataError, "convert");
  EXPECT_ERROR(changed([](DLTensor& t) { t.device.device_type = kDLMetal; }), DataError, "CUDA");
  EXPECT_ERROR(changed([](DLTensor& t) { t.shape = nullptr; }), DataError, "no shape");
  EXPECT_ERROR(from_dlpack<DLManagedTensor>(nullptr), DataError, "null");
}

}  // namespace
}  // namespace millrace::test
