#pragma once

// Exchanges tensors with other libraries, without copying. It needs DLPack's header, 0.6 or later,
// and works with DLManagedTensor and with DLManagedTensorVersioned. millrace.hpp leaves it out.

#ifndef DLPACK_DLPACK_H_  // A framework's own copy will do, such as <ATen/dlpack.h>.
#include <dlpack/dlpack.h>
#endif

#include <array>
#include <memory>
#include <string>
#include <utility>

#include <millrace/error.hpp>
#include <millrace/trainer.hpp>

namespace millrace {
namespace detail {

/// In the order of DType.
constexpr std::array<DLDataType, 7> kDlpackTypes{{{kDLFloat, 32, 1},
                                                  {kDLBfloat, 16, 1},
                                                  {kDLFloat, 16, 1},
                                                  {kDLFloat, 64, 1},
                                                  {kDLUInt, 8, 1},
                                                  {kDLInt, 32, 1},
                                                  {kDLInt, 64, 1}}};

inline DType dtype_from_dlpack(DLDataType type) {
  for (std::size_t index = 0; index < kDlpackTypes.size(); ++index) {
    if (type.code == kDlpackTypes[index].code && type.bits == kDlpackTypes[index].bits &&
        type.lanes == 1) {
      return static_cast<DType>(index);
    }
  }
  throw DataError("a DLPack tensor has the type code " + std::to_string(type.code) + " with " +
                  std::to_string(type.bits) +
                  " bits, which is no DType; convert it to float32, uint8 or int64");
}

inline Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

template <typename Managed>
Managed* export_dlpack(TensorView view, Shape strides, [[maybe_unused]] bool read_only) {
  struct Holder {
    TensorView view;
    Shape strides;
    Managed managed{};
  };
  auto* holder = new Holder{std::move(view), std::move(strides)};
  if constexpr (requires { holder->managed.version; }) {
    holder->managed.version = {1, 0};
    holder->managed.flags = read_only ? 1 : 0;  // DLPACK_FLAG_BITMASK_READ_ONLY.
  }
  holder->managed.manager_ctx = holder;
  holder->managed.deleter = [](Managed* self) { delete static_cast<Holder*>(self->manager_ctx); };
  DLTensor& tensor = holder->managed.dl_tensor;
  const bool on_gpu = holder->view.residence == Residence::gpu;
  tensor.data = const_cast<void*>(holder->view.data);  // NOLINT(*-const-cast)
  tensor.device = {on_gpu ? kDLCUDA : kDLCPU, on_gpu ? holder->view.gpu : 0};
  tensor.ndim = static_cast<int>(holder->view.shape.size());
  tensor.dtype = kDlpackTypes.at(static_cast<std::size_t>(holder->view.dtype));
  tensor.shape = holder->view.shape.data();
  tensor.strides = holder->strides.data();
  return &holder->managed;
}

}  // namespace detail

/// A view of someone else's tensor. Throws DataError unless it is dense and row-major, has one of
/// our types, and lies on the host or on a CUDA device.
[[nodiscard]] inline TensorView from_dlpack(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    throw DataError("a DLPack tensor has no shape; pass it as its producer made it");
  }
  TensorView view{static_cast<const std::byte*>(tensor.data) + tensor.byte_offset,
                  detail::dtype_from_dlpack(tensor.dtype),
                  Shape(tensor.shape, tensor.shape + tensor.ndim)};
  const DLDeviceType place = tensor.device.device_type;
  if (place == kDLCUDA || place == kDLCUDAManaged) {
    view.residence = Residence::gpu;
    view.gpu = tensor.device.device_id;
  } else if (place == kDLCUDAHost) {
    view.residence = Residence::pinned;
  } else if (place != kDLCPU) {
    throw DataError("a DLPack tensor lies on a device of type " + std::to_string(place) +
                    "; move it to the CPU or to a CUDA device");
  }
  if (element_count(view.shape) == 0 || tensor.strides == nullptr) {
    return view;
  }
  const Shape dense = detail::dense_strides(view.shape);
  for (std::size_t axis = 0; axis < dense.size(); ++axis) {
    if (view.shape[axis] > 1 && tensor.strides[axis] != dense[axis]) {
      throw DataError("a DLPack tensor of shape " + to_string(view.shape) + " has the strides " +
                      to_string(Shape(tensor.strides, tensor.strides + tensor.ndim)) +
                      "; make it contiguous (for PyTorch's images: x.permute(0, 2, 3, "
                      "1).contiguous())");
    }
  }
  return view;
}

/// The same, and takes the tensor over even if it throws: the last copy of the view's `owner` calls
/// its deleter.
template <typename Managed>
[[nodiscard]] TensorView from_dlpack(Managed* managed) {
  if (managed == nullptr) {
    throw DataError("a DLPack tensor is null; pass the pointer from its producer");
  }
  const std::shared_ptr<Managed> owner(managed, [](Managed* self) {
    if (self->deleter != nullptr) {
      self->deleter(self);
    }
  });
  if constexpr (requires { managed->version; }) {
    if (managed->version.major != 1) {
      throw DataError("a tensor comes from DLPack " + std::to_string(managed->version.major) +
                      "; ask its producer for version 1");
    }
  }
  TensorView view = from_dlpack(managed->dl_tensor);
  view.owner = owner;
  return view;
}

// Whoever receives one of the results below calls its deleter.

/// Shares the view's `owner`, if it has one. The receiver must not write to it, and a
/// DLManagedTensorVersioned says so in its flags.
template <typename Managed = DLManagedTensor>
[[nodiscard]] Managed* to_dlpack(const TensorView& view) {
  return detail::export_dlpack<Managed>(view, detail::dense_strides(view.shape),
                                        /*read_only=*/true);
}

/// Owns the tensor.
template <typename Managed = DLManagedTensor>
[[nodiscard]] Managed* to_dlpack(Tensor tensor) {
  const auto owner = std::make_shared<const Tensor>(std::move(tensor));
  TensorView view = owner->view();
  view.owner = owner;
  return detail::export_dlpack<Managed>(view, detail::dense_strides(view.shape),
                                        /*read_only=*/false);
}

enum class ParameterPart : std::uint8_t { values, gradients };

/// A parameter in place, with PyTorch's shape and our strides. Valid while its Trainer lives.
template <typename Managed = DLManagedTensor>
[[nodiscard]] Managed* to_dlpack(const ParameterView& parameter, ParameterPart part) {
  const float* data = part == ParameterPart::values ? parameter.values : parameter.gradients;
  if (data == nullptr) {
    throw InvalidArgument("'" + parameter.name +
                          "' has no gradients to view; plan for training, without freezing it "
                          "and without sharding the optimizer");
  }
  return detail::export_dlpack<Managed>(
      {data, DType::float32, parameter.shape, parameter.gpu < 0 ? Residence::host : Residence::gpu,
       parameter.gpu},
      parameter.strides, /*read_only=*/false);
}

}  // namespace millrace
