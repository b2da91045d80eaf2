// Jobs of the layers that have no parameters.

#include <algorithm>

#include <fmt/core.h>

#include "check/selftest/jobs.hpp"

namespace millrace::checks {
namespace {

/// Any position of each window that lies inside the image.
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

void fill_pool_forward(Job& job, const PoolCase& entry) {
  job.input("x", entry.shape.input.elements());
  job.output("y", entry.shape.output().elements());
  if (entry.ties) {
    for (double& value : job.values("x")) {
      value = value > 0 ? -1 : value > -1 ? -2 : -3;
    }
  }
  if (entry.maximum) {
    job.tolerance = kExact;
    job.output("winners", entry.shape.output().elements(), DType::uint8);
  }
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.maximum) {
      ops.max_pool_forward(entry.shape, at.get("x"), at.get("y"), at.get<std::uint8_t>("winners"));
    } else {
      ops.average_pool_forward(entry.shape, at.get("x"), at.get("y"));
    }
  };
}

void fill_pool_backward(Job& job, const PoolCase& entry) {
  job.terms(entry.shape.output().elements(), entry.two_terms);
  job.output("dx", entry.shape.input.elements());
  if (entry.maximum) {
    job.set("winners", Role::input, DType::uint8, draw_winners(entry.shape));
  }
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.maximum) {
      ops.max_pool_backward(entry.shape, at.terms(), at.get<std::uint8_t>("winners"), at.get("dx"));
    } else {
      ops.average_pool_backward(entry.shape, at.terms(), at.get("dx"));
    }
  };
}

}  // namespace

std::string describe(const core::ImageShape& image, const core::Window& window) {
  return fmt::format("{}x{}x{}x{}, window {}x{}, stride {}x{}, padding {}x{}", image.rows,
                     image.height, image.width, image.channels, window.height, window.width,
                     window.stride_height, window.stride_width, window.pad_height,
                     window.pad_width);
}

void fill(Job& job, const SumCase& entry) {
  job.detail = fmt::format("{} elements{}{}", entry.count, option(entry.two_terms, "two terms"),
                           option(entry.relu, "ReLU"));
  job.terms(entry.count, entry.two_terms);
  job.output("result", entry.count);
  if (entry.backward) {
    job.input("y", entry.count);
    for (double& value : job.values("y")) {
      value = value > 0 || value < -1 ? value : 0;
    }
  }
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.backward) {
      ops.relu_backward(entry.count, at.terms(), at.get("y"), at.get("result"));
    } else {
      ops.add(entry.count, at.terms(), entry.relu, at.get("result"));
    }
  };
}

void fill(Job& job, const PoolCase& entry) {
  job.detail = describe(entry.shape.input, entry.shape.window) +
               option(entry.two_terms, "two terms") + option(entry.ties, "ties");
  job.tolerance = kShortSum;
  if (entry.backward) {
    fill_pool_backward(job, entry);
  } else {
    fill_pool_forward(job, entry);
  }
}

void fill(Job& job, const UpsampleCase& entry) {
  const auto& [image, height, width] = entry.shape;
  job.detail = fmt::format("{}x{}x{}x{} by {}x{}", image.rows, image.height, image.width,
                           image.channels, height, width);
  job.tolerance = entry.backward ? kFewOperations : kExact;
  const std::int64_t enlarged = image.elements() * height * width;
  job.input("source", entry.backward ? enlarged : image.elements());
  job.output("result", entry.backward ? image.elements() : enlarged);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    if (entry.backward) {
      ops.upsample_backward(entry.shape, at.get("source"), at.get("result"));
    } else {
      ops.upsample_forward(entry.shape, at.get("source"), at.get("result"));
    }
  };
}

void fill(Job& job, const TransposeCase& entry) {
  job.detail = fmt::format("{}x{}x{}", entry.rows, entry.outer, entry.inner);
  job.input("x", entry.rows * entry.outer * entry.inner);
  job.output("y", entry.rows * entry.outer * entry.inner);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.transpose(entry.rows, entry.outer, entry.inner, at.get("x"), at.get("y"));
  };
}

void fill(Job& job, const core::ColumnCopy& entry) {
  job.detail = fmt::format("{}x{} from column {} of {} to column {} of {}", entry.positions,
                           entry.columns, entry.source_offset, entry.source_width,
                           entry.destination_offset, entry.destination_width);
  job.input("source", entry.positions * entry.source_width);
  job.set("destination", Role::updated, job.activation(),
          normal("destination", entry.positions * entry.destination_width));
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    core::ColumnCopy args = entry;
    args.source = at.get("source");
    args.destination = at.get("destination");
    ops.copy_columns(args);
  };
}

void fill(Job& job, const core::InputConversion& entry) {
  const std::int64_t count = entry.positions * entry.channels;
  job.detail = fmt::format("{}x{} {} to {} channels{}", entry.positions, entry.channels,
                           to_string(entry.dtype), entry.padded_channels,
                           option(entry.per_channel, "per channel"));
  job.tolerance = kFewOperations;
  job.set("x", Role::input, entry.dtype,
          entry.dtype == DType::uint8 ? integers("x", count, 256) : normal("x", count, 0, 100));
  job.output("y", entry.positions * entry.padded_channels);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    core::InputConversion args = entry;
    args.x = at.get("x");
    args.y = at.get("y");
    ops.convert_input(args);
  };
}

void fill(Job& job, const DropoutCase& entry) {
  const std::int64_t count = entry.rows * entry.row_elements;
  job.detail =
      fmt::format("{}x{}, probability {}", entry.rows, entry.row_elements, entry.probability);
  job.tolerance = kFewOperations;
  job.input("source", count);
  job.output("result", count);
  if (entry.backward) {
    job.set("mask", Role::input, DType::uint8, integers("mask", count, 2));
    job.launch = [entry, count](core::Ops& ops, const Addresses& at) {
      ops.dropout_backward(count, entry.probability, at.get("source"), at.get<std::uint8_t>("mask"),
                           at.get("result"));
    };
    return;
  }
  job.structs("key", std::as_bytes(std::span(&entry.key, 1)));
  job.output("mask", count, DType::uint8);
  job.launch = [entry](core::Ops& ops, const Addresses& at) {
    ops.dropout_forward({.rows = entry.rows,
                         .row_elements = entry.row_elements,
                         .probability = entry.probability,
                         .layer = entry.layer,
                         .key = at.get<core::RandomKey>("key"),
                         .x = at.get("source"),
                         .y = at.get("result"),
                         .mask = at.get<std::uint8_t>("mask")});
  };
}

}  // namespace millrace::checks
