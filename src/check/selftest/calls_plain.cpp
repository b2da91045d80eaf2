// Calls of the layers that have no parameters.

#include <algorithm>

#include <fmt/core.h>

#include "check/selftest/calls.hpp"
#include "core/pointwise.hpp"

namespace millrace::checks {
namespace {

void fill_pool_forward(Call& call, const PoolCase& entry) {
  call.input("x", entry.shape.input.elements());
  call.output("y", entry.shape.output().elements());
  if (entry.ties) {
    for (double& value : call.values("x")) {
      value = value > 0 ? -1 : value > -1 ? -2 : -3;
    }
  }
  if (entry.maximum) {
    call.tolerance = kExact;
    call.output("winners", entry.shape.output().elements(), DType::uint8);
  }
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.maximum) {
      ops.run(core::MaxPoolForward{entry.shape, at("x"), at("y"), at("winners")});
    } else {
      ops.run(core::AveragePoolForward{entry.shape, at("x"), at("y")});
    }
  };
}

void fill_pool_backward(Call& call, const PoolCase& entry) {
  call.terms(entry.shape.output().elements(), entry.two_terms);
  call.output("dx", entry.shape.input.elements());
  if (entry.maximum) {
    call.set("winners", Role::input, DType::uint8, draw_winners(entry.shape));
  }
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.maximum) {
      ops.run(core::MaxPoolBackward{entry.shape, at.terms(), at("winners"), at("dx")});
    } else {
      ops.run(core::AveragePoolBackward{entry.shape, at.terms(), at("dx")});
    }
  };
}

}  // namespace

Values draw_winners(const core::PoolShape& shape) {
  const core::ImageShape out = shape.output();
  const core::Window& window = shape.window;
  Values winners = integers("winners", out.elements(), std::int64_t{window.height} * window.width);
  for (std::int64_t i = 0; i < out.elements(); ++i) {
    const std::int64_t pixel = i / out.channels;
    const std::int64_t top =
        pixel / out.width % out.height * window.stride_height - window.pad_height;
    const std::int64_t left = pixel % out.width * window.stride_width - window.pad_width;
    const auto drawn = static_cast<std::int64_t>(winners[i]);
    const std::int64_t row = std::clamp(drawn / window.width, -top, shape.input.height - 1 - top);
    const std::int64_t column =
        std::clamp(drawn % window.width, -left, shape.input.width - 1 - left);
    winners[i] = static_cast<double>(row * window.width + column);
  }
  return winners;
}

std::string describe(const core::ImageShape& image, const core::Window& window) {
  return fmt::format("{}x{}x{}x{}, window {}x{}, stride {}x{}, padding {}x{}", image.rows,
                     image.height, image.width, image.channels, window.height, window.width,
                     window.stride_height, window.stride_width, window.pad_height,
                     window.pad_width) +
         option(window.dilated(), "dilated") +
         option(window.extra_height + window.extra_width > 0, "ceil mode");
}

void fill(Call& call, const PointwiseCase& entry) {
  call.detail = fmt::format("{} of {} elements{}", core::to_string(entry.function), entry.count,
                            option(entry.terms == 2, "two terms"));
  call.tolerance = kShortSum;
  call.input("x", entry.count, 0.25, 3);
  if (entry.terms > 0) {
    call.terms(entry.count, entry.terms == 2);
  }
  call.output("result", entry.count);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Pointwise{entry.count, entry.function, at("x"), at.terms(), at("result")});
  };
}

void fill(Call& call, const core::Resample& entry) {
  call.detail = fmt::format("{}x{}x{}x{} to {}x{}{}", entry.rows, entry.down.inputs,
                            entry.across.inputs, entry.channels, entry.down.outputs,
                            entry.across.outputs, option(entry.down.blends, "bilinear"));
  call.tolerance = kShortSum;
  call.input("source", entry.image(entry.backward).elements());
  call.output("result", entry.image(!entry.backward).elements());
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    core::Resample placed = entry;
    placed.source = at("source");
    placed.result = at("result");
    ops.run(placed);
  };
}

void fill(Call& call, const SumCase& entry) {
  call.detail = fmt::format("{} elements{}{}", entry.count, option(entry.two_terms, "two terms"),
                            option(entry.relu, "ReLU"));
  call.terms(entry.count, entry.two_terms);
  call.output("result", entry.count);
  if (entry.backward) {
    call.input("y", entry.count);
    for (double& value : call.values("y")) {
      value = value > 0 || value < -1 ? value : 0;
    }
  }
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.backward) {
      ops.run(core::ReluBackward{entry.count, at.terms(), at("y"), at("result")});
    } else {
      ops.run(core::Add{entry.count, at.terms(), entry.relu, at("result")});
    }
  };
}

void fill(Call& call, const PoolCase& entry) {
  call.detail = describe(entry.shape.input, entry.shape.window) +
                option(entry.two_terms, "two terms") + option(entry.ties, "ties");
  call.tolerance = kShortSum;
  if (entry.backward) {
    fill_pool_backward(call, entry);
  } else {
    fill_pool_forward(call, entry);
  }
}

void fill(Call& call, const UpsampleCase& entry) {
  const auto& [image, height, width] = entry.shape;
  call.detail = fmt::format("{}x{}x{}x{} by {}x{}", image.rows, image.height, image.width,
                            image.channels, height, width);
  call.tolerance = entry.backward ? kFewOperations : kExact;
  const std::int64_t enlarged = image.elements() * height * width;
  call.input("source", entry.backward ? enlarged : image.elements());
  call.output("result", entry.backward ? image.elements() : enlarged);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.backward) {
      ops.run(core::UpsampleBackward{entry.shape, at("source"), at("result")});
    } else {
      ops.run(core::UpsampleForward{entry.shape, at("source"), at("result")});
    }
  };
}

void fill(Call& call, const TransposeCase& entry) {
  call.detail = fmt::format("{}x{}x{}", entry.rows, entry.outer, entry.inner);
  call.input("x", entry.rows * entry.outer * entry.inner);
  call.output("y", entry.rows * entry.outer * entry.inner);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::Transpose{entry.rows, entry.outer, entry.inner, at("x"), at("y")});
  };
}

void fill(Call& call, const core::ColumnCopy& entry) {
  call.detail = fmt::format("{}x{} from column {} of {} to column {} of {}", entry.positions,
                            entry.columns, entry.source_offset, entry.source_width,
                            entry.destination_offset, entry.destination_width);
  call.input("source", entry.positions * entry.source_width);
  call.set("destination", Role::updated, call.activation(),
           normal("destination", entry.positions * entry.destination_width));
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    core::ColumnCopy args = entry;
    args.source = at("source");
    args.destination = at("destination");
    ops.run(args);
  };
}

void fill(Call& call, const core::InputConversion& entry) {
  const core::Folding& folding = entry.folding;
  const std::int64_t count =
      folding.height > 0 ? entry.positions / folding.folded(1).pixels() * folding.row_elements()
                         : entry.positions * entry.channels;
  call.detail =
      fmt::format("{}x{} {} to {} channels{}{}", entry.positions, entry.channels,
                  to_string(entry.dtype), entry.padded_channels,
                  option(entry.per_channel, "per channel"), option(folding.height > 0, "folded"));
  call.tolerance = kFewOperations;
  call.set("x", Role::input, entry.dtype,
           entry.dtype == DType::uint8 ? integers("x", count, 256) : normal("x", count, 0, 100));
  call.output("y", entry.positions * entry.padded_channels);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    core::InputConversion args = entry;
    args.x = at("x");
    args.y = at("y");
    ops.run(args);
  };
}

void fill(Call& call, const DropoutCase& entry) {
  const std::int64_t count = entry.rows * entry.row_elements;
  call.detail =
      fmt::format("{}x{}, probability {}", entry.rows, entry.row_elements, entry.probability);
  call.tolerance = kFewOperations;
  call.input("source", count);
  call.output("result", count);
  if (entry.backward) {
    call.set("mask", Role::input, DType::uint8, integers("mask", count, 2));
    call.launch = [entry, count](core::Ops& ops, const Addresses& at) {
      ops.run(
          core::DropoutBackward{count, entry.probability, at("source"), at("mask"), at("result")});
    };
    return;
  }
  call.structs("key", std::as_bytes(std::span(&entry.key, 1)));
  call.output("mask", count, DType::uint8);
  call.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.run(core::DropoutForward{.rows = entry.rows,
                                 .row_elements = entry.row_elements,
                                 .probability = entry.probability,
                                 .layer = entry.layer,
                                 .key = at("key"),
                                 .x = at("source"),
                                 .y = at("result"),
                                 .mask = at("mask")});
  };
}

}  // namespace millrace::checks
