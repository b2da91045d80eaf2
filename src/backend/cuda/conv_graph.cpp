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
               problem.precision == Precision::bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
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
                      .set<std::int64_t>(CUDNN_ATTR_CONVOLUTION_DILATIONS, {1, 1})
                      .set<std::int64_t>(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES,
                                         {window.stride_height, window.stride_width}),
                  problem);
}

}  // namespace

std::string name_of(const ConvProblem& problem) {
  const core::ImageShape& input = problem.shape.input;
  const core::Window& window = problem.shape.window;
  return fmt::format(
      "{} {} pass of a {}x{} convolution (stride {}x{}, padding {}x{}) from {}x{}x{}x{} to {} "
      "channels",
      to_string(problem.precision), attributes_of(problem.pass).name, window.height, window.width,
      window.stride_height, window.stride_width, window.pad_height, window.pad_width, input.rows,
      input.height, input.width, input.channels, problem.shape.out_channels);
}

Descriptor make_conv_graph(const ConvProblem& problem, cudnnHandle_t handle, int ordinal) {
  const core::ConvShape& shape = problem.shape;
  const core::ImageShape weights{shape.out_channels, shape.window.height, shape.window.width,
                                 shape.input.channels};
  const PassAttributes& attributes = attributes_of(problem.pass);
  const Descriptor operation =
      accepted(Descriptor(attributes.operation, ordinal)
                   .set(attributes.x, make_tensor(problem, ordinal, kInputId, shape.input))
                   .set(attributes.w, make_tensor(problem, ordinal, kWeightId, weights))
                   .set(attributes.y, make_tensor(problem, ordinal, kOutputId, shape.output()))
                   .set(attributes.convolution, make_convolution(problem, ordinal))
                   .set(attributes.alpha, 1.0F)
                   .set(attributes.beta, 0.0F),
               problem);
  return accepted(Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, ordinal)
                      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation)
                      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle),
                  problem);
}

cudnnStatus_t execute_conv(cudnnHandle_t handle, int ordinal, const Descriptor& plan,
                           const ConvOperands& operands) {
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, ordinal);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {kInputId, kWeightId, kOutputId})
      .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
           {const_cast<void*>(operands.x), const_cast<void*>(operands.w),
            const_cast<void*>(operands.y)})
      .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, operands.workspace)
      .finalize();
  return cudnnBackendExecute(handle, plan.get(), pack.get());
}

}  // namespace millrace::cuda
