#include "backend/cuda/descriptor.hpp"

#include <algorithm>

namespace millrace::cuda {

Descriptor::State::~State() {
  if (handle != nullptr) {
    tolerate(cudnnBackendDestroyDescriptor(handle));
  }
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type, int ordinal)
    : state_(std::make_shared<State>()) {
  state_->ordinal = ordinal;
  check(cudnnBackendCreateDescriptor(type, &state_->handle), ordinal,
        "cudnnBackendCreateDescriptor");
}

Descriptor& Descriptor::set(Attribute name, const std::vector<Descriptor>& values) {
  std::vector<cudnnBackendDescriptor_t> handles;
  for (const Descriptor& value : values) {
    state_->needs.push_back(value.state_);
    handles.push_back(value.get());
  }
  return set_raw(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(handles), handles.data());
}

Descriptor& Descriptor::finalize() {
  check(cudnnBackendFinalize(get()), state_->ordinal, "cudnnBackendFinalize");
  return *this;
}

cudnnStatus_t Descriptor::try_finalize() {
  const cudnnStatus_t status = cudnnBackendFinalize(get());
  if (!is_refusal(status)) {
    check(status, state_->ordinal, "cudnnBackendFinalize");
  }
  return status;
}

std::int64_t Descriptor::count(Attribute name) const {
  std::int64_t count = 0;
  const cudnnStatus_t status =
      cudnnBackendGetAttribute(get(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count, nullptr);
  if (is_refusal(status)) {
    return 0;
  }
  check(status, state_->ordinal, "cudnnBackendGetAttribute");
  return count;
}

std::vector<Descriptor> Descriptor::children(Attribute name, cudnnBackendDescriptorType_t type,
                                             std::int64_t limit) const {
  // cuDNN fills descriptors that the caller has created.
  std::vector<Descriptor> result;
  std::vector<cudnnBackendDescriptor_t> handles;
  for (std::int64_t index = 0; index < limit; ++index) {
    result.emplace_back(type, state_->ordinal).state_->needs.push_back(state_);
    handles.push_back(result.back().get());
  }
  if (limit > 0) {
    const std::int64_t filled = get_raw(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, limit, handles.data());
    result.erase(result.begin() + filled, result.end());
  }
  return result;
}

Descriptor& Descriptor::set_raw(Attribute name, cudnnBackendAttributeType_t type,
                                std::int64_t count, const void* values) {
  check(cudnnBackendSetAttribute(get(), name, type, count, values), state_->ordinal,
        "cudnnBackendSetAttribute");
  return *this;
}

std::int64_t Descriptor::get_raw(Attribute name, cudnnBackendAttributeType_t type,
                                 std::int64_t limit, void* values) const {
  std::int64_t count = 0;
  check(cudnnBackendGetAttribute(get(), name, type, limit, &count, values), state_->ordinal,
        "cudnnBackendGetAttribute");
  return std::min(count, limit);
}

}  // namespace millrace::cuda
