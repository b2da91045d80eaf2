#pragma once

// Checks of what passes between devices. Both wait, and throw what a device fails with.

#include <span>

#include "core/device.hpp"

namespace millrace::checks {

/// Copies a pattern, once on a stream of each side. Throws DeviceError if a bit changes.
void check_link(core::Device& from, core::Device& to);

/// The relative error of a sum over the ranks. Throws DeviceError if they get different bits.
[[nodiscard]] double all_reduce_error(std::span<core::Device* const> ranks);

}  // namespace millrace::checks
