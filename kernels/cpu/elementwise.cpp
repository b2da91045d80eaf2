#include "core/pointwise.hpp"
#include "kernels/cpu/strip.hpp"

namespace millrace::cpu {

void run(const Context& context, const core::AddBias& args) {
  const Index channels = args.channels;
  const float* bias = args.bias;
  auto* y = static_cast<float*>(args.y);
  for_each_strip(args.positions, channels, [&](const Strip& strip) {
    const Lanes<float> lanes =
        strip.spread([&](Index c) { return bias[strip.channels.begin + c]; });
    for_each_element(context, strip, [y, &lanes](Index i, Index lane) { y[i] += lanes[lane]; });
  });
}

void run(const Context& context, const core::BiasGradient& args) {
  const Index channels = args.channels;
  const auto* dy = static_cast<const float*>(args.dy);
  float* dbias = args.dbias;
  for_each_strip(args.positions, channels, [&](const Strip& strip) {
    const ChannelSums& sums =
        sum_channels(context, strip, [dy](Index i, Index) { return Pair{dy[i]}; });
    for (Index c = 0; c < strip.width(); ++c) {
      dbias[strip.channels.begin + c] += static_cast<float>(sums.first[c]);
    }
  });
}

void run(const Context& context, const core::Add& args) {
  const core::Terms x = args.x;
  auto* y = static_cast<float*>(args.y);
  with_terms(x, [&](auto term) {
    with_flag(args.relu, [&](auto rectified) {
      parallel_for(context, args.count, 1, [=](Range range) {
#pragma omp simd
        for (Index i = range.begin; i < range.end; ++i) {
          y[i] = rectified ? rectify(term(i)) : term(i);
        }
      });
    });
  });
}

void run(const Context& context, const core::ReluBackward& args) {
  const core::Terms dy = args.dy;
  const auto* y = static_cast<const float*>(args.y);
  auto* dx = static_cast<float*>(args.dx);
  with_terms(dy, [&](auto term) {
    parallel_for(context, args.count, 1, [=](Range range) {
#pragma omp simd
      for (Index i = range.begin; i < range.end; ++i) {
        const float gradient = term(i);
        dx[i] = y[i] > 0 ? gradient : 0;
      }
    });
  });
}

void run(const Context& context, const core::Pointwise& args) {
  const auto* x = static_cast<const float*>(args.x);
  auto* result = static_cast<float*>(args.result);
  const auto write = [&](auto value) {
    parallel_for(context, args.count, 4, [=](Range range) {
#pragma omp simd
      for (Index i = range.begin; i < range.end; ++i) {
        result[i] = value(i);
      }
    });
  };
  core::with_activation(
      args.function, [&]<Activation kFunction>(std::integral_constant<Activation, kFunction>) {
        if (args.dy.first == nullptr) {
          write([=](Index i) { return core::tangent<kFunction>(x[i]).value; });
          return;
        }
        with_terms(args.dy, [&](auto dy) {
          write([=](Index i) { return dy(i) * core::tangent<kFunction>(x[i]).slope; });
        });
      });
}

void run(const Context& context, const core::Multiply& args) {
  const Index channels = args.shape.channels;
  const Index positions = args.shape.positions;
  parallel_for(context, args.shape.samples * positions, channels, [=](Range range) {
    for (Index position = range.begin; position < range.end; ++position) {
      const float* x = static_cast<const float*>(args.x) + position * channels;
      float* y = static_cast<float*>(args.y) + position * channels;
      const float* factors = args.by_channel;
      if (args.by_element != nullptr) {
        factors = static_cast<const float*>(args.by_element) + position * channels;
      } else if (args.by_sample != nullptr) {
        factors = static_cast<const float*>(args.by_sample) + position / positions * channels;
      }
#pragma omp simd
      for (Index c = 0; c < channels; ++c) {
        y[c] = x[c] * factors[c];
      }
    }
  });
}

void sum_into(std::span<float* const> buffers, float* result, Index begin, Index end) {
  constexpr Index kPiece = 1024;
  vectorised([=] {
    // The result may be any of the buffers, so it is written only with the last term.
    float partial[kPiece];
    for (Index first = begin; first < end; first += kPiece) {
      const Index count = std::min(kPiece, end - first);
      const float* sum = buffers.front() + first;
      for (std::size_t term = 1; term < buffers.size(); ++term) {
        const float* next = buffers[term] + first;
        float* target = term + 1 == buffers.size() ? result + first : partial;
#pragma omp simd
        for (Index i = 0; i < count; ++i) {
          target[i] = sum[i] + next[i];
        }
        sum = target;
      }
    }
  });
}

void sum_in_place(std::span<float* const> buffers, Index begin, Index end) {
  // A piece stays in the first-level cache between being summed and being handed out.
  constexpr Index kPiece = 1024;
  vectorised([=] {
    for (Index first = begin; first < end; first += kPiece) {
      const Index count = std::min(kPiece, end - first);
      float* total = buffers.front() + first;
      for (const float* buffer : buffers.subspan(1)) {
#pragma omp simd
        for (Index i = 0; i < count; ++i) {
          total[i] += buffer[first + i];
        }
      }
      for (float* buffer : buffers.subspan(1)) {
        std::copy_n(total, count, buffer + first);
      }
    }
  });
}

}  // namespace millrace::cpu
