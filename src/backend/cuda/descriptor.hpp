#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "backend/cuda/status.hpp"

namespace millrace::cuda {

/// cudnnNanPropagation_t, whose names the headers mark as deprecated.
enum class NanPolicy : int { drop, keep };  // NOLINT(performance-enum-size): cuDNN reads an int.

/// The tag under which cuDNN passes a value of type T.
template <typename T>
constexpr cudnnBackendAttributeType_t attribute_type() {
  if constexpr (std::is_same_v<T, std::int64_t>) {
    return CUDNN_TYPE_INT64;
  } else if constexpr (std::is_same_v<T, bool>) {
    return CUDNN_TYPE_BOOLEAN;
  } else if constexpr (std::is_same_v<T, NanPolicy>) {
    return CUDNN_TYPE_NAN_PROPOGATION;
  } else if constexpr (std::is_same_v<T, cudnnPointwiseMode_t>) {
    return CUDNN_TYPE_POINTWISE_MODE;
  } else if constexpr (std::is_same_v<T, float>) {
    return CUDNN_TYPE_FLOAT;
  } else if constexpr (std::is_same_v<T, void*>) {
    return CUDNN_TYPE_VOID_PTR;
  } else if constexpr (std::is_same_v<T, cudnnHandle_t>) {
    return CUDNN_TYPE_HANDLE;
  } else if constexpr (std::is_same_v<T, cudnnDataType_t>) {
    return CUDNN_TYPE_DATA_TYPE;
  } else if constexpr (std::is_same_v<T, cudnnConvolutionMode_t>) {
    return CUDNN_TYPE_CONVOLUTION_MODE;
  } else if constexpr (std::is_same_v<T, cudnnBackendHeurMode_t>) {
    return CUDNN_TYPE_HEUR_MODE;
  } else if constexpr (std::is_same_v<T, cudnnBackendKnobType_t>) {
    return CUDNN_TYPE_KNOB_TYPE;
  } else if constexpr (std::is_same_v<T, cudnnBackendBehaviorNote_t>) {
    return CUDNN_TYPE_BEHAVIOR_NOTE;
  } else {
    static_assert(std::is_same_v<T, cudnnBackendNumericalNote_t>);
    return CUDNN_TYPE_NUMERICAL_NOTE;
  }
}

/// A descriptor of cuDNN's backend API. Copies share it. It keeps alive the descriptors that it was
/// given or came from, since cuDNN does not promise to copy them. Failures throw DeviceError.
class Descriptor {
 public:
  using Attribute = cudnnBackendAttributeName_t;

  /// `ordinal` names the GPU in messages.
  Descriptor(cudnnBackendDescriptorType_t type, int ordinal);

  [[nodiscard]] cudnnBackendDescriptor_t get() const { return state_->handle; }

  template <typename T>
  Descriptor& set(Attribute name, std::initializer_list<T> values) {
    return set_raw(name, attribute_type<T>(), std::ssize(values), values.begin());
  }
  template <typename T>
  Descriptor& set(Attribute name, T value) {
    return set(name, {value});
  }
  template <typename T>
  Descriptor& set(Attribute name, const std::vector<T>& values) {
    return set_raw(name, attribute_type<T>(), std::ssize(values), values.data());
  }
  Descriptor& set(Attribute name, const Descriptor& value) { return set(name, std::vector{value}); }
  Descriptor& set(Attribute name, const std::vector<Descriptor>& values);

  Descriptor& finalize();
  /// Returns a refusal instead of throwing it.
  [[nodiscard]] cudnnStatus_t try_finalize();

  /// At most `limit` values of an attribute.
  template <typename T>
  [[nodiscard]] std::vector<T> values(Attribute name, std::int64_t limit) const {
    std::vector<T> result(limit);
    result.resize(get_raw(name, attribute_type<T>(), limit, result.data()));
    return result;
  }
  template <typename T>
  [[nodiscard]] T value(Attribute name) const {
    T result{};
    get_raw(name, attribute_type<T>(), 1, &result);
    return result;
  }

  /// How many descriptors an attribute holds.
  [[nodiscard]] std::int64_t count(Attribute name) const;
  /// At most `limit` of them, which are of the given type.
  [[nodiscard]] std::vector<Descriptor> children(Attribute name, cudnnBackendDescriptorType_t type,
                                                 std::int64_t limit) const;

 private:
  struct State {
    State() = default;
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State();

    cudnnBackendDescriptor_t handle = nullptr;
    int ordinal = 0;
    std::vector<std::shared_ptr<State>> needs;
  };

  Descriptor& set_raw(Attribute name, cudnnBackendAttributeType_t type, std::int64_t count,
                      const void* values);
  std::int64_t get_raw(Attribute name, cudnnBackendAttributeType_t type, std::int64_t limit,
                       void* values) const;

  std::shared_ptr<State> state_;
};

}  // namespace millrace::cuda
