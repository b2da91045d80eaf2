#pragma once

// The real cuDNN judges descriptors and makes plans. A copy of what it was told lets the simulated
// GPU execute them.

#include <cudnn.h>

#include <cstring>

#include "simgpu/api/vendor.hpp"
#include "simgpu/math/convolution.hpp"

namespace simgpu {

/// The library's own functions, whose names this program has taken.
struct RealCudnn {
  decltype(&cudnnGetVersion) version;
  decltype(&cudnnGetErrorString) error_string;
  decltype(&cudnnGetLastErrorString) last_error;
  decltype(&cudnnBackendCreateDescriptor) create;
  decltype(&cudnnBackendDestroyDescriptor) destroy;
  decltype(&cudnnBackendSetAttribute) set;
  decltype(&cudnnBackendGetAttribute) get;
  decltype(&cudnnBackendFinalize) finalize;
};

[[nodiscard]] const RealCudnn& real_cudnn();
cudnnStatus_t cudnn_call(const char* name, Role role, const std::function<void()>& body);

struct CudnnHandle : LibraryHandle {};

struct ConvolutionOperation {
  Convolution convolution;
  std::array<std::int64_t, 3> ids{};
  std::array<std::int64_t, 3> alignments{};
  float alpha = 1;
  float beta = 0;
  std::vector<std::pair<std::int64_t, Layout>> addends;  ///< Of an epilogue, with their ids.
  std::optional<Relu> relu;
};

struct EngineFacts {
  std::int64_t index = 0;
  std::int64_t workspace_bytes = 0;
  bool tensor_cores = false;
  bool deterministic = true;
};

using RealDescriptor = std::unique_ptr<void, decltype(&cudnnBackendDestroyDescriptor)>;

struct Descriptor : Object {
  explicit Descriptor(cudnnBackendDescriptorType_t kind);

  template <typename T>
  [[nodiscard]] std::vector<T> values(cudnnBackendAttributeName_t name) const {
    const auto found = attributes.find(name);
    std::vector<T> result(found == attributes.end() ? 0 : found->second.size() / sizeof(T));
    if (!result.empty()) {
      std::memcpy(result.data(), found->second.data(), result.size() * sizeof(T));
    }
    return result;
  }

  template <typename T>
  [[nodiscard]] T value(cudnnBackendAttributeName_t name, T otherwise = {}) const {
    const std::vector<T> all = values<T>(name);
    return all.empty() ? otherwise : all.front();
  }

  cudnnBackendDescriptorType_t type;
  RealDescriptor real;
  bool finalized = false;
  /// As they were set, except that floats are held as doubles.
  std::map<cudnnBackendAttributeName_t, std::vector<char>> attributes;
  /// These two pass from each descriptor to those that are made from it, down to the plan.
  std::shared_ptr<const ConvolutionOperation> operation;
  int planned_for = kNoDevice;
  EngineFacts engine;  ///< Of a plan.
};

[[nodiscard]] Descriptor& find_descriptor(const void* handle);
/// Null unless the descriptor is a convolution pass, or a graph of one and its epilogue.
[[nodiscard]] std::shared_ptr<const ConvolutionOperation> read_operation(
    const Descriptor& descriptor);

}  // namespace simgpu
