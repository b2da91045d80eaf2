#pragma once

// The names, labels and limits that every kind of report shares.

#include <array>
#include <string>

#include <millrace/timeline.hpp>

#include "support/table.hpp"

namespace millrace::report {

using support::percent_text;
using support::seconds_text;

/// "device 2" or "host".
std::string place_text(int device);

/// How the reports show an activity.
struct Look {
  const char* name;
  const char* style;  ///< Its class in the HTML report.
  char first;         ///< In a terminal, a span starts with `first` and is filled with `rest`.
  char rest;
  const char* color;  ///< The parameters of an ANSI escape code.
};

const Look& look_of(Activity activity);

/// 1, 2 or 5 times a power of ten, which divides `range` into at most `count` parts.
double tick_interval(double range, int count);

/// "F7", or "2F7" with the stage. Empty for a span that is no pass of a micro-batch.
std::string pass_label(const Span& span, bool with_stage);
/// Whether some device runs more than one stage, so that labels need to name it.
bool has_chunks(const Timeline& timeline);

struct Part {
  const char* name;
  const char* style;  ///< Its class in the HTML report.
  double Breakdown::*seconds;
};

inline constexpr std::array<Part, 8> kParts{{{"forward", "f", &Breakdown::forward},
                                             {"backward", "b", &Breakdown::backward},
                                             {"optimizer", "u", &Breakdown::optimizer},
                                             {"transfer", "t", &Breakdown::exposed_transfer},
                                             {"all-reduce", "r", &Breakdown::exposed_all_reduce},
                                             {"data", "d", &Breakdown::waiting_for_data},
                                             {"host", "h", &Breakdown::waiting_for_host},
                                             {"bubble", "z", &Breakdown::bubble}}};

/// Pictures and tables of a step stop here. JSON and traces are complete.
inline constexpr int kMostDevicesShown = 32;

int devices_shown(const Timeline& timeline);
/// Says how many were left out, or is empty.
std::string devices_left_out(const Timeline& timeline);

}  // namespace millrace::report
