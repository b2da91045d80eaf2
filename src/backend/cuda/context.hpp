#pragma once

#include <functional>
#include <memory>
#include <new>
#include <type_traits>

#include <cuda.h>

#include "backend/cuda/status.hpp"

namespace millrace::cuda {

/// Owns a vendor's handle, and releases it with its GPU current.
template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

/// A function of the driver. It is fetched at run time, so that a machine without the driver can
/// still start the program. `ordinal` names the GPU in messages.
void* driver_symbol(int ordinal, const char* name);

template <typename Function>
Function driver_function(int ordinal, const char* name) {
  return reinterpret_cast<Function>(driver_symbol(ordinal, name));
}

/// A view of one GPU's primary context, which lives as long as the process.
class Context {
 public:
  /// Makes a context current while it lives, then restores the thread's own, or its lack of one.
  /// cudaSetDevice cannot do that: going back to device 0 would create a context there.
  class Scope {
   public:
    explicit Scope(const Context& context);
    /// For destructors, which must go on whatever happens.
    Scope(const Context& context, std::nothrow_t /*tag*/) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Context* context_;
    CUcontext previous_ = nullptr;
    CUresult status_ = CUDA_SUCCESS;
  };

  /// Creates the context if the process has none on that GPU.
  explicit Context(int ordinal);

  [[nodiscard]] int ordinal() const { return ordinal_; }

  /// Whether the calling thread has a current context, of whichever GPU.
  [[nodiscard]] bool any_is_current() const;

  /// Runs a vendor's function with the GPU current, and throws DeviceError if it fails.
  template <typename Function>
  void call(const char* what, Function function) const {
    const Scope scope(*this);
    check(function(), ordinal_, what);
  }

  /// Calls make(&handle), and later destroy(handle).
  template <typename Handle, typename Make, typename Destroy>
  [[nodiscard]] Owned<Handle> create(const char* what, Make make, Destroy destroy) const {
    Handle handle = nullptr;
    call(what, [&] { return make(&handle); });
    return own(handle, destroy);
  }

  template <typename Handle, typename Destroy>
  [[nodiscard]] Owned<Handle> own(Handle handle, Destroy destroy) const {
    return Owned<Handle>(handle, [context = *this, destroy](Handle owned) {
      const Scope scope(context, std::nothrow);
      tolerate(destroy(owned));
    });
  }

 private:
  int ordinal_;
  decltype(&cuCtxGetCurrent) get_current_ = nullptr;
  decltype(&cuCtxSetCurrent) set_current_ = nullptr;
  CUcontext handle_ = nullptr;
};

}  // namespace millrace::cuda
