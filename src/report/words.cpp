#include "report/words.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/core.h>

namespace millrace::report {

std::string seconds_text(double seconds) {
  if (seconds == 0) {
    return "0";
  }
  if (std::abs(seconds) >= 0.99995) {
    return fmt::format("{:.{}g} s", seconds, seconds < 9999 ? 4 : 7);
  }
  return std::abs(seconds) >= 0.9995e-3 ? fmt::format("{:.4g} ms", seconds * 1e3)
                                        : fmt::format("{:.3g} us", seconds * 1e6);
}

std::string percent_text(double share) {
  return fmt::format("{:.1f}%", 100 * std::max(share, 0.0));
}

std::string place_text(int device) {
  return device == kHostDevice ? "host" : fmt::format("device {}", device);
}

const char* activity_text(Activity activity) {
  constexpr std::array kNames{"forward",         "backward",  "input gradient",
                              "weight gradient", "optimizer", "upload",
                              "download",        "transfer",  "all-reduce"};
  return kNames.at(static_cast<std::size_t>(activity));
}

double tick_interval(double range, int count) {
  const double least = range / count;
  const double power = std::pow(10.0, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) {
      return factor * power;
    }
  }
  return 10 * power;
}

std::string pass_label(const Span& span, bool with_stage) {
  if (span.activity > Activity::weight_gradient || span.micro_batch < 0) {
    return {};
  }
  return fmt::format("{}{}{}", with_stage ? std::to_string(span.stage) : "",
                     "FBIW"[static_cast<int>(span.activity)], span.micro_batch);
}

bool has_chunks(const Timeline& timeline) {
  std::map<int, int> stage_of_device;
  return std::any_of(timeline.spans.begin(), timeline.spans.end(), [&](const Span& span) {
    return span.activity == Activity::forward &&
           stage_of_device.try_emplace(span.device, span.stage).first->second != span.stage;
  });
}

int devices_shown(const Timeline& timeline) {
  return std::min(static_cast<int>(timeline.devices.size()), kMostDevicesShown);
}

std::string devices_left_out(const Timeline& timeline) {
  return std::ssize(timeline.devices) <= kMostDevicesShown
             ? ""
             : fmt::format("These are the first {} of {} devices.", kMostDevicesShown,
                           timeline.devices.size());
}

}  // namespace millrace::report
