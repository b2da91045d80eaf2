#pragma once

#include <millrace/data.hpp>

namespace millrace::data {

/// Applies the options' padded crop and flip to splits whose images have one size, and then resizes
/// them if they are images of bytes. Grey images become RGB if the options ask for that.
Splits transformed(Splits splits, const DatasetOptions& options);

}  // namespace millrace::data
