#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include <fmt/core.h>

#include "report/html.hpp"
#include "report/tables.hpp"
#include "report/words.hpp"

namespace millrace::report {
namespace {

constexpr double kChartLeft = 70;
constexpr double kChartRight = 900;
constexpr double kChartTop = 12;
constexpr double kChartBottom = 270;
constexpr std::array kSeriesStyles{"f", "b", "w", "u", "t", "d", "r", "h"};

/// Sizes on a logarithmic axis, and times from 0.
struct Axes {
  std::set<std::int64_t> sizes;
  double longest = 0;

  [[nodiscard]] double x(std::int64_t size) const {
    const auto octaves = [&](std::int64_t value) {
      return std::log2(static_cast<double>(value) / static_cast<double>(*sizes.begin()));
    };
    const double share = sizes.size() == 1 ? 0.5 : octaves(size) / octaves(*sizes.rbegin());
    return kChartLeft + 30 + (kChartRight - kChartLeft - 60) * share;
  }
  [[nodiscard]] double y(double seconds) const {
    return kChartBottom - (kChartBottom - kChartTop) * seconds / longest;
  }
};

std::string axes_svg(const Axes& axes) {
  std::string text;
  const double interval = tick_interval(axes.longest, 6);
  for (int tick = 0; tick * interval <= axes.longest; ++tick) {
    const double y = axes.y(tick * interval);
    text += fmt::format("<path class='grid' d='M{} {:.1f}H{}'/><text x='0' y='{:.1f}'>{}</text>",
                        kChartLeft, y, kChartRight, y + 4, seconds_text(tick * interval));
  }
  double last = 0;
  for (const std::int64_t size : axes.sizes) {
    if (axes.x(size) > last + 24) {
      last = axes.x(size);
      text += fmt::format("<text class='mid' x='{:.1f}' y='{}'>{}</text>", last, kChartBottom + 17,
                          size);
    }
  }
  return text + fmt::format("<text class='mid' x='{}' y='{}'>rows in a micro-batch</text>\n",
                            (kChartLeft + kChartRight) / 2, kChartBottom + 36);
}

std::string baselines_svg(const std::vector<SweepRun>& runs, const Axes& axes) {
  std::multimap<double, std::string> lines;
  for (const SweepRun& run : runs) {
    if (run.kind != RunKind::pipelined && run.measured_seconds) {
      lines.emplace(axes.y(*run.measured_seconds), series_text(run));
    }
  }
  std::string text;
  double label_y = 0;
  for (const auto& [y, name] : lines) {
    label_y = std::max(y + 4, label_y + 14);  // The baselines are often nearly equal.
    text += fmt::format("<path class='base' d='M{} {:.1f}H{}'/><text x='{}' y='{:.1f}'>{}</text>\n",
                        kChartLeft, y, kChartRight, kChartRight + 8, label_y, escaped(name));
  }
  return text;
}

std::string curve_svg(const std::map<std::int64_t, double>& points, const Axes& axes,
                      const char* style, bool measured) {
  std::string path;
  std::string dots;
  for (const auto& [size, seconds] : points) {
    path += fmt::format("{}{:.1f} {:.1f}", path.empty() ? 'M' : 'L', axes.x(size), axes.y(seconds));
    dots += fmt::format(
        "<circle class='{}{}' cx='{:.1f}' cy='{:.1f}' r='4'><title>{}: {} {}</title></circle>",
        style, measured ? "" : " hollow", axes.x(size), axes.y(seconds), size,
        seconds_text(seconds), measured ? "measured" : "predicted");
  }
  return fmt::format("<path class='curve {}{}' d='{}'/>{}\n", style, measured ? "" : " dashed",
                     path, dots);
}

}  // namespace

std::string legend_html(const Legend& entries) {
  std::string text = "<p class='legend'>";
  for (const auto& [style, meaning] : entries) {
    text += fmt::format("<span><i class='{}'></i>{}</span> ", style, escaped(meaning));
  }
  return text + "</p>\n";
}

std::string bar_html(const std::vector<Segment>& segments) {
  std::string text = "<div class='bar'>";
  for (const Segment& segment : segments) {
    if (segment.share >= 0.0005) {
      text += fmt::format("<i class='{}' style='width:{:.2f}%' title='{}'></i>", segment.style,
                          100 * segment.share, escaped(segment.title));
    }
  }
  return text + "</div>";
}

std::string sweep_chart_html(const std::vector<SweepRun>& runs) {
  struct Series {
    std::map<std::int64_t, double> measured;
    std::map<std::int64_t, double> predicted;
  };
  std::map<std::string, Series> curves;
  Axes axes;
  for (const SweepRun& run : runs) {
    axes.longest = std::max(axes.longest, 1.05 * run.measured_seconds.value_or(0));
    if (run.kind != RunKind::pipelined || run.micro_batch_size < 1) {
      continue;
    }
    if (run.measured_seconds) {
      curves[series_text(run)].measured[run.micro_batch_size] = *run.measured_seconds;
      axes.sizes.insert(run.micro_batch_size);
    }
    if (run.predicted_seconds) {
      curves[series_text(run)].predicted[run.micro_batch_size] = *run.predicted_seconds;
      axes.sizes.insert(run.micro_batch_size);
      axes.longest = std::max(axes.longest, 1.05 * *run.predicted_seconds);
    }
  }
  if (curves.empty() || axes.longest <= 0) {
    return {};
  }
  std::string svg = axes_svg(axes) + baselines_svg(runs, axes);
  Legend legend;
  for (const auto& [name, series] : curves) {
    const char* style = kSeriesStyles[legend.size() % kSeriesStyles.size()];
    svg += curve_svg(series.predicted, axes, style, false) +
           curve_svg(series.measured, axes, style, true);
    legend.emplace_back(style, name);
  }
  return legend_html(legend) +
         fmt::format(
             "<svg viewBox='0 0 1100 {}' role='img' aria-label='Step time by micro-batch size'>{}"
             "</svg>\n<p class='note'>The time of a step, so lower is better. Solid lines are "
             "measured and dashed ones predicted.</p>\n",
             kChartBottom + 42, svg);
}

}  // namespace millrace::report
