#pragma once

// Values written as text, in flags and in metadata. Each parser throws InvalidArgument with a
// message that its caller completes by saying where the text came from.

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <millrace/data.hpp>
#include <millrace/model.hpp>
#include <millrace/planner.hpp>

namespace millrace::support {

/// The largest count that a flag takes. Products of two still fit 64 bits.
inline constexpr std::int64_t kMaxCount = std::numeric_limits<int>::max();

/// The parts between separators, without the spaces around them.
std::vector<std::string> split_list(const std::string& text, char separator = ',');

std::int64_t parse_count(const std::string& text, std::int64_t least = 1);
std::uint64_t parse_seed(const std::string& text);
/// Finite as a float32.
double parse_real(const std::string& text);
std::vector<float> parse_reals(const std::string& text);
/// "1048576", "256MiB" or "1.5G". Units are powers of 1024.
std::int64_t parse_bytes(const std::string& text);
/// "128", or "HEIGHTxWIDTH".
Size2d parse_image_size(const std::string& text);
Interpolation parse_interpolation(const std::string& text);
/// "F,I,W,TRANSFER", or several such between semicolons.
std::vector<PassCosts> parse_costs(const std::string& text);
/// "25GB/s" or "100Gbit/s,5us". Units are powers of 1000.
Link parse_link(const std::string& text);
/// The index of `text` among `choices`.
std::size_t parse_choice(const std::string& text, const std::vector<std::string>& choices);

std::string interpolation_text(Interpolation interpolation);

/// Whether the name of a model is a path that ends in ".onnx", in either case.
bool names_onnx_file(const std::string& model);

}  // namespace millrace::support
