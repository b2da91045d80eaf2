#pragma once

// Small models and batches for the tests of the planner and the runtime.

#include <millrace/model.hpp>
#include <millrace/schedule.hpp>

namespace millrace::test {

/// fc0, relu0, fc1, ... on the input "x", with four classes. It has no batch norm.
[[nodiscard]] Model chain(int layers, std::int64_t width = 6);

/// Convolutions, batch norm, a residual block, pooling and dropout on 8x8 uint8 "images".
[[nodiscard]] Model small_resnet();

/// Two levels with a skip connection, and a label for each of its 8x8 pixels.
[[nodiscard]] Model unet();

/// Reads an "image" and, later, some "features", and regresses on two floats.
[[nodiscard]] Model two_input_regressor();

/// Layers of every kind, wired at random, with two losses. It needs micro-batches of two rows.
[[nodiscard]] Model random_dag(std::uint64_t seed);

/// Random values for every field, with labels below 3.
[[nodiscard]] TensorMap random_batch(const Model& model, std::int64_t rows, std::uint64_t seed);

/// `count` distinct places to cut the model.
[[nodiscard]] std::vector<std::string> random_cuts(const Model& model, int count,
                                                   std::uint64_t seed);

/// Any placement, any order that the flow of data allows, and B or I and W at random.
[[nodiscard]] Schedule random_schedule(int devices, int seed);

}  // namespace millrace::test
