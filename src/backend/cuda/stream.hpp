#pragma once

#include <memory>

#include "backend/cuda/device.hpp"

namespace millrace::cuda {

std::unique_ptr<core::Stream> make_stream(CudaDevice& device, core::StreamRole role);
std::unique_ptr<core::Event> make_event(const CudaDevice& device, core::EventKind kind);

inline cudaStream_t handle_of(core::Stream& stream) {
  return static_cast<cudaStream_t>(stream.native_handle());
}

}  // namespace millrace::cuda
