// Profiles that are estimated from a GPU's published figures.

#include <algorithm>
#include <cmath>

#include "plan/predict/profile.hpp"
#include "support/text.hpp"
#include "support/values.hpp"

namespace millrace {
namespace {

/// Nominal dense peaks, in TFLOP/s and GB/s in one direction.
struct DataSheet {
  const char* name = "";
  const char* card = "GPU";
  double fp32 = 0;
  double tf32 = 0;
  double bf16 = 0;
  double memory = 0;
  double link = 0;
  double host = 32;
  double size = 0;  ///< The GiB that a program can see, rounded down.
};

constexpr std::array<DataSheet, 5> kDataSheets{{
    {"t4", "Tesla T4", 8.1, 0, 0, 320, 16, 16, 14},
    {"a100", "A100 80 GB SXM", 19.5, 156, 312, 2039, 300, 32, 79},
    {"rtx4090", "GeForce RTX 4090", 82.6, 82.6, 165, 1008, 32, 32, 23},
    {"h100", "H100 SXM", 67, 495, 989, 3350, 450, 64, 79},
    {"b200", "B200", 75, 1100, 2250, 7700, 900, 64, 178},
}};

// Assumptions, not measurements.
constexpr double kShareOfPeakArithmetic = 0.6;
constexpr double kShareOfPeakBandwidth = 0.8;
constexpr double kKernelLatency = 3e-6;
constexpr double kCopyLatency = 8e-6;
constexpr double kLaunchSeconds = 5e-6;

DataSheet parse_data_sheet(const std::string& text) {
  static const std::map<std::string, double DataSheet::*> figures{
      {"fp32", &DataSheet::fp32},     {"tf32", &DataSheet::tf32}, {"bf16", &DataSheet::bf16},
      {"memory", &DataSheet::memory}, {"link", &DataSheet::link}, {"host", &DataSheet::host},
      {"size", &DataSheet::size}};
  const std::vector<std::string> parts = support::split_list(text);
  const auto* named = std::ranges::find_if(
      kDataSheets, [&](const DataSheet& sheet) { return parts[0] == sheet.name; });
  DataSheet sheet = named == kDataSheets.end() ? DataSheet{} : *named;
  for (std::size_t i = named == kDataSheets.end() ? 0 : 1; i < parts.size(); ++i) {
    const std::vector<std::string> pair = support::split_list(parts[i], '=');
    const double value =
        pair.size() == 2 && figures.contains(pair[0]) ? support::parse_real(pair[1]) : 0;
    if (value < 1e-3 || value > 1e9) {
      support::fail(
          "there is no data sheet for the GPU '{}'; choose one of {}, or give figures such as "
          "fp32=60,bf16=800,memory=2000,link=300,host=32,size=48 in TFLOP/s, GB/s and GiB",
          parts[i], support::join(Profile::gpu_names()));
    }
    sheet.*figures.at(pair[0]) = value;
  }
  if (sheet.fp32 + sheet.tf32 + sheet.bf16 == 0 || sheet.memory == 0) {
    support::fail("the GPU '{}' lacks figures; give `memory`, and `fp32`, `tf32` or `bf16`", text);
  }
  sheet.link = sheet.link > 0 ? sheet.link : sheet.host;
  return sheet;
}

}  // namespace

std::vector<std::string> Profile::gpu_names() {
  std::vector<std::string> names;
  names.reserve(kDataSheets.size());
  for (const DataSheet& sheet : kDataSheets) {
    names.emplace_back(sheet.name);
  }
  return names;
}

Profile Profile::of_gpu(const std::string& name) {
  const DataSheet sheet = parse_data_sheet(name);
  const auto reached = [](double peak) { return peak * 1e9 * kShareOfPeakBandwidth; };
  const auto flops = [](double peak) { return peak * (1e12 * kShareOfPeakArithmetic); };
  const Link host{kCopyLatency, reached(sheet.host)};
  const Link peer{kCopyLatency, reached(sheet.link)};
  const auto data = std::make_shared<planning::ProfileData>();
  data->source = name == sheet.name
                     ? fmt::format("an estimate from the data sheet of the {}", sheet.card)
                     : fmt::format("an estimate from the figures {}", name);
  data->uncertainty = 1 / kShareOfPeakArithmetic;  // At one end, the passes run at the peak.
  data->devices.push_back(
      {.description = sheet.card,
       .memory_bandwidth = reached(sheet.memory),
       .update_bandwidth = reached(sheet.memory),
       .launch = kLaunchSeconds,
       .upload = host,
       .download = host,
       .forward = peer,
       .backward = peer,
       .local = {kCopyLatency, reached(sheet.memory) / 2},
       .plannable_bytes =
           sheet.size > 0 ? planning::plannable_bytes(std::llround(sheet.size * 0x1p30)) : 0});
  data->roofline = {{flops(sheet.fp32), flops(sheet.tf32), flops(sheet.bf16)}, kKernelLatency};
  return Profile(data);
}

}  // namespace millrace
