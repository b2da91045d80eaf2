#pragma once

// What cuBLAS and cuDNN have in common.

#include <functional>

#include "simgpu/machine/machine.hpp"
#include "simgpu/math/layout.hpp"

namespace simgpu {

struct LibraryHandle : Object {
  void* stream = nullptr;
};

struct Operand {
  const char* name = "";
  const void* data = nullptr;
  Layout layout;
  std::int64_t alignment = 1;

  [[nodiscard]] Span span() const { return Span::of(data, layout.extent_bytes()); }
};

enum class Relu : std::uint8_t { drops_nan, keeps_nan };

/// result = alpha * relu(f(first, second) + addends) + beta * result.
struct VendorCall {
  Kind kind = Kind::gemm;
  const char* name = "";
  Operand first;
  Operand second;
  Operand result;
  std::vector<Operand> addends;  ///< Each is repeated to the result's size.
  std::optional<Relu> relu;
  Span workspace;
  float alpha = 1;
  float beta = 0;
  bool tf32 = false;
  bool deterministic = true;
  bool spoiled = false;  ///< Gets one element wrong.
  double flops = 0;
  /// Adds f of the dense operands to the dense result, which starts at zero.
  std::function<void(const float*, const float*, float*)> compute;
};

/// Checks the handle and the operands, and enqueues the call on the handle's stream.
void enqueue_vendor_call(const LibraryHandle& handle, const VendorCall& call);

void* create_library_handle(std::unique_ptr<LibraryHandle> handle);
void destroy_library_handle(const LibraryHandle& handle);
void set_library_stream(LibraryHandle& handle, cudaStream_t stream);

}  // namespace simgpu
