#pragma once

// One call of a primitive with its data, in a form that any device can run.

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/ops.hpp"

namespace millrace::checks {

/// Doubles hold every element that a primitive reads or writes exactly.
using Values = std::vector<double>;

enum class Role : std::uint8_t {
  input,    ///< Must come back unchanged.
  output,   ///< Poisoned before the call.
  updated,  ///< Read and written.
};

struct Buffer {
  Role role = Role::input;
  DType dtype = DType::float32;
  Values values;
};

using Buffers = std::map<std::string, Buffer>;

/// Converts to a pointer of whichever type a primitive's field has.
struct Address {
  std::byte* data = nullptr;
  std::int64_t element_bytes = 0;

  /// Null stays null.
  Address operator+(std::int64_t elements) const {
    return {data == nullptr ? nullptr : data + elements * element_bytes, element_bytes};
  }

  template <typename T>
  operator T*() const {  // NOLINT(*-explicit-*)
    return static_cast<T*>(static_cast<void*>(data));
  }
};

/// Where a call's buffers lie on the device. A name that it lacks gives null.
struct Addresses {
  std::map<std::string, Address> by_name;

  Address operator()(const std::string& name) const {
    return by_name.contains(name) ? by_name.at(name) : Address{};
  }
  [[nodiscard]] core::Terms terms() const { return {(*this)("term1"), (*this)("term2")}; }
};

/// Bounds on `error_beyond_rounding`, in units of float's rounding error, 2^-24.
constexpr double kExact = 0;
constexpr double kFewOperations = 4 * 0x1p-24;
constexpr double kShortSum = 16 * 0x1p-24;
constexpr double kLongSum = 32 * 0x1p-24;
/// For a result that was rounded to bfloat16 on its way.
constexpr double kBfloat16Rounding = 0x1p-8;

using Launch = std::function<void(core::Ops&, const Addresses&)>;

struct Call {
  Precision precision = Precision::fp32;
  std::string detail;  ///< The sizes and options, for messages.
  double tolerance = kExact;
  Buffers buffers;
  std::function<void(core::Ops&)> prepare;  ///< Optional.
  /// Optional: fills buffers whose layout only the device knows.
  Launch before;
  Launch launch;
  std::function<void(Buffers&)> unpack;  ///< Optional: splits an output of structs into fields.

  [[nodiscard]] DType activation() const { return core::activation_dtype(precision); }
  [[nodiscard]] bool has(const std::string& name) const { return buffers.contains(name); }
  [[nodiscard]] Values& values(const std::string& name) { return buffers.at(name).values; }
  [[nodiscard]] const Values& values(const std::string& name) const {
    return buffers.at(name).values;
  }

  /// Adds or replaces a buffer, rounding the values to its type.
  void set(const std::string& name, Role role, DType dtype, Values contents);
  /// An input of the activation type, drawn from a normal distribution.
  void input(const std::string& name, std::int64_t count, double mean = 0, double deviation = 1);
  /// Likewise in fp32.
  void floats(const std::string& name, Role role, std::int64_t count, double mean = 0,
              double deviation = 1);
  /// The inputs behind `Addresses::terms`.
  void terms(std::int64_t count, bool two);
  /// An input that holds plain structs.
  void structs(const std::string& name, std::span<const std::byte> bytes);
  void output(const std::string& name, std::int64_t count, DType dtype);
  void output(const std::string& name, std::int64_t count) { output(name, count, activation()); }
};

/// The nearest value that `dtype` holds. Integer types truncate.
[[nodiscard]] double round_to(DType dtype, double value);

/// Random values that depend on the arguments alone.
[[nodiscard]] Values normal(const std::string& seed, std::int64_t count, double mean = 0,
                            double deviation = 1);
/// Likewise, whole numbers in [0, limit).
[[nodiscard]] Values integers(const std::string& seed, std::int64_t count, std::int64_t limit);

/// The same call with two terms replaced by their stored sum.
[[nodiscard]] Call with_one_term(Call call);

/// ||e|| / ||reference||, where e is the part of each element's error that rounding it to bfloat16
/// once cannot explain. One tight bound thus serves every precision. It is infinite if a value is
/// not finite, if the sizes differ, or if an integer is wrong.
[[nodiscard]] double error_beyond_rounding(const Buffer& out, const Values& reference);

/// Whether each buffer of `part` has the same bits in `whole`.
[[nodiscard]] bool same_bits(const Buffers& part, const Buffers& whole);

}  // namespace millrace::checks
