#include "backend/cuda/conv_graph.hpp"

#include <algorithm>
#include <array>
#include <climits>

#include "support/text.hpp"

namespace millrace::cuda {
namespace {

constexpr std::int64_t kInputId = 'x';
constexpr std::int64_t kWeightId = 'w';
constexpr std::int64_t kOutputId = 'y';
constexpr std::int64_t kBiasId = 'b';
constexpr std::int64_t kResidualId = 'r';
/// Results between the operations of a graph, which never reach memory, have ids below this.
constexpr std::int64_t kVirtualIds = 8;
/// By number, because the headers mark it as deprecated.
constexpr auto kNanPolicy = static_cast<Descriptor::Attribute>(2);
/// The alignment that cuDNN is told of. No engine asks for more.
constexpr std::int64_t kDeclaredAlignment = 16;

struct PassAttributes {
  const char* name;
  cudnnBackendDescriptorType_t operation;
  Descriptor::Attribute alpha, beta, convolution, x, w, y;
};

/// In the order of PassKind.
constexpr std::array<PassAttributes, 3> kPassAttributes{{
    {"forward", CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
    {"input gradient", CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
    {"weight gradient", CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
}};

const PassAttributes& attributes_of(core::PassKind pass) {
  return kPassAttributes.at(static_cast<std::size_t>(pass));
}

Descriptor accepted(Descriptor descriptor, const ConvProblem& problem) {
  if (const cudnnStatus_t status = descriptor.try_finalize(); status != CUDNN_STATUS_SUCCESS) {
    support::fail("cuDNN refuses the {}: {}; change the layer's shape or the precision",
                  name_of(problem), explain(status));
  }
  return descriptor;
}

/// cuDNN lists dimensions as N, C, H, W whatever the layout; the strides make it NHWC.
Descriptor make_tensor(const ConvProblem& problem, int ordinal, std::int64_t id,
                       const core::ImageShape& shape) {
  if (shape.elements() > INT_MAX) {
    support::fail(
        "the {} has a tensor of {} elements, which is too large for cuDNN (at most {}); use "
        "smaller micro-batches or images",
        name_of(problem), shape.elements(), INT_MAX);
  }
  const std::int64_t line = shape.width * shape.channels;
  return accepted(
      Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR, ordinal)
          .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
          .set(CUDNN_ATTR_TENSOR_DATA_TYPE,
               problem.precision == Precision::bf16 && id >= kVirtualIds ? CUDNN_DATA_BFLOAT16
                                                                         : CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, id < kVirtualIds)
          .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, kDeclaredAlignment)
          .set(CUDNN_ATTR_TENSOR_DIMENSIONS,
               {shape.rows, shape.channels, shape.height, shape.width})
          .set(CUDNN_ATTR_TENSOR_STRIDES,
               {shape.height * line, std::int64_t{1}, line, shape.channels}),
      problem);
}

Descriptor make_convolution(const ConvProblem& problem, int ordinal) {
  const core::Window& window = problem.shape.window;
  const std::initializer_list<std::int64_t> padding{window.pad_height, window.pad_width};
  return accepted(Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, ordinal)
                      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT)
                      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
                      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::int64_t{2})
                      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)
                      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)
                      .set<std::int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS,
                                         {window.dilation_height, window.dilation_width})
                      .set<std::int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES,
                                         {window.stride_height, window.stride_width}),
                  problem);
}

/// Appends the operations that lead from the convolution's result to y. They come in the one order
/// for which cuDNN has compiled engines.
void append_epilogue(const ConvProblem& problem, int ordinal, Descriptor result,
                     std::vector<Descriptor>& operations) {
  const core::ImageShape output = problem.shape.output();
  const auto append = [&](cudnnPointwiseMode_t mode, const Descriptor* addend, bool last) {
    Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, ordinal);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, result);
    if (addend != nullptr) {
      operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, *addend);
    }
    result = make_tensor(problem, ordinal, last ? kOutputId : std::ssize(operations) + 1, output);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result)
        .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
             accepted(Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, ordinal)
                          .set(CUDNN_ATTR_POINTWISE_MODE, mode)
                          .set(kNanPolicy, NanPolicy::keep)
                          .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_DATA_FLOAT),
                      problem));
    operations.push_back(accepted(operation, problem));
  };
  if (problem.epilogue.residual) {
    const Descriptor residual = make_tensor(problem, ordinal, kResidualId, output);
    append(CUDNN_POINTWISE_ADD, &residual, false);
  }
  const Descriptor bias = make_tensor(problem, ordinal, kBiasId, {1, 1, 1, output.channels});
  append(CUDNN_POINTWISE_ADD, &bias, !problem.epilogue.relu);
  if (problem.epilogue.relu) {
    append(CUDNN_POINTWISE_RELU_FWD, nullptr, true);
  }
}

}  // namespace

std::string name_of(const ConvProblem& problem) {
  const core::ImageShape& input = problem.shape.input;
  const core::Window& window = problem.shape.window;
  return fmt::format(
      "{} {} pass of a {}x{} convolution (stride {}x{}, padding {}x{}) from {}x{}x{}x{} to {} "
      "channels{}{}{}{}{}",
      to_string(problem.precision), attributes_of(problem.pass).name, window.height, window.width,
      window.stride_height, window.stride_width, window.pad_height, window.pad_width, input.rows,
      input.height, input.width, input.channels, problem.shape.out_channels,
      problem.shape.groups > 1 ? fmt::format(" in {} groups", problem.shape.groups) : "",
      window.dilated()
          ? fmt::format(", dilation {}x{}", window.dilation_height, window.dilation_width)
          : "",
      problem.epilogue.residual ? ", residual" : "", problem.epilogue.bias ? ", bias" : "",
      problem.epilogue.relu ? ", ReLU" : "");
}

Descriptor make_conv_graph(const ConvProblem& problem, cudnnHandle_t handle, int ordinal) {
  const core::ConvShape& shape = problem.shape;
  const core::ImageShape weights = shape.weights();  // Their channels tell cuDNN the groups.
  const PassAttributes& attributes = attributes_of(problem.pass);
  const Descriptor result =
      make_tensor(problem, ordinal, problem.epilogue.bias ? 1 : kOutputId, shape.output());
  std::vector<Descriptor> operations{
      accepted(Descriptor(attributes.operation, ordinal)
                   .set(attributes.x, make_tensor(problem, ordinal, kInputId, shape.input))
                   .set(attributes.w, make_tensor(problem, ordinal, kWeightId, weights))
                   .set(attributes.y, result)
                   .set(attributes.convolution, make_convolution(problem, ordinal))
                   .set(attributes.alpha, 1.0F)
                   .set(attributes.beta, 0.0F),
               problem)};
  if (problem.epilogue.bias) {
    append_epilogue(problem, ordinal, result, operations);
  }
  return accepted(Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, ordinal)
                      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)
                      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle),
                  problem);
}

cudnnStatus_t execute_conv(cudnnHandle_t handle, int ordinal, const Descriptor& plan,
                           const ConvOperands& operands) {
  std::vector<std::int64_t> ids;
  std::vector<void*> pointers;
  for (const auto& [id, pointer] : {std::pair{kInputId, operands.x},
                                    {kWeightId, operands.w},
                                    {kOutputId, operands.y},
                                    {kBiasId, operands.bias},
                                    {kResidualId, operands.residual}}) {
    if (pointer != nullptr) {
      ids.push_back(id);
      pointers.push_back(const_cast<void*>(pointer));
    }
  }
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, ordinal);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers)
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, operands.workspace)
      .finalize();
  return cudnnBackendExecute(handle, plan.get(), pack.get());
}

}  // namespace millrace::cuda
