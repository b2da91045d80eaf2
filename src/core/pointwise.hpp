#pragma once

// The table of pointwise functions and their slopes, for kernels on every device. They are built
// from arithmetic and selections alone, so that a compiler can vectorise them. A NaN comes through.

#include <cstdint>
#include <cstring>
#include <type_traits>

#include <millrace/layer.hpp>
#include <millrace/model.hpp>

namespace millrace::core {

constexpr int kActivations = static_cast<int>(Activation::hard_sigmoid) + 1;

constexpr const char* to_string(Activation function) {
  constexpr const char* kNames[kActivations] = {"relu", "relu6",      "silu",
                                                "gelu", "gelu_tanh",  "sigmoid",
                                                "tanh", "hard_swish", "hard_sigmoid"};
  return kNames[static_cast<int>(function)];
}

MILLRACE_HOST_DEVICE inline float clamped(float x, float least, float most) {
  x = x < least ? least : x;
  return x > most ? most : x;
}

/// e^x = 2^n e^r, with Taylor's series for the small r. It stays within the normal floats.
MILLRACE_HOST_DEVICE inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves a whole number in the lowest bits.
  x = clamped(x, -87, 87);
  const float rounded = x * 1.44269504F + kRounder;
  const float n = rounded - kRounder;
  const float r = (x - n * 0x1.63p-1F) + n * 2.12194440e-4F;  // ln 2 in two parts.
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * tail)));
  std::uint32_t bits = 0;
  memcpy(&bits, &rounded, sizeof(bits));
  bits = (bits + 127U) << 23U;
  float power = 0;
  memcpy(&power, &bits, sizeof(power));
  return series * power;
}

/// Exactly 0 far below zero, so that a product with it stays small however large x is.
MILLRACE_HOST_DEVICE inline float logistic(float x) {
  const float value = 1 / (1 + exponential(-x));
  return x < -80 ? 0 : value;
}

/// e^(-x^2 / 2).
MILLRACE_HOST_DEVICE inline float bell(float x) {
  const float value = exponential(-x * x / 2);
  return x * x > 160 ? 0 : value;
}

/// The standard normal distribution, to within 1e-7: Abramowitz and Stegun's formula 26.2.17.
MILLRACE_HOST_DEVICE inline float normal_below(float x) {
  const float t = 1 / (1 + 0.2316419F * (x < 0 ? -x : x));
  const float series =
      t * (0.319381530F +
           t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
  const float tail = 0.39894228F * bell(x) * series;
  return x < 0 ? tail : 1 - tail;
}

/// A function's value, and its slope. A caller that uses one pays for that one.
struct Tangent {
  float value;
  float slope;
};

template <Activation kFunction>
MILLRACE_HOST_DEVICE inline Tangent tangent(float x) {
  using enum Activation;
  if constexpr (kFunction == relu) {
    return {x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F};
  } else if constexpr (kFunction == relu6) {
    return {clamped(x, 0, 6), clamped(x, 0, 6) * (6 - x) > 0 ? 1.0F : 0.0F};
  } else if constexpr (kFunction == sigmoid) {
    const float s = logistic(x);
    return {s, s * (1 - s)};
  } else if constexpr (kFunction == silu) {
    const float s = logistic(x);
    return {x * s, s + x * s * (1 - s)};
  } else if constexpr (kFunction == gelu) {
    const float below = normal_below(x);
    return {x * below, below + 0.39894228F * x * bell(x)};
  } else if constexpr (kFunction == gelu_tanh) {
    const float near = clamped(x, -20, 20);
    const float s = logistic(near * (1.59576912F + 0.0713548163F * near * near));
    return {x * s, s + near * s * (1 - s) * (1.59576912F + 0.214064449F * near * near)};
  } else if constexpr (kFunction == tanh) {
    const float q = x * x;
    const float small = x + x * q * (-1.0F / 3 + q * (2.0F / 15 + q * (-17.0F / 315)));
    const float large = 2 * logistic(2 * x) - 1;
    const float t = q < 0.04F ? small : large;  // The second cancels near 0.
    return {t, 1 - t * t};
  } else if constexpr (kFunction == hard_sigmoid) {
    return {clamped(x + 3, 0, 6) / 6, x * x < 9 ? 1.0F / 6 : 0.0F};
  } else {
    const float outside = x < 0 ? 0.0F : 1.0F;
    return {x * clamped(x + 3, 0, 6) / 6, x * x < 9 ? x / 3 + 0.5F : outside};
  }
}

/// Calls `body` with the function as a compile-time constant, to keep the choice out of its loops.
template <int kFrom = 0, typename Body>
MILLRACE_HOST_DEVICE constexpr auto with_activation(Activation function, Body body) {
  constexpr auto kFunction = static_cast<Activation>(kFrom);
  if constexpr (kFrom + 1 < kActivations) {
    if (function != kFunction) {
      return with_activation<kFrom + 1>(function, body);
    }
  }
  return body(std::integral_constant<Activation, kFunction>{});
}

}  // namespace millrace::core
