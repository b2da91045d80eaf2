#include "backend/reference.hpp"

#include <cmath>
#include <functional>
#include <utility>

#include "core/random.hpp"

namespace millrace::test {
namespace {

using checks::Call;
using checks::Values;
using core::PassKind;
using Index = std::int64_t;

/// Visits each pair of an output pixel and a real input pixel in its window, in window order.
void for_each_tap(const core::ImageShape& in, const core::Window& window,
                  const std::function<void(Index output, Index input, Index tap)>& visit) {
  const Index high = (window.height - 1) * window.dilation_height + 1;
  const Index wide = (window.width - 1) * window.dilation_width + 1;
  const Index height = (in.height + Index{2} * window.pad_height - high) / window.stride_height +
                       1 + window.extra_height;
  const Index width = (in.width + Index{2} * window.pad_width - wide) / window.stride_width + 1 +
                      window.extra_width;
  for (Index output = 0; output < in.rows * height * width; ++output) {
    const Index row = output / (height * width);
    for (Index tap = 0; tap < Index{window.height} * window.width; ++tap) {
      const Index y = output / width % height * window.stride_height - window.pad_height +
                      tap / window.width * window.dilation_height;
      const Index x = output % width * window.stride_width - window.pad_width +
                      tap % window.width * window.dilation_width;
      if (y >= 0 && y < in.height && x >= 0 && x < in.width) {
        visit(output, (row * in.height + y) * in.width + x, tap);
      }
    }
  }
}

/// Calls visit(offset, offset once folded, channel) for each element that folding keeps.
void for_each_folded(const core::Folding& folding, Index rows,
                     const std::function<void(Index, Index, Index)>& visit) {
  for (Index i = 0; i < rows * folding.height * folding.width * folding.channels; ++i) {
    const Index c = i % folding.channels;
    const Index x = i / folding.channels % folding.width + folding.left;
    const Index y = i / folding.channels / folding.width % folding.height + folding.top;
    const Index row = i / folding.channels / folding.width / folding.height;
    const Index line = y / folding.block_height;
    const Index column = x / folding.block_width;
    if (c < folding.part_channels && line < folding.folded_height &&
        column < folding.folded_width) {
      const Index pixel = (row * folding.folded_height + line) * folding.folded_width + column;
      const Index part =
          (pixel * folding.block_height + y % folding.block_height) * folding.block_width +
          x % folding.block_width;
      visit(i, part * folding.part_channels + c, c);
    }
  }
}

Expected expect(const checks::ConvCase& entry, const Call& call) {
  if (entry.folding.height > 0) {
    Call folded = call;
    folded.values("result").assign(entry.shape.weight_elements(), 0);
    const Values part = expect(checks::ConvCase{entry.shape, entry.pass}, folded).at("result");
    Values total = call.values("result");
    for_each_folded(entry.folding, entry.shape.out_channels,
                    [&](Index to, Index from, Index /*channel*/) { total[to] += part[from]; });
    return {{"result", total}};
  }
  const Index inputs = entry.shape.input.channels;
  const Index outputs = entry.shape.out_channels;
  const Index taps = Index{entry.shape.window.height} * entry.shape.window.width;
  const Index depth = inputs / entry.shape.groups;
  const double* first = call.values("first").data();
  const double* second = call.values("second").data();
  Values result = call.values("result");  // Zeros, or the gradient so far.
  double* sums = result.data();
  for_each_tap(entry.shape.input, entry.shape.window, [&](Index output, Index input, Index tap) {
    for (Index k = 0; k < outputs; ++k) {
      const Index group = k * entry.shape.groups / outputs;
      for (Index c = 0; c < depth; ++c) {
        const Index x = input * inputs + group * depth + c;
        const Index w = (k * taps + tap) * depth + c;
        const Index y = output * outputs + k;
        if (entry.pass == PassKind::forward) {
          sums[y] += first[x] * second[w];
        } else if (entry.pass == PassKind::input_gradient) {
          sums[x] += first[y] * second[w];
        } else {
          sums[w] += first[x] * second[y];
        }
      }
    }
  });
  return {{"result", result}};
}

Expected expect(const checks::NormalisedConvCase& entry, Call call) {
  call.buffers["x"].values = expect(checks::ConvCase{entry.shape}, call).at("result");
  const checks::NormForwardCase norm{entry.shape.output().pixels(), entry.shape.out_channels,
                                     Mode::evaluate, entry.relu, entry.residual};
  return {{"result", test::expect(norm, call).at("y")}};
}

/// A linear layer is a 1x1 convolution of one-pixel images.
Expected expect(const checks::LinearCase& entry, const Call& call) {
  const core::ConvShape shape{
      {entry.shape.rows, 1, 1, entry.shape.inputs}, entry.shape.outputs, {}};
  return expect(checks::ConvCase{shape, entry.pass}, call);
}

Expected expect(const checks::BiasCase& entry, const Call& call) {
  const std::string name = entry.backward ? "dbias" : "y";
  const Values& source = call.values(entry.backward ? "dy" : "bias");
  Values result = call.values(name);
  for (Index i = 0; i < entry.positions * entry.channels; ++i) {
    const Index c = i % entry.channels;
    result[entry.backward ? c : i] += source[entry.backward ? i : c];
  }
  return {{name, result}};
}

Expected expect(const checks::SumCase& entry, const Call& call) {
  Values result = call.values("term1");
  const Values& gate = call.values(entry.backward ? "y" : "term1");
  for (Index i = 0; i < entry.count; ++i) {
    result[i] = entry.relu && gate[i] <= 0 ? 0 : result[i];
  }
  return {{"result", result}};
}

Expected max_pool_forward(const core::PoolShape& shape, const Call& call) {
  const Values& x = call.values("x");
  const Index channels = shape.input.channels;
  Values y(call.values("y").size());
  Values winners(y.size(), -1);
  for_each_tap(shape.input, shape.window, [&](Index output, Index input, Index tap) {
    for (Index c = 0; c < channels; ++c) {
      const Index i = output * channels + c;
      const double value = x[input * channels + c];
      if (winners[i] < 0 || value > y[i] || std::isnan(value)) {
        y[i] = value;
        winners[i] = static_cast<double>(tap);
      }
    }
  });
  return {{"y", y}, {"winners", winners}};
}

Expected expect(const checks::PoolCase& entry, const Call& call) {
  if (entry.maximum && !entry.backward) {
    return max_pool_forward(entry.shape, call);
  }
  const Index channels = entry.shape.input.channels;
  // A window's area is the number of its taps on the padded image.
  core::PoolShape padded = entry.shape;
  padded.input.height += Index{2} * std::exchange(padded.window.pad_height, 0);
  padded.input.width += Index{2} * std::exchange(padded.window.pad_width, 0);
  Values areas(entry.shape.output().pixels());
  for_each_tap(padded.input, padded.window, [&](Index output, Index, Index) { ++areas[output]; });
  const std::string name = entry.backward ? "dx" : "y";
  const Values& source = call.values(entry.backward ? "term1" : "x");
  const Values* winners = entry.maximum ? &call.values("winners") : nullptr;
  Values result(call.values(name).size());
  for_each_tap(entry.shape.input, entry.shape.window, [&](Index output, Index input, Index tap) {
    for (Index c = 0; c < channels; ++c) {
      const Index x = input * channels + c;
      const Index y = output * channels + c;
      if (!entry.backward) {
        result[y] += source[x] / areas[output];
      } else if (winners == nullptr) {
        result[x] += source[y] / areas[output];
      } else if ((*winners)[y] == static_cast<double>(tap)) {
        result[x] += source[y];
      }
    }
  });
  return {{name, result}};
}

Expected expect(const checks::UpsampleCase& entry, const Call& call) {
  const auto [small, high, wide] = entry.shape;
  const core::ImageShape large{small.rows, small.height * high, small.width * wide, small.channels};
  const Values& source = call.values("source");
  Values result(call.values("result").size());
  for (Index i = 0; i < large.elements(); ++i) {
    const Index pixel = i / large.channels;
    const Index origin = pixel / large.width / high * small.width + pixel % large.width / wide;
    const Index j = origin * small.channels + i % large.channels;
    result[entry.backward ? j : i] += source[entry.backward ? i : j];
  }
  return {{"result", result}};
}

double weight_of(const core::AxisMap& map, Index output, Index input) {
  const double at = static_cast<double>(map.step * output + map.start) / map.unit;
  const auto pixel = static_cast<double>(input);
  if (!map.blends) {
    return std::floor(at) == pixel ? 1 : 0;
  }
  return std::max(0.0, 1 - std::abs(std::clamp(at, 0.0, map.inputs - 1.0) - pixel));
}

Expected expect(const core::Resample& entry, const Call& call) {
  const core::ImageShape in = entry.image(false);
  const core::ImageShape out = entry.image(true);
  const Values& source = call.values("source");
  Values result(call.values("result").size());
  for (Index o = 0; o < out.pixels(); ++o) {
    for (Index i = 0; i < in.height * in.width; ++i) {
      const double weight = weight_of(entry.down, o / out.width % out.height, i / in.width) *
                            weight_of(entry.across, o % out.width, i % in.width);
      for (Index c = 0; weight > 0 && c < in.channels; ++c) {
        const Index x = (o / out.width / out.height * in.height * in.width + i) * in.channels + c;
        const Index y = o * in.channels + c;
        result[entry.backward ? x : y] += weight * source[entry.backward ? y : x];
      }
    }
  }
  return {{"result", result}};
}

Expected expect(const checks::TransposeCase& entry, const Call& call) {
  const Values& x = call.values("x");
  Values y;
  for (Index row = 0; row < entry.rows; ++row) {
    for (Index j = 0; j < entry.inner; ++j) {
      for (Index i = 0; i < entry.outer; ++i) {
        y.push_back(x[(row * entry.outer + i) * entry.inner + j]);
      }
    }
  }
  return {{"y", y}};
}

Expected expect(const core::ColumnCopy& entry, const Call& call) {
  const Values& source = call.values("source");
  Values destination = call.values("destination");
  for (Index p = 0; p < entry.positions; ++p) {
    for (Index c = 0; c < entry.columns; ++c) {
      destination[p * entry.destination_width + entry.destination_offset + c] =
          source[p * entry.source_width + entry.source_offset + c];
    }
  }
  return {{"destination", destination}};
}

Expected expect(const core::InputConversion& entry, const Call& call) {
  const Values& x = call.values("x");
  Values y(entry.positions * entry.padded_channels);
  if (const core::Folding& folding = entry.folding; folding.height > 0) {
    const Index rows = entry.positions / folding.folded_height / folding.folded_width;
    for_each_folded(folding, rows, [&](Index from, Index to, Index c) {
      const Index k = entry.per_channel ? c : 0;
      y[to] = x[from] * entry.scale[k] + entry.shift[k];
    });
    return {{"y", y}};
  }
  for (Index p = 0; p < entry.positions; ++p) {
    for (Index c = 0; c < entry.channels; ++c) {
      const Index k = entry.per_channel ? c : 0;
      y[p * entry.padded_channels + c] =
          x[p * entry.channels + c] * entry.scale[k] + entry.shift[k];
    }
  }
  return {{"y", y}};
}

Expected expect(const checks::DropoutCase& entry, const Call& call) {
  Values result = call.values("source");
  Values mask = call.values("mask");
  for (Index i = 0; i < std::ssize(result); ++i) {
    if (!entry.backward) {
      const std::uint64_t row = entry.key.first_row + i / entry.row_elements;
      const std::uint64_t key = core::dropout_key(entry.key.seed, entry.layer, row);
      mask[i] = core::keeps(key, i % entry.row_elements, entry.probability) ? 1 : 0;
    }
    result[i] = mask[i] != 0 ? result[i] / (1.0 - entry.probability) : 0;
  }
  Expected out{{"result", result}};
  if (!entry.backward) {
    out["mask"] = mask;
  }
  return out;
}

}  // namespace

Expected reference(const checks::Case& any, const Call& call) {
  const Call merged = checks::with_one_term(call);
  return std::visit([&](const auto& entry) { return expect(entry, merged); }, any);
}

}  // namespace millrace::test
