#include "support/values.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <optional>

#include "support/text.hpp"

namespace millrace::support {
namespace {

template <typename T>
std::optional<T> whole_text_as(const std::string& text) {
  T value{};
  const char* end = text.data() + text.size();
  const std::from_chars_result result = std::from_chars(text.data(), end, value);
  return result.ec == std::errc() && result.ptr == end ? std::optional(value) : std::nullopt;
}

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(' ') + 1);
  return text.erase(0, text.find_first_not_of(' '));
}

/// A number, 0 or more, that ends in one of the units.
std::optional<double> quantity(const std::string& text,
                               std::initializer_list<std::pair<std::string, double>> units) {
  for (const auto& [unit, factor] : units) {
    if (text.ends_with(unit)) {
      const std::optional<double> value =
          whole_text_as<double>(trimmed(text.substr(0, text.size() - unit.size())));
      if (value && *value >= 0 && std::isfinite(*value * factor)) {
        return *value * factor;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> split_list(const std::string& text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return parts;
}

std::int64_t parse_count(const std::string& text, std::int64_t least) {
  const std::optional<std::int64_t> value = whole_text_as<std::int64_t>(text);
  if (!value || *value < least || *value > kMaxCount) {
    fail("'{}' is not a whole number from {} to {}", text, least, kMaxCount);
  }
  return *value;
}

std::uint64_t parse_seed(const std::string& text) {
  const std::optional<std::uint64_t> value = whole_text_as<std::uint64_t>(text);
  if (!value) {
    fail("'{}' is not a whole number from 0 to 2^64 - 1", text);
  }
  return *value;
}

double parse_real(const std::string& text) {
  const std::optional<double> value = whole_text_as<double>(text);
  if (!value || std::isnan(*value) || std::abs(*value) > std::numeric_limits<float>::max()) {
    fail("'{}' is not a finite number such as 0.5 or 1e-3", text);
  }
  return *value;
}

std::vector<float> parse_reals(const std::string& text) {
  std::vector<float> values;
  for (const std::string& part : split_list(text)) {
    values.push_back(static_cast<float>(parse_real(part)));
  }
  return values;
}

std::int64_t parse_bytes(const std::string& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string unit = trimmed(text.substr(digits));
  double bytes = whole_text_as<double>(text.substr(0, digits)).value_or(0);
  for (const std::string prefix : {"", "K", "M", "G", "T"}) {
    const bool matches = unit == prefix || unit == prefix + "B" || unit == prefix + "iB";
    if (matches && bytes >= 1 && bytes <= 0x1p50) {
      return std::llround(bytes);
    }
    bytes *= 1024;
  }
  fail("'{}' is not a size such as 256MiB or 1.5GiB", text);
}

Size2d parse_image_size(const std::string& text) {
  const std::size_t cross = text.find('x');
  const std::optional<int> height = whole_text_as<int>(text.substr(0, cross));
  const std::optional<int> width =
      cross == std::string::npos ? height : whole_text_as<int>(text.substr(cross + 1));
  if (!height || !width || *height < 1 || *width < 1) {
    fail("'{}' is not a size such as 128, or 96x128 for height and width", text);
  }
  return {*height, *width};
}

std::vector<PassCosts> parse_costs(const std::string& text) {
  std::vector<PassCosts> costs;
  for (const std::string& entry : split_list(text, ';')) {
    const std::vector<std::string> times = split_list(entry);
    if (times.size() != 4) {
      fail("'{}' is not four times; give F,I,W,TRANSFER, such as 1,1,1,0", entry);
    }
    costs.push_back(
        {parse_real(times[0]), parse_real(times[1]), parse_real(times[2]), parse_real(times[3])});
  }
  return costs;
}

Link parse_link(const std::string& text) {
  const std::vector<std::string> parts = split_list(text);
  const std::optional<double> bandwidth = quantity(
      parts[0],
      {{"MB/s", 1e6}, {"GB/s", 1e9}, {"TB/s", 1e12}, {"Mbit/s", 125e3}, {"Gbit/s", 125e6}});
  const std::optional<double> latency =
      parts.size() == 1 ? 0
                        : quantity(parts[1], {{"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}});
  if (parts.size() > 2 || !latency || bandwidth.value_or(0) < 1) {
    fail("'{}' is not a link such as 25GB/s, or 100Gbit/s,5us with its latency", text);
  }
  return {*latency, *bandwidth};
}

std::size_t parse_choice(const std::string& text, const std::vector<std::string>& choices) {
  const auto found = std::find(choices.begin(), choices.end(), text);
  if (found == choices.end()) {
    fail("'{}' is unknown; choose from {}", text, joined(choices));
  }
  return found - choices.begin();
}

Interpolation parse_interpolation(const std::string& text) {
  return static_cast<Interpolation>(parse_choice(
      text,
      {interpolation_text(Interpolation::bilinear), interpolation_text(Interpolation::bicubic)}));
}

std::string interpolation_text(Interpolation interpolation) {
  return interpolation == Interpolation::bilinear ? "bilinear" : "bicubic";
}

bool names_onnx_file(const std::string& model) {
  return ::strcasecmp(std::filesystem::path(model).extension().c_str(), ".onnx") == 0;
}

}  // namespace millrace::support
