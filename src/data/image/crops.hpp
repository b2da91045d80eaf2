#pragma once

// Which part of an image a row shows, by the definitions of torchvision's transforms. The random
// ones follow from their key alone.

#include <cstdint>

#include "data/image/geometry.hpp"

namespace millrace::data {

/// Resize until `output / fraction` is covered, then CenterCrop(output).
Framing centre_crop(Size2d image, Size2d output, double fraction);

/// The box of RandomResizedCrop: 8% to all of the area, with sides from 3:4 to 4:3.
Box random_resized_crop(Size2d image, std::uint64_t key);

/// The box of RandomCrop at the image's own size, after padding each side by an eighth, rounded
/// up. It may reach outside the image.
Box random_padded_crop(Size2d image, std::uint64_t key);

bool random_flip(std::uint64_t key);

/// The box, resized to the output.
Framing stretched(const Box& box, Size2d output);

/// The largest power of two by which the box can shrink and remain twice the output's size, so that
/// the resampler's filter still decides what the result looks like.
int harmless_reduction(const Box& box, Size2d output);

/// The box in an image that is `reduction` times smaller.
Box reduced(const Box& box, int reduction);

}  // namespace millrace::data
