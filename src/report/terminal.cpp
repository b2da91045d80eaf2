#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/core.h>

#include "report/tables.hpp"
#include "report/words.hpp"
#include "support/printable.hpp"

namespace millrace {
namespace report {
namespace {

constexpr int kFewestColumns = 40;
constexpr int kNameColumns = 11;  // "device 31 |"
constexpr int kShareColumns = 6;  // "| 100%"
constexpr std::size_t kLedgerLines = 12;

/// For each character, the span that runs at its middle. Sampling, unlike taking the longest span
/// in it, keeps the share of idle characters true when spans are narrower than one.
using Cells = std::vector<const Span*>;

Cells sample_cells(const Timeline& timeline, int device, bool computes, int width) {
  Cells cells(width);
  const auto column = [&](double time) {
    return std::lround(std::clamp(time / timeline.step_seconds, 0.0, 1.0) * width);
  };
  for (const Span& span : timeline.spans) {
    if (span.device == device && span.computes() == computes && span.end > span.begin) {
      std::fill(cells.begin() + column(span.begin), cells.begin() + column(span.end), &span);
    }
  }
  return cells;
}

std::string span_glyphs(const Span& span, std::size_t width, bool with_stage) {
  const Look& look = look_of(span.activity);
  std::string label = pass_label(span, with_stage);
  if (label.empty() || label.size() > width) {
    label.assign(1, look.first);
  }
  return label.append(width - label.size(), look.rest);
}

/// A backward pass has a span for each bucket of gradients that it completes.
bool same_work(const Span* a, const Span* b) {
  return a == b ||
         (a != nullptr && b != nullptr && a->activity == b->activity && a->name == b->name);
}

std::string cell_glyphs(const Cells& cells, char idle, bool with_stage, bool color) {
  std::string text;
  for (std::size_t first = 0, end = 1; end <= cells.size(); ++end) {
    if (end < cells.size() && same_work(cells[first], cells[end])) {
      continue;
    }
    if (const Span* span = cells[first]) {
      const std::string glyphs = span_glyphs(*span, end - first, with_stage);
      text +=
          color ? fmt::format("\033[{}m{}\033[0m", look_of(span->activity).color, glyphs) : glyphs;
    } else {
      text.append(end - first, idle);
    }
    first = end;
  }
  return text;
}

/// Breaks the line between entries.
std::string legend_lines(const std::set<Activity>& shown, int columns) {
  std::vector<std::string> entries;
  for (const Activity activity : shown) {
    const Look& look = look_of(activity);
    entries.push_back(fmt::format("{}{} {}", look.first, look.rest, look.name));
  }
  entries.emplace_back(".. idle");
  entries.emplace_back("digits: [stage] micro-batch");
  std::string text;
  std::string line;
  for (const std::string& entry : entries) {
    if (!line.empty() && std::ssize(line) + 3 + std::ssize(entry) > columns) {
      text += std::exchange(line, {}) + "\n";
    }
    line += line.empty() ? entry : "   " + entry;
  }
  return text + line + "\n";
}

std::string plain_table(const Table& table) {
  std::string text = support::table_text(table.rows, table.name_columns);
  for (const std::string& note : table.notes) {
    text += support::printable(note) + "\n";
  }
  return text;
}

std::string timeline_lines(const Timeline& timeline, const TextOptions& options) {
  const int columns = std::clamp(options.columns, kFewestColumns, 1000);
  const int width = columns - kNameColumns - kShareColumns;
  const bool with_stage = has_chunks(timeline);
  std::set<Activity> shown;
  std::string text;
  for (int device = 0; device < devices_shown(timeline); ++device) {
    const Cells work = sample_cells(timeline, device, true, width);
    text += fmt::format("{:<9} |{}| {:3.0f}%\n", place_text(device),
                        cell_glyphs(work, '.', with_stage, options.color),
                        100 * timeline.devices[device].busy() / timeline.step_seconds);
    const Cells copies = sample_cells(timeline, device, false, width);
    if (std::count(copies.begin(), copies.end(), nullptr) < width) {
      text += fmt::format("{:>9} |{}|\n", "copies", cell_glyphs(copies, ' ', false, options.color));
    }
    for (const Cells* cells : {&work, &copies}) {
      for (const Span* span : *cells) {
        if (span != nullptr) {
          shown.insert(span->activity);
        }
      }
    }
  }
  text += fmt::format("{:>{}}{:>{}} busy\n", 0, kNameColumns, seconds_text(timeline.step_seconds),
                      width + 1);
  const std::string note = devices_left_out(timeline);
  return text + legend_lines(shown, columns) + (note.empty() ? "" : note + "\n");
}

}  // namespace
}  // namespace report

std::string timeline_text(const Timeline& timeline, const TextOptions& options) {
  return timeline.step_seconds > 0 ? report::timeline_lines(timeline, options)
                                   : "The step takes no time.\n";
}

std::string breakdown_text(const Timeline& timeline) {
  return report::plain_table(report::breakdown_table(timeline));
}

std::string ledger_text(const Timeline& timeline) {
  return report::plain_table(report::ledger_table(timeline, report::kLedgerLines));
}

std::string layers_text(const std::vector<LayerTime>& layers) {
  return report::plain_table(report::layer_table(layers));
}

std::string sweep_text(const std::vector<SweepRun>& runs) {
  return report::plain_table(report::sweep_table(runs));
}

}  // namespace millrace
