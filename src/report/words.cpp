#include "report/words.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/core.h>

namespace millrace::report {

std::string place_text(int device) {
  return device == kHostDevice ? "host" : fmt::format("device {}", device);
}

const Look& look_of(Activity activity) {
  static constexpr std::array<Look, 9> kLooks{{{"forward", "f", 'F', '-', "97;44"},
                                               {"backward", "b", 'B', '=', "30;43"},
                                               {"input gradient", "i", 'I', '=', "30;103"},
                                               {"weight gradient", "w", 'W', '~', "30;42"},
                                               {"optimizer", "u", 'U', '*', "97;45"},
                                               {"upload", "d", '^', '^', "36"},
                                               {"download", "d", 'v', 'v', "36"},
                                               {"transfer", "t", '>', '>', "31"},
                                               {"all-reduce", "r", '+', '+', "35"}}};
  return kLooks.at(static_cast<std::size_t>(activity));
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
                     look_of(span.activity).first, span.micro_batch);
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
