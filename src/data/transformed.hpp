#pragma once

#include <millrace/data.hpp>

namespace millrace::data {

/// Splits whose images have one size, under the options' padded crop and flip and then their
/// resizing, which only images of bytes get. Grey images become RGB if the options ask for that.
Splits transformed(Splits splits, const DatasetOptions& options);

}  // namespace millrace::data
