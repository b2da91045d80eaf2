#include <algorithm>

#include "report/html.hpp"
#include "report/tables.hpp"
#include "report/words.hpp"
#include "support/file.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace millrace {
namespace report {
namespace {

constexpr std::size_t kLedgerRows = 40;

// The policy forbids scripts and every request, whatever the page holds.
constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang='en'><head><meta charset='utf-8'>
<meta name='viewport' content='width=device-width,initial-scale=1'>
<meta http-equiv='Content-Security-Policy' content="default-src 'none';style-src 'unsafe-inline'">
<style>
:root{--ink:#1d2530;--soft:#5b6675;--line:#dde2e8;--paper:#fff;--idle:#edf0f3;color-scheme:light dark}
@media(prefers-color-scheme:dark){
:root{--ink:#e6eaf0;--soft:#9aa5b3;--line:#323a45;--paper:#14181e;--idle:#252c35}}
body{font:15px/1.45 system-ui,Helvetica,Arial,sans-serif;color:var(--ink);background:var(--paper);
max-width:1100px;margin:26px auto;padding:0 24px;overflow-wrap:anywhere;print-color-adjust:exact}
h1{font-size:25px;line-height:1.25;margin:4px 0 10px}
h2{font-size:18px;margin:26px 0 6px;padding-top:12px;border-top:1px solid var(--line)}
h3{font-size:14px;margin:10px 0 6px}
small,.note,.subject,.legend,th,dt{color:var(--soft);font-weight:400;font-size:13px}
p,ul{margin:6px 0}ul{padding-left:20px}
.warning{border-left:4px solid #e8a33d;background:#e8a33d26;padding:8px 12px;margin:12px 0}
.figures{display:flex;flex-wrap:wrap;gap:8px 44px;margin:16px 0 0}
.figures dd{font-size:22px;font-weight:600}dd{margin:0}
.settings{display:grid;grid-template-columns:max-content 1fr;gap:2px 20px;font-size:13px}
.scroll{overflow-x:auto}
table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
th,td{text-align:right;padding:3px 0 3px 14px;white-space:nowrap;border-bottom:1px solid var(--line)}
.name{text-align:left;padding:3px 14px 3px 0}.wide{width:36%;min-width:160px}
.bar{display:flex;height:13px}.bar i,.legend i{background:var(--c)}
.legend span{margin-right:12px;white-space:nowrap}
.legend i{display:inline-block;width:11px;height:11px;margin-right:5px;vertical-align:-1px}
svg{display:block;width:100%}svg *{fill:var(--c)}
svg text{font-size:12px;fill:var(--soft)}.mid{text-anchor:middle}
svg .in{font-size:10.5px;fill:#10161d;text-anchor:middle;pointer-events:none}
rect{stroke:var(--paper);stroke-width:.6}
svg .grid{stroke:var(--line);fill:none}svg .base{stroke:var(--soft);stroke-width:1.2;fill:none}
svg .strip{stroke:var(--c);stroke-width:5;fill:none}
svg .curve{stroke:var(--c);stroke-width:2.2;fill:none}svg .dashed{stroke-dasharray:6 5;stroke-width:1.5}
svg .hollow{fill:var(--paper);stroke:var(--c);stroke-width:1.5}
.f{--c:#62a8e5}.b{--c:#ee8f45}.i{--c:#f2d05c}.w{--c:#6cc49a}.u{--c:#a58fd8}.t{--c:#d1453b}.r{--c:#c2519f}
.d{--c:#1c8a8a}.h{--c:#8b7355}.z{--c:var(--idle)}.bar .z,.legend .z{--c:var(--line)}
rect.later{fill-opacity:.55}summary,label{cursor:pointer;color:var(--soft);font-size:13px}
label{margin-right:10px}.zoomed{overflow-x:auto}.zoomed h3{position:sticky;left:0}
#zoom2:checked~.zoomed svg{width:200%}#zoom4:checked~.zoomed svg{width:400%}
#zoom8:checked~.zoomed svg{width:800%}
</style>
)";

/// If `bars` are given, each row below the heading gets one as its last cell.
std::string table_html(const Table& table, const std::vector<std::string>& bars = {}) {
  std::string text = "<div class='scroll'><table>\n";
  for (std::size_t row = 0; row < table.rows.size(); ++row) {
    const char* tag = row == 0 ? "th" : "td";
    text += "<tr>";
    for (int column = 0; column < std::ssize(table.rows[row]); ++column) {
      text +=
          fmt::format("<{0}{1}>{2}</{0}>", tag, column < table.name_columns ? " class='name'" : "",
                      escaped(table.rows[row][column]));
    }
    if (!bars.empty()) {
      text += fmt::format("<{0} class='wide'>{1}</{0}>", tag, row == 0 ? "" : bars[row - 1]);
    }
    text += "</tr>\n";
  }
  text += "</table></div>\n";
  for (const std::string& note : table.notes) {
    text += "<p class='note'>" + escaped(note) + "</p>\n";
  }
  return text;
}

std::string list_html(const std::vector<std::string>& sentences, std::size_t first = 0) {
  std::string text;
  for (std::size_t i = first; i < sentences.size(); ++i) {
    text += "<li>" + escaped(sentences[i]) + "</li>\n";
  }
  return text.empty() ? text : "<ul>" + text + "</ul>\n";
}

std::string figures_html(const Study& study, const Timeline& step) {
  std::string text;
  const auto add = [&](const char* name, const std::string& value) {
    text += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  if (study.measured) {
    add(study.simulated ? "simulated step" : "measured step", seconds_text(step.step_seconds));
  }
  if (study.predicted) {
    add("predicted step", seconds_text(study.predicted->step_seconds));
  }
  add("idle", percent_text(step.bubble_fraction()));
  if (study.has_model && step.step_seconds > 0) {
    const double rate = static_cast<double>(study.plan.options().batch) / step.step_seconds;
    add("samples a second", fmt::format("{:.{}f}", rate, rate < 100 ? 1 : 0));
    add("fullest device", support::format_bytes(study.plan.fullest_device_bytes()));
  }
  return "<dl class='figures'>" + text + "</dl>\n";
}

std::string opening_html(const Study& study) {
  const std::vector<std::string> found = findings(study);
  std::string text =
      fmt::format("<p class='subject'>{}</p>\n<h1>{}</h1>\n", escaped(study.title),
                  found.empty() ? "No step was measured or predicted." : escaped(found.front()));
  text += list_html(found, 1);
  if (study.simulated) {
    text +=
        "<p class='warning'>The GPUs are simulated. These times say nothing about real ones.</p>";
  }
  if (study.predicted && !study.measured) {
    text += "<p class='warning'>No step was run, so the times are an estimate.</p>\n";
  }
  return text;
}

std::string breakdown_html(const Timeline& step) {
  std::vector<std::string> bars;
  for (int device = 0; device < devices_shown(step); ++device) {
    std::vector<Segment> segments;
    for (const Part& part : kParts) {
      const double seconds = step.devices[device].*part.seconds;
      segments.push_back({part.style, seconds / step.step_seconds,
                          fmt::format("{}: {}", part.name, seconds_text(seconds))});
    }
    bars.push_back(bar_html(segments));
  }
  Legend legend;
  legend.reserve(kParts.size());
  for (const Part& part : kParts) {
    legend.emplace_back(part.style, part.name);
  }
  return fmt::format("<h2>Where the {} step goes</h2>\n",
                     step.measured ? "measured" : "predicted") +
         legend_html(legend) + table_html(breakdown_table(step), bars) +
         "<p class='note'>The last five are idle time: waiting for a transfer, an all-reduce, the "
         "next batch, the host's launch, or another device's result.</p>\n";
}

std::string memory_html(const Plan& plan) {
  const Legend legend{{"f", "weights"},
                      {"b", "gradients"},
                      {"u", "optimizer"},
                      {"w", "activations"},
                      {"h", "workspace"}};
  Table table{.rows = {{"device", "weights", "gradients", "optimizer", "activations", "workspace",
                        "total"}}};
  std::vector<std::string> bars;
  const auto fullest = static_cast<double>(plan.fullest_device_bytes());
  const std::vector<DeviceMemory> devices = plan.memory();
  for (int device = 0; device < plan.device_count() / plan.options().replicas; ++device) {
    const DeviceMemory& memory = devices[device];
    std::vector<std::string>& row = table.rows.emplace_back(1, std::to_string(device));
    std::vector<Segment> segments;
    for (const std::int64_t bytes : {memory.weights, memory.gradients, memory.optimizer,
                                     memory.activations, memory.workspace}) {
      const auto& [style, name] = legend[segments.size()];
      segments.push_back({style, static_cast<double>(bytes) / fullest, name});
      row.push_back(support::format_bytes(bytes));
    }
    row.push_back(support::format_bytes(memory.total()));
    bars.push_back(bar_html(segments));
  }
  return fmt::format("<h2>Memory{}</h2>\n", plan.options().replicas > 1 ? " of a replica" : "") +
         legend_html(legend) + table_html(table, bars);
}

std::string stages_html(const Plan& plan) {
  Table table{.rows = {{"stage", "first layer", "last layer", "device", "parameters", "MFLOP a row",
                        "traffic a row", "in flight"}},
              .name_columns = 3};
  for (const StageInfo& stage : plan.stages()) {
    table.rows.push_back({std::to_string(table.rows.size() - 1), stage.first_layer,
                          stage.last_layer, std::to_string(stage.device),
                          std::to_string(stage.parameters),
                          fmt::format("{:.1f}", stage.flops_per_row / 1e6),
                          support::format_bytes(static_cast<std::int64_t>(stage.bytes_per_row)),
                          std::to_string(stage.slots)});
  }
  return "<h2>The cut</h2>\n" + table_html(table);
}

std::string settings_html(const Study& study) {
  std::string text;
  const auto add = [&](const std::string& name, const std::string& value) {
    text += fmt::format("<dt>{}</dt><dd>{}</dd>\n", escaped(name), escaped(value));
  };
  for (const auto& [name, value] : study.settings) {
    add(name, value);
  }
  for (int device = 0; device < std::ssize(study.device_names); ++device) {
    add(place_text(device), study.device_names[device]);
  }
  return text.empty() ? text : "<h2>Settings</h2>\n<dl class='settings'>" + text + "</dl>\n";
}

std::string page_html(const Study& study) {
  const std::optional<Timeline>& step = study.measured ? study.measured : study.predicted;
  std::string text = kHead + fmt::format("<title>{}</title></head><body>\n", escaped(study.title));
  text += opening_html(study);
  if (step) {
    text += figures_html(study, *step) + timelines_html(study);
  }
  if (!study.sweep.empty()) {
    text +=
        "<h2>Sweep</h2>\n" + sweep_chart_html(study.sweep) + table_html(sweep_table(study.sweep));
  }
  if (step && step->step_seconds > 0) {
    text += breakdown_html(*step);
  }
  if (study.has_model) {
    text += memory_html(study.plan);
    if (step) {
      text += "<h2>Ledger of transfers</h2>\n" +
              table_html(ledger_table(*step, kLedgerRows, false)) +
              "<details><summary>With the smallest too</summary>" +
              table_html(ledger_table(*step, 2 * kLedgerRows)) +
              "</details>\n<p class='note'>Sums over one step. A transfer is exposed while a "
              "device idles for "
              "it, and hidden otherwise.</p>\n";
    }
    text += stages_html(study.plan);
  }
  if (!study.layers.empty()) {
    text += "<h2>Layers</h2>\n" + table_html(layer_table(study.layers));
  }
  if (!study.reasons.empty()) {
    text += "<h2>Why this plan</h2>\n" + list_html(study.reasons);
  }
  return text + settings_html(study) + "</body></html>\n";
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string result;
  for (const char byte : support::printable(text)) {
    if (std::string_view("&<>\"'").find(byte) == std::string_view::npos) {
      result += byte;
    } else {
      result += fmt::format("&#{};", static_cast<int>(byte));
    }
  }
  return result;
}

}  // namespace report

void write_report(const std::string& path, const Study& study) {
  support::replace_file(path, report::page_html(study));
}

}  // namespace millrace
