#include <algorithm>
#include <cmath>
#include <set>

#include "report/html.hpp"
#include "report/words.hpp"
#include "support/text.hpp"

namespace millrace::report {
namespace {

constexpr double kPageWidth = 1100;
constexpr double kLaneLeft = 70;
constexpr double kLaneWidth = 1000;
constexpr double kCopyHeight = 5;
constexpr double kLaneGap = 5;
constexpr double kCharacterWidth = 6.4;

// With more spans than this, each would be too thin to see and the page would grow large.
constexpr std::size_t kMostSpansOnADevice = 200;
constexpr std::size_t kMostSpans = 1200;
constexpr int kBins = 100;

/// The time up to which every pass can be drawn by itself. Infinite if all can.
double detailed_until(const Timeline& timeline) {
  std::vector<const Span*> passes;
  for (const Span& span : timeline.spans) {
    if (span.computes() && span.device < devices_shown(timeline)) {
      passes.push_back(&span);
    }
  }
  std::sort(passes.begin(), passes.end(), [](auto* a, auto* b) { return a->begin < b->begin; });
  std::vector<std::size_t> counts(devices_shown(timeline));
  double comfortable = 0;
  for (std::size_t i = 0; i < passes.size(); ++i) {
    const std::size_t count = ++counts[passes[i]->device];
    if (comfortable == 0 && (count > kMostSpansOnADevice / 5 || i > kMostSpans / 2)) {
      comfortable = passes[i]->begin;
    }
    if (count > kMostSpansOnADevice || i > kMostSpans) {
      return comfortable;
    }
  }
  return HUGE_VAL;
}

/// One timeline from 0 to `range` seconds.
class Picture {
 public:
  Picture(const Timeline& timeline, double range, bool detailed)
      : timeline_(timeline),
        range_(range),
        detailed_(detailed),
        with_stage_(has_chunks(timeline)),
        height_(devices_shown(timeline) > 8 ? 16 : 30) {}

  [[nodiscard]] std::string svg() const {
    const int devices = devices_shown(timeline_);
    // Lengths along the time axis are percentages, so zooming stretches the passes and not the
    // text.
    std::string text =
        fmt::format("<svg height='{}' role='img' aria-label='What each device does over time'>",
                    top(devices) + 18);
    text += axis(top(devices));
    for (int device = 0; device < devices; ++device) {
      text += fmt::format("<text x='0' y='{}'>{}</text>", top(device) + height_ / 2 + 4,
                          place_text(device));
      text += box("z", 0, timeline_.step_seconds, top(device), height_) + "/>";
      text += detailed_ ? passes(device) + stretched(copies(device)) : stretched(shares(device));
      text += "\n";
    }
    return text + "</svg>\n";
  }

 private:
  [[nodiscard]] double x(double time) const {
    return kLaneLeft + kLaneWidth * std::clamp(time / range_, 0.0, 1.0);
  }
  [[nodiscard]] double top(int device) const { return device * (height_ + kCopyHeight + kLaneGap); }

  /// A rectangle whose element is left open, so that the caller can add a title.
  [[nodiscard]] std::string box(const std::string& style, double begin, double end, double y,
                                double height) const {
    return fmt::format("<rect class='{}' x='{}' y='{}' width='{}' height='{}'", style,
                       across(x(begin)), y, across(std::max(x(end) - x(begin), 0.2)), height);
  }

  static std::string across(double length) {
    return fmt::format("{:.2f}%", length / kPageWidth * 100);
  }

  /// Paths take no percentages, so they get a viewport of their own.
  [[nodiscard]] std::string stretched(const std::string& paths) const {
    return fmt::format(
        "<svg viewBox='0 0 {0} {1}' height='{1}' preserveAspectRatio='none'>{2}</svg>", kPageWidth,
        top(devices_shown(timeline_)), paths);
  }

  [[nodiscard]] std::string axis(double y) const {
    std::string text;
    const double interval = tick_interval(range_, 10);
    for (int tick = 0; tick * interval <= range_; ++tick) {
      text += fmt::format(
          "<line class='grid' x1='{0}' x2='{0}' y2='{1}'/><text class='mid' x='{0}' "
          "y='{2}'>{3}</text>",
          across(x(tick * interval)), y, y + 13, seconds_text(tick * interval));
    }
    return text;
  }

  [[nodiscard]] std::string passes(int device) const {
    std::string text;
    std::set<int> stages;
    for (const Span& span : timeline_.spans) {
      if (span.device == device && span.activity == Activity::forward) {
        stages.insert(span.stage);
      }
    }
    for (const Span& span : timeline_.spans) {
      if (span.device != device || !span.computes() || span.end <= 0 || span.begin >= range_) {
        continue;
      }
      const bool later =
          std::distance(stages.begin(), stages.find(span.stage)) % 2 == 1 && stages.size() > 1;
      text += box(look_of(span.activity).style + std::string(later ? " later" : ""), span.begin,
                  span.end, top(device), height_) +
              fmt::format("><title>{}: {}</title></rect>", escaped(span.name),
                          seconds_text(span.end - span.begin));
      const double room = (x(span.end) - x(span.begin) - 1) / kCharacterWidth;
      std::string label = pass_label(span, with_stage_);
      if (!label.empty() && static_cast<double>(label.size()) > room) {
        label = std::to_string(span.micro_batch);
      }
      if (!label.empty() && static_cast<double>(label.size()) <= room) {
        text += fmt::format("<text class='in' x='{}' y='{}'>{}</text>",
                            across((x(span.begin) + x(span.end)) / 2),
                            top(device) + height_ / 2 + 4, label);
      }
    }
    return text;
  }

  /// For each slice of time, the activities' shares of it, stacked.
  [[nodiscard]] std::string shares(int device) const {
    std::string text;
    std::array<double, kBins> stacked{};
    const double bin_seconds = timeline_.step_seconds / kBins;
    for (int kind = 0; kind <= static_cast<int>(Activity::optimizer); ++kind) {
      bool present = false;
      for (const Span& span : timeline_.spans) {
        if (span.device != device || static_cast<int>(span.activity) != kind) {
          continue;
        }
        present = true;
        const double begin = std::clamp<double>(span.begin / bin_seconds, 0, kBins);
        const double end = std::clamp<double>(span.end / bin_seconds, 0, kBins);
        for (int bin = static_cast<int>(begin); bin < end; ++bin) {
          stacked[bin] += std::min<double>(end, bin + 1) - std::max<double>(begin, bin);
        }
      }
      if (present) {  // Each outline includes those before it, so it goes behind them.
        text.insert(0, outline(look_of(static_cast<Activity>(kind)).style, stacked, device));
      }
    }
    return text;
  }

  [[nodiscard]] std::string outline(const char* style, const std::array<double, kBins>& shares,
                                    int device) const {
    const double bottom = top(device) + height_;
    const auto level = [&](int bin) { return std::round(std::min(shares[bin], 1.0) * height_); };
    std::string path = fmt::format("<path class='{}' d='M{} {}", style, kLaneLeft, bottom);
    for (int bin = 0; bin < kBins; ++bin) {
      if (bin + 1 == kBins || level(bin + 1) != level(bin)) {
        path += fmt::format("V{}H{:.0f}", bottom - level(bin),
                            x(timeline_.step_seconds * (bin + 1) / kBins));
      }
    }
    return path + fmt::format("V{}z'/>", bottom);
  }

  /// A strip below the lane, with a path for each kind. Copies that touch on the page merge.
  [[nodiscard]] std::string copies(int device) const {
    std::string text;
    for (const Activity kind :
         {Activity::upload, Activity::download, Activity::all_reduce, Activity::transfer}) {
      std::vector<std::pair<double, double>> runs;
      for (const Span& span : timeline_.spans) {
        if (span.device == device && span.activity == kind &&
            span.end > std::max(span.begin, 0.0) && span.begin < range_) {
          runs.emplace_back(x(span.begin), std::max(x(span.end), x(span.begin) + 1));
        }
      }
      std::sort(runs.begin(), runs.end());
      std::string path;
      for (std::size_t i = 0; i < runs.size();) {
        auto [begin, end] = runs[i];
        for (++i; i < runs.size() && runs[i].first <= end; ++i) {
          end = std::max(end, runs[i].second);
        }
        path += fmt::format("M{:.1f} 0h{:.1f}", begin, end - begin);
      }
      if (!path.empty()) {
        text += fmt::format("<path class='strip {}' transform='translate(0 {})' d='{}'/>",
                            look_of(kind).style, top(device) + height_ + 1 + kCopyHeight / 2, path);
      }
    }
    return text;
  }

  const Timeline& timeline_;
  double range_;
  bool detailed_;
  bool with_stage_;
  double height_;
};

std::string activity_legend(const std::vector<Timeline>& timelines) {
  std::set<Activity> present;
  for (const Timeline& timeline : timelines) {
    for (const Span& span : timeline.spans) {
      present.insert(span.activity == Activity::download ? Activity::upload : span.activity);
    }
  }
  Legend entries;
  entries.reserve(present.size() + 1);
  for (const Activity activity : present) {
    entries.emplace_back(look_of(activity).style, activity == Activity::upload
                                                      ? "copy from or to the host"
                                                      : look_of(activity).name);
  }
  entries.emplace_back("z", "idle");
  return legend_html(entries);
}

}  // namespace

std::string timelines_html(const Study& study) {
  std::vector<Timeline> steps;
  double range = 0;
  double magnified = HUGE_VAL;
  std::vector<std::string> titles;
  const auto add = [&](const std::optional<Timeline>& timeline, const Plan& plan) {
    if (timeline && timeline->step_seconds > 0) {
      steps.push_back(*timeline);
      titles.push_back(study.compared.empty()
                           ? ""
                           : fmt::format(": {}, {}", escaped(plan.options().schedule),
                                         seconds_text(timeline->step_seconds)));
      range = std::max(range, timeline->step_seconds);
      magnified = std::min(magnified, detailed_until(*timeline));
    }
  };
  add(study.measured, study.plan);
  add(study.predicted, study.plan);
  for (const Prediction& other : study.compared) {
    add(other.timeline, other.plan);
  }
  if (steps.empty()) {
    return {};
  }
  const bool detailed = std::isinf(magnified);
  const auto pictures = [&](double until, bool with_spans) {
    std::string text;
    for (std::size_t i = 0; i < steps.size(); ++i) {
      text += fmt::format(
          "<h3>{}{}{} <small>{}</small></h3>\n", steps[i].measured ? "Measured" : "Predicted",
          study.simulated ? " on simulated GPUs" : "", titles[i], escaped(steps[i].source));
      text += Picture(steps[i], until, with_spans).svg();
    }
    return "<div class='zoomed'>" + text + "</div>\n";
  };
  std::string text = "<h2>Timeline</h2>\n" + activity_legend(steps);
  for (const int zoom : {1, 2, 4, 8}) {
    text += fmt::format(
        "<input type='radio' name='zoom' id='zoom{0}'{1}><label for='zoom{0}'>{0}x</label>", zoom,
        zoom == 1 ? " checked" : "");
  }
  text += pictures(range, detailed);
  if (!detailed) {
    text +=
        "<p class='note'>There are too many passes to draw one by one. A colour's height is its "
        "share of that slice of time.</p>\n";
    if (magnified > 0) {
      text += fmt::format("<h2>The first {}, magnified</h2>\n", seconds_text(magnified)) +
              pictures(magnified, true);
    }
  }
  return text + fmt::format(
                    "<p class='note'>Labels give {}the pass and the micro-batch. The strip below a "
                    "device shows its copies and all-reduces. {}</p>\n",
                    std::ranges::any_of(steps, has_chunks)
                        ? "the stage (a device's second is paler), "
                        : "",
                    devices_left_out(steps[0]));
}

}  // namespace millrace::report
