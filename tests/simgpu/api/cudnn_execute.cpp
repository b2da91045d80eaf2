// cuDNN's handles, and the execution of a plan as its descriptors define it.

#include <algorithm>

#include "simgpu/api/cudnn.hpp"

namespace simgpu {
namespace {

struct PassAttributes {
  cudnnBackendDescriptorType_t type;
  std::size_t result;
  cudnnBackendAttributeName_t alpha;
  cudnnBackendAttributeName_t beta;
  cudnnBackendAttributeName_t window;
  std::array<cudnnBackendAttributeName_t, 3> tensors;
};

constexpr PassAttributes kPassAttributes[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     kOutput,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     kInput,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY}},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     kFilter,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY}},
};

constexpr const char* kTensorNames[] = {"the input", "the filter", "the output"};
constexpr const char* kPassNames[] = {"convolution_input_gradient", "convolution_weight_gradient",
                                      "convolution_forward"};

/// cuDNN lists dimensions as N, C, H, W.
Layout read_layout(const Descriptor& tensor) {
  const auto sizes = tensor.values<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
  const auto strides = tensor.values<std::int64_t>(CUDNN_ATTR_TENSOR_STRIDES);
  const auto type = tensor.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE);
  require(sizes.size() == 4 && strides.size() == 4 &&
              (type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_BFLOAT16),
          CUDNN_STATUS_NOT_SUPPORTED, "only four dimensions of fp32 or bf16 are simulated");
  return {type == CUDNN_DATA_FLOAT ? Element::float32 : Element::bfloat16,
          {sizes[0], sizes[2], sizes[3], sizes[1]},
          {strides[0], strides[2], strides[3], strides[1]}};
}

void read_window(const Descriptor& window, Convolution& convolution) {
  const auto pair = [&](cudnnBackendAttributeName_t name) {
    const auto values = window.values<std::int64_t>(name);
    require(values.size() == 2, CUDNN_STATUS_NOT_SUPPORTED, "only 2-D windows are simulated");
    return std::array{values[0], values[1]};
  };
  convolution.padding = pair(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
  convolution.stride = pair(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
  convolution.dilation = pair(CUDNN_ATTR_CONVOLUTION_DILATIONS);
  convolution.flipped =
      window.value(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CONVOLUTION) == CUDNN_CONVOLUTION;
}

const Descriptor& find_finalized(const void* handle, cudnnBackendDescriptorType_t type) {
  const Descriptor& descriptor = find_descriptor(handle);
  require(descriptor.type == type && descriptor.finalized, CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED,
          "a descriptor is of the wrong type or not finalised");
  return descriptor;
}

void* pointer_in(const Descriptor& pack, std::int64_t id, const char* name) {
  const auto ids = pack.values<std::int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto pointers = pack.values<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  const auto at = static_cast<std::size_t>(std::find(ids.begin(), ids.end(), id) - ids.begin());
  require(at < ids.size() && at < pointers.size(), CUDNN_STATUS_BAD_PARAM,
          "the variant pack has no pointer for ", name);
  return pointers[at];
}

Operand bind(const ConvolutionOperation& operation, const Descriptor& pack, std::size_t tensor) {
  return {kTensorNames[tensor], pointer_in(pack, operation.ids[tensor], kTensorNames[tensor]),
          operation.convolution.tensors[tensor], operation.alignments[tensor]};
}

/// The convolution of a graph, followed by its pointwise operations: additions, and last a ReLU.
std::shared_ptr<const ConvolutionOperation> read_graph(const Descriptor& graph) {
  const auto steps = graph.values<void*>(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  if (steps.size() < 2 || !graph.operation) {
    return nullptr;
  }
  auto operation = std::make_shared<ConvolutionOperation>(*graph.operation);
  for (std::size_t index = 1; index < steps.size(); ++index) {
    const auto part = [&](cudnnBackendAttributeName_t name) -> const Descriptor& {
      return find_descriptor(find_descriptor(steps[index]).value<void*>(name));
    };
    const auto id = [&](cudnnBackendAttributeName_t name) {
      return part(name).value<std::int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
    };
    const Descriptor& function = part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const auto mode = function.value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    require(id(CUDNN_ATTR_OPERATION_POINTWISE_XDESC) == operation->ids[kOutput] &&
                !operation->relu &&
                (mode == CUDNN_POINTWISE_ADD || mode == CUDNN_POINTWISE_RELU_FWD),
            CUDNN_STATUS_NOT_SUPPORTED, "only a chain of additions and a ReLU is simulated");
    if (mode == CUDNN_POINTWISE_RELU_FWD) {
      // CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, by number because it is deprecated.
      const bool keeps = function.value<int>(static_cast<cudnnBackendAttributeName_t>(2)) == 1;
      operation->relu = keeps ? Relu::keeps_nan : Relu::drops_nan;
    } else {
      operation->addends.emplace_back(id(CUDNN_ATTR_OPERATION_POINTWISE_BDESC),
                                      read_layout(part(CUDNN_ATTR_OPERATION_POINTWISE_BDESC)));
    }
    operation->ids[kOutput] = id(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    operation->convolution.tensors[kOutput] =
        read_layout(part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC));
  }
  return operation;
}

bool is_spoiled(const Descriptor& plan) {
  Machine& state = machine();
  const std::string engine = text(plan.operation->convolution.result, " ", plan.engine.index);
  if (state.engines_to_spoil > 0 && state.spoiled_engines.insert(engine).second) {
    --state.engines_to_spoil;
  }
  return state.spoiled_engines.contains(engine);
}

VendorCall call_of(const Descriptor& plan, const Descriptor& pack) {
  const std::shared_ptr<const ConvolutionOperation>& operation = plan.operation;
  require(operation != nullptr, CUDNN_STATUS_NOT_SUPPORTED, "only convolutions are simulated");
  const Convolution& convolution = operation->convolution;
  const std::size_t first = (convolution.result + 1) % 3;
  const std::size_t second = (convolution.result + 2) % 3;
  const Span workspace =
      Span::of(pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), plan.engine.workspace_bytes);
  require(workspace.size() == 0 || workspace.begin % 16 == 0,
          CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER, "the workspace is misaligned");
  const Layout& filter = convolution.tensors[kFilter];
  const std::int64_t window = filter.count() / filter.sizes[0];
  // Engines differ a little on the virtual clock, so that a choice by timing has something to find.
  const auto slowdown = static_cast<double>(4 + plan.engine.index % 5) / 4;
  std::vector<Operand> addends;
  for (const auto& [id, layout] : operation->addends) {
    addends.push_back({"an addend", pointer_in(pack, id, "an addend"), layout, 16});
  }
  return {
      .kind = Kind::convolution,
      .name = kPassNames[convolution.result],
      .first = bind(*operation, pack, first),
      .second = bind(*operation, pack, second),
      .result = bind(*operation, pack, convolution.result),
      .addends = addends,
      .relu = operation->relu,
      .workspace = workspace,
      .alpha = operation->alpha,
      .beta = operation->beta,
      .tf32 = plan.engine.tensor_cores,
      .deterministic = plan.engine.deterministic,
      .spoiled = is_spoiled(plan),
      .flops = 2 * slowdown * static_cast<double>(convolution.tensors[kOutput].count() * window),
      .compute = [operation, first, second](const float* a, const float* b, float* result) {
        std::array<const float*, 3> operands{};
        operands[first] = a;
        operands[second] = b;
        convolve(operation->convolution, operands, result);
      }};
}

CudnnHandle& find_cudnn(cudnnHandle_t handle) {
  return find<CudnnHandle>(handle, "cuDNN handle");
}

}  // namespace

std::shared_ptr<const ConvolutionOperation> read_operation(const Descriptor& descriptor) {
  for (const PassAttributes& pass : kPassAttributes) {
    if (pass.type != descriptor.type) {
      continue;
    }
    auto operation = std::make_shared<ConvolutionOperation>();
    operation->convolution.result = pass.result;
    operation->alpha = static_cast<float>(descriptor.value(pass.alpha, 1.0));
    operation->beta = static_cast<float>(descriptor.value(pass.beta, 0.0));
    for (std::size_t index = 0; index < 3; ++index) {
      const Descriptor& tensor = find_descriptor(descriptor.value<void*>(pass.tensors[index]));
      operation->convolution.tensors[index] = read_layout(tensor);
      operation->ids[index] = tensor.value<std::int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID);
      operation->alignments[index] =
          tensor.value<std::int64_t>(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 1);
    }
    read_window(find_descriptor(descriptor.value<void*>(pass.window)), operation->convolution);
    return operation;
  }
  return read_graph(descriptor);
}

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return cudnn_call(__func__, Role::work, [&] {
    *handle = static_cast<cudnnHandle_t>(create_library_handle(std::make_unique<CudnnHandle>()));
  });
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return cudnn_call(__func__, Role::release, [&] { destroy_library_handle(find_cudnn(handle)); });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return cudnn_call(__func__, Role::work, [&] { set_library_stream(find_cudnn(handle), stream); });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  return cudnn_call(__func__, Role::work, [&] {
    const CudnnHandle& cudnn = find_cudnn(handle);
    const Descriptor& planned = find_finalized(plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    require(planned.planned_for == kNoDevice || planned.planned_for == cudnn.device,
            CUDNN_STATUS_BAD_PARAM, "the plan belongs to device ", planned.planned_for);
    if (machine().convolutions_to_refuse > 0) {
      --machine().convolutions_to_refuse;
      throw Failure{cudaErrorUnknown, CUDNN_STATUS_NOT_SUPPORTED};
    }
    enqueue_vendor_call(
        cudnn, call_of(planned, find_finalized(pack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)));
  });
}

}  // extern "C"
}  // namespace simgpu
