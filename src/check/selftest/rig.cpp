#include "check/selftest/rig.hpp"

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

std::int64_t bytes_of(const Buffer& buffer) {
  return std::ssize(buffer.values) * size_of(buffer.dtype);
}

/// A stray read meets NaN. The payload differs by buffer, so a stray copy of a guard shows too.
void fill_guard(std::byte* first, std::byte* last, std::size_t index) {
  std::fill(reinterpret_cast<std::uint16_t*>(first), reinterpret_cast<std::uint16_t*>(last),
            static_cast<std::uint16_t>(0xFF81 + index));
}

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

void encode(const Buffer& buffer, std::byte* bytes) {
  with_storage(buffer.dtype, [&]<typename T>(T) {
    T* element = reinterpret_cast<T*>(bytes);
    for (const double value : buffer.values) {
      if constexpr (std::is_same_v<T, std::uint16_t>) {
        *element++ = core::to_bfloat16(static_cast<float>(value));
      } else {
        *element++ = static_cast<T>(value);
      }
    }
  });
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
Job in_float32(const Job& job) {
  Job wide = with_one_term(job);
  wide.buffers.erase("rounded_weights");
  for (auto& [name, buffer] : wide.buffers) {
    buffer.dtype = buffer.dtype == DType::bfloat16 ? DType::float32 : buffer.dtype;
  }
  return wide;
}

}  // namespace

Rig::Rig(core::Device& device, Precision precision, std::int64_t arena_bytes,
         std::int64_t workspace_bytes)
    : arena_bytes_(std::max(arena_bytes, kArenaBytes)),
      workspace_bytes_(std::max(workspace_bytes, kWorkspaceBytes)),
      workspace_(device.allocate(workspace_bytes_ + kGuardBytes)),
      arena_(device.allocate(arena_bytes_)),
      before_(device.allocate_pinned(arena_bytes_)),
      after_(device.allocate_pinned(arena_bytes_ + kGuardBytes)),
      stream_(device.create_stream(core::StreamRole::compute)),
      ops_(device.create_ops(
          *stream_,
          {.precision = precision,
           .workspace = {workspace_.get(), static_cast<std::size_t>(workspace_bytes_)}})) {
  static_assert(kWorkspaceBytes + kGuardBytes <= kArenaBytes);
  std::memset(before_.get(), kPoison, kWorkspaceBytes);
  fill_guard(before_.get() + kWorkspaceBytes, before_.get() + kWorkspaceBytes + kGuardBytes, 0);
  for (std::int64_t first = 0; first < workspace_bytes_; first += kWorkspaceBytes) {
    stream_->upload(workspace_.get() + first, before_.get(),
                    std::min(kWorkspaceBytes, workspace_bytes_ - first));
  }
  stream_->upload(workspace_.get() + workspace_bytes_, before_.get() + kWorkspaceBytes,
                  kGuardBytes);
  stream_->synchronize();
}

std::int64_t Rig::arena_for(const Job& job) {
  std::int64_t bytes = kGuardBytes;
  for (const auto& entry : job.buffers) {
    bytes += core::round_up(bytes_of(entry.second), core::kAlignment) + kGuardBytes;
  }
  return bytes;
}

Buffers Rig::run(const Job& job, const RunOptions& options) {
  stream_->synchronize();  // A call that threw may have left its upload behind.
  const Placement placement = stage(job, options.shift);
  latest_ = placement.addresses;
  const auto launch = [&] { repeat(job); };
  if (job.prepare) {
    job.prepare(*ops_);
  }
  const std::unique_ptr<core::Graph> graph = options.graph ? stream_->capture(launch) : nullptr;
  stream_->upload(arena_.get(), before_.get(), placement.bytes);
  if (graph) {
    stream_->launch(*graph);
  } else {
    launch();
  }
  stream_->download(after_.get(), arena_.get(), placement.bytes);
  stream_->download(after_.get() + arena_bytes_, workspace_.get() + workspace_bytes_, kGuardBytes);
  stream_->synchronize();

  // The arena starts with the same guard as ends the workspace.
  if (std::memcmp(after_.get() + arena_bytes_, before_.get(), kGuardBytes) != 0) {
    support::fail<DeviceError>("{}: the call wrote past the workspace", job.detail);
  }
  Buffers outputs = collect(job, placement);
  if (job.unpack) {
    job.unpack(outputs);
  }
  return outputs;
}

Rig::Placement Rig::stage(const Job& job, std::int64_t shift) {
  Placement placement{.bytes = kGuardBytes + shift};
  fill_guard(before_.get(), before_.get() + placement.bytes, 0);
  for (const auto& [name, buffer] : job.buffers) {
    const std::int64_t start = placement.bytes;
    const std::int64_t bytes = bytes_of(buffer);
    placement.bytes += core::round_up(bytes, core::kAlignment) + kGuardBytes;
    if (placement.bytes > arena_bytes_) {
      support::fail("{}: the buffers pass {}; use a smaller case", job.detail,
                    support::format_bytes(arena_bytes_));
    }
    placement.addresses.by_name[name] = arena_.get() + start;
    fill_guard(before_.get() + start + bytes / 2 * 2, before_.get() + placement.bytes,
               placement.addresses.by_name.size());
    if (buffer.role == Role::output) {
      std::memset(before_.get() + start, kPoison, bytes);
    } else {
      encode(buffer, before_.get() + start);
    }
  }
  return placement;
}

Buffers Rig::collect(const Job& job, const Placement& placement) const {
  const auto require_unchanged = [&](std::int64_t first, std::int64_t last, const char* fault,
                                     const std::string& name) {
    if (std::memcmp(before_.get() + first, after_.get() + first, last - first) != 0) {
      support::fail<DeviceError>("{}: the call {} '{}'", job.detail, fault, name);
    }
  };
  Buffers outputs;
  std::int64_t checked = 0;
  for (const auto& [name, buffer] : job.buffers) {
    const std::int64_t start = placement.addresses.get<std::byte>(name) - arena_.get();
    const std::int64_t end = start + bytes_of(buffer);
    require_unchanged(checked, start, "wrote before", name);
    checked = core::round_up(end, core::kAlignment) + kGuardBytes;
    require_unchanged(end, checked, "wrote outside", name);
    if (buffer.role == Role::input) {
      require_unchanged(start, end, "changed its input", name);
    } else {
      decode(after_.get() + start, outputs[name] = buffer);
    }
  }
  return outputs;
}

std::vector<Deviation> compare_with_cpu(Rig& rig, Rig& cpu, const Job& job) {
  const Buffers expected = cpu.run(in_float32(job));
  // The CPU has its own fp32 error.
  const double tolerance = job.tolerance + std::min(job.tolerance, kLongSum);
  std::vector<Deviation> deviations;
  for (const auto& [name, buffer] : rig.run(job)) {
    const Values& values = expected.at(name == "rounded_weights" ? "weights" : name).values;
    deviations.push_back({name, error_beyond_rounding(buffer, values), tolerance});
  }
  return deviations;
}

}  // namespace millrace::checks
