#include "check/selftest/call.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "core/float16.hpp"
#include "core/random.hpp"

namespace millrace::checks {
namespace {

std::uint64_t key_of(const std::string& seed, std::int64_t count) {
  std::uint64_t key = count;
  for (const char letter : seed) {
    key = core::random_bits(key, letter);
  }
  return key;
}

double half_bfloat16_spacing(double value) {
  constexpr int kSignificantBits = 8;
  return value == 0 ? 0 : std::ldexp(1.0, std::ilogb(value) - kSignificantBits);
}

}  // namespace

void Call::set(const std::string& name, Role role, DType dtype, Values contents) {
  for (double& value : contents) {
    value = round_to(dtype, value);
  }
  buffers[name] = {role, dtype, std::move(contents)};
}

void Call::input(const std::string& name, std::int64_t count, double mean, double deviation) {
  set(name, Role::input, activation(), normal(name, count, mean, deviation));
}

void Call::floats(const std::string& name, Role role, std::int64_t count, double mean,
                  double deviation) {
  set(name, role, DType::float32, normal(name, count, mean, deviation));
}

void Call::terms(std::int64_t count, bool two) {
  input("term1", count);
  if (two) {
    input("term2", count);
  }
}

void Call::structs(const std::string& name, std::span<const std::byte> bytes) {
  Values contents(bytes.size());
  std::transform(bytes.begin(), bytes.end(), contents.begin(), std::to_integer<int>);
  set(name, Role::input, DType::uint8, std::move(contents));
}

void Call::output(const std::string& name, std::int64_t count, DType dtype) {
  buffers[name] = {Role::output, dtype, Values(count)};
}

double round_to(DType dtype, double value) {
  switch (dtype) {
    case DType::float64:
      return value;
    case DType::float32:
      return static_cast<float>(value);
    case DType::bfloat16:
      return core::from_bfloat16(core::to_bfloat16(static_cast<float>(value)));
    default:
      return std::trunc(value);
  }
}

Values normal(const std::string& seed, std::int64_t count, double mean, double deviation) {
  const std::uint64_t key = key_of(seed, count);
  Values values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    const float radius = std::sqrt(-2 * std::log(1 - core::random_uniform(key, 2 * i)));
    const float angle = 2 * std::numbers::pi_v<float> * core::random_uniform(key, 2 * i + 1);
    values[i] = mean + deviation * radius * std::cos(angle);
  }
  return values;
}

Values integers(const std::string& seed, std::int64_t count, std::int64_t limit) {
  const std::uint64_t key = key_of(seed, count);
  Values values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<double>(core::random_bits(key, i) % limit);
  }
  return values;
}

Call with_one_term(Call call) {
  if (call.has("term2")) {
    Values sum = call.values("term1");
    std::transform(sum.begin(), sum.end(), call.values("term2").begin(), sum.begin(), std::plus());
    call.set("term1", Role::input, call.activation(), std::move(sum));
    call.buffers.erase("term2");
  }
  return call;
}

double error_beyond_rounding(const Buffer& out, const Values& reference) {
  constexpr double kNoMatch = std::numeric_limits<double>::infinity();
  if (out.values.size() != reference.size()) {
    return kNoMatch;
  }
  if (out.dtype == DType::uint8 || out.dtype == DType::int32) {
    return out.values == reference ? 0 : kNoMatch;
  }
  double excess = 0;
  double norm = 0;
  for (std::size_t i = 0; i < reference.size(); ++i) {
    double error = std::abs(out.values[i] - reference[i]);
    if (!std::isfinite(error)) {
      return kNoMatch;
    }
    if (out.dtype == DType::bfloat16) {
      error = std::max(error - half_bfloat16_spacing(reference[i]), 0.0);
    }
    excess += error * error;
    norm += reference[i] * reference[i];
  }
  return excess == 0 ? 0 : std::sqrt(excess / norm);
}

bool same_bits(const Buffers& part, const Buffers& whole) {
  return std::all_of(part.begin(), part.end(), [&](const Buffers::value_type& entry) {
    const Values& a = entry.second.values;
    const Values& b = whole.at(entry.first).values;
    return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0;
  });
}

}  // namespace millrace::checks
