#include "backend/cuda/context.hpp"

#include "support/text.hpp"

namespace millrace::cuda {
namespace {

/// The oldest driver that runs CUDA 13. A newer number would be refused by such a driver.
constexpr unsigned kEntryPointVersion = 13000;

void check_switch(CUresult status, int ordinal) {
  check(status, ordinal, "switching the CUDA context");
}

}  // namespace

void* driver_symbol(int ordinal, const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kEntryPointVersion, cudaEnableDefault),
        ordinal, "cudaGetDriverEntryPointByVersion");
  if (function == nullptr) {
    support::fail<DeviceError>("cuda:{}: the driver lacks {}; reinstall it", ordinal, name);
  }
  return function;
}

Context::Context(int ordinal)
    : ordinal_(ordinal),
      get_current_(driver_function<decltype(get_current_)>(ordinal, "cuCtxGetCurrent")),
      set_current_(driver_function<decltype(set_current_)>(ordinal, "cuCtxSetCurrent")) {
  CUcontext previous = nullptr;
  check_switch(get_current_(&previous), ordinal);
  const cudaError_t created = cudaSetDevice(ordinal);
  const CUresult fetched = get_current_(&handle_);
  const CUresult restored = set_current_(previous);
  check(created, ordinal, "cudaSetDevice");
  check_switch(fetched, ordinal);
  check_switch(restored, ordinal);
}

bool Context::any_is_current() const {
  CUcontext current = nullptr;
  check_switch(get_current_(&current), ordinal_);
  return current != nullptr;
}

Context::Scope::Scope(const Context& context, std::nothrow_t /*tag*/) noexcept
    : context_(&context) {
  status_ = context.get_current_(&previous_);
  if (status_ == CUDA_SUCCESS && previous_ != context.handle_) {
    status_ = context.set_current_(context.handle_);
  }
}

Context::Scope::Scope(const Context& context) : Scope(context, std::nothrow) {
  check_switch(status_, context.ordinal_);
}

Context::Scope::~Scope() {
  if (status_ == CUDA_SUCCESS) {
    tolerate(context_->set_current_(previous_));
  }
}

}  // namespace millrace::cuda
