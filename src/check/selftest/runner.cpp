#include "check/selftest/runner.hpp"

#include <algorithm>
#include <cstring>

#include "core/float16.hpp"
#include "support/text.hpp"

namespace millrace::checks {
namespace {

/// Near the least that core::OpsOptions promises for the cases' convolutions.
constexpr std::int64_t kWorkspaceBytes = core::kMinimumWorkspace + (1 << 20);
constexpr std::int64_t kGuardBytes = core::kAlignment;
/// NaN in every floating-point type.
constexpr int kPoison = 0xFF;
constexpr std::uint16_t kOtherNan = 0xFFC0;

/// Calls `action` with a value of the C++ type that stores `dtype`; std::uint16_t is bfloat16.
template <typename Action>
void with_storage(DType dtype, Action action) {
  switch (dtype) {
    case DType::float32:
      return action(float{});
    case DType::float64:
      return action(double{});
    case DType::uint8:
      return action(std::uint8_t{});
    case DType::int32:
      return action(std::int32_t{});
    case DType::int64:
      return action(std::int64_t{});
    default:
      return action(std::uint16_t{});
  }
}

/// An output is filled with poison, so that an element which the call leaves out shows.
std::vector<std::byte> encode(const Buffer& buffer) {
  std::vector<std::byte> bytes(buffer.values.size() * size_of(buffer.dtype), std::byte{kPoison});
  if (buffer.role == Role::output) {
    return bytes;
  }
  with_storage(buffer.dtype, [&]<typename T>(T) {
    T* element = reinterpret_cast<T*>(bytes.data());
    for (const double value : buffer.values) {
      if constexpr (std::is_same_v<T, std::uint16_t>) {
        *element++ = core::to_bfloat16(static_cast<float>(value));
      } else {
        *element++ = static_cast<T>(value);
      }
    }
  });
  return bytes;
}

void decode(const std::byte* bytes, Buffer& buffer) {
  with_storage(buffer.dtype, [&]<typename T>(T) {
    const T* element = reinterpret_cast<const T*>(bytes);
    for (double& value : buffer.values) {
      if constexpr (std::is_same_v<T, std::uint16_t>) {
        value = core::from_bfloat16(*element++);
      } else {
        value = static_cast<double>(*element++);
      }
    }
  });
}

/// The same values for a device that has only fp32.
Call in_float32(const Call& call) {
  Call wide = with_one_term(call);
  wide.buffers.erase("rounded_weights");
  for (auto& [name, buffer] : wide.buffers) {
    buffer.dtype = buffer.dtype == DType::bfloat16 ? DType::float32 : buffer.dtype;
  }
  return wide;
}

}  // namespace

Runner::Runner(core::Device& device, Precision precision, std::int64_t workspace_bytes)
    : workspace_bytes_(std::max(workspace_bytes, kWorkspaceBytes)),
      workspace_(device.allocate(workspace_bytes_ + kGuardBytes)),
      host_(device.allocate_pinned(kWorkspaceBytes + kGuardBytes)),
      rig_(device),
      ops_(device.create_ops(
          stream(),
          {.precision = precision,
           .workspace = {workspace_.get(), static_cast<std::size_t>(workspace_bytes_)}})) {
  std::memset(host_.get(), kPoison, kWorkspaceBytes);
  std::fill_n(reinterpret_cast<std::uint16_t*>(host_.get() + kWorkspaceBytes), kGuardBytes / 2,
              kOtherNan);
  for (std::int64_t first = 0; first < workspace_bytes_; first += kWorkspaceBytes) {
    stream().upload(workspace_.get() + first, host_.get(),
                    std::min(kWorkspaceBytes, workspace_bytes_ - first));
  }
  stream().upload(workspace_.get() + workspace_bytes_, host_.get() + kWorkspaceBytes, kGuardBytes);
  stream().synchronize();
}

Buffers Runner::run(const Call& call, const core::RigOptions& options) {
  std::vector<std::string> names;
  std::vector<std::vector<std::byte>> images;
  for (const auto& [name, buffer] : call.buffers) {
    names.push_back(name);
    images.push_back(encode(buffer));
  }
  const std::vector<std::vector<std::byte>> before = images;
  if (call.prepare) {
    call.prepare(*ops_);
  }
  const std::optional<core::StrayWrite> stray =
      rig_.run({images.begin(), images.end()}, options, [&] {
        latest_ = {};
        for (std::size_t i = 0; i < names.size(); ++i) {
          latest_.by_name[names[i]] = {static_cast<std::byte*>(rig_.address(i)),
                                       size_of(call.buffers.at(names[i]).dtype)};
        }
        if (call.before) {
          call.before(*ops_, latest_);
        }
        repeat(call);
      });
  stream().download(host_.get(), workspace_.get() + workspace_bytes_, kGuardBytes);
  stream().synchronize();
  if (std::memcmp(host_.get(), host_.get() + kWorkspaceBytes, kGuardBytes) != 0) {
    support::fail<DeviceError>("{}: the call wrote past the workspace", call.detail);
  }
  if (stray) {
    support::fail<DeviceError>("{}: the call wrote {} '{}'", call.detail,
                               stray->before ? "before" : "outside", names[stray->operand]);
  }
  Buffers outputs;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const Buffer& buffer = call.buffers.at(names[i]);
    if (buffer.role != Role::input) {
      decode(images[i].data(), outputs[names[i]] = buffer);
    } else if (!images[i].empty() &&
               std::memcmp(images[i].data(), before[i].data(), images[i].size()) != 0) {
      support::fail<DeviceError>("{}: the call changed its input '{}'", call.detail, names[i]);
    }
  }
  if (call.unpack) {
    call.unpack(outputs);
  }
  return outputs;
}

std::vector<Deviation> compare_with_cpu(Runner& runner, Runner& cpu, const Call& call) {
  const Buffers expected = cpu.run(in_float32(call));
  // The CPU has its own fp32 error.
  const double tolerance = call.tolerance + std::min(call.tolerance, kLongSum);
  std::vector<Deviation> deviations;
  for (const auto& [name, buffer] : runner.run(call)) {
    const Values& values = expected.at(name == "rounded_weights" ? "weights" : name).values;
    deviations.push_back({name, error_beyond_rounding(buffer, values), tolerance});
  }
  return deviations;
}

}  // namespace millrace::checks
