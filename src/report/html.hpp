#pragma once

// The pieces of the HTML report. Every string from outside passes through `escaped`.

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <millrace/report.hpp>

namespace millrace::report {

/// Safe between tags and in quoted attributes.
std::string escaped(std::string_view text);

/// Pairs of a colour's class and its meaning.
using Legend = std::vector<std::pair<std::string, std::string>>;
std::string legend_html(const Legend& entries);

/// The measured step above the predicted one, on one time scale.
std::string timelines_html(const Study& study);

struct Segment {
  std::string style;
  double share = 0;  ///< Of the bar's width.
  std::string title;
};

std::string bar_html(const std::vector<Segment>& segments);

/// Step time over micro-batch size. Empty if no pipelined run has a time.
std::string sweep_chart_html(const std::vector<SweepRun>& runs);

}  // namespace millrace::report
