#include "report/tables.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "report/words.hpp"
#include "support/text.hpp"

namespace millrace::report {
namespace {

std::string exposure_text(const LedgerEntry& entry) {
  return entry.exposed_count == 0 ? "hidden"
                                  : fmt::format("{} in {} of {}", seconds_text(entry.exposed),
                                                entry.exposed_count, entry.count);
}

std::string speed_up_text(const SweepRun& run, const SweepRun* baseline) {
  return run.seconds() && baseline != nullptr
             ? fmt::format("{:.2f}x", baseline->seconds().value_or(0) / run.seconds().value_or(1))
             : "-";
}

/// A letter for each different cut, which a note spells out when it first appears.
std::string cut_text(const SweepRun& run, std::vector<std::string>& cuts, Table& table) {
  if (!run.plan || run.plan->options().split_before.empty()) {
    return "-";
  }
  const std::string cut = support::joined(run.plan->options().split_before, ",");
  const auto index = std::ranges::find(cuts, cut) - cuts.begin();
  std::string letter(index / 26 + 1, static_cast<char>('A' + index % 26));
  if (index == std::ssize(cuts)) {
    cuts.push_back(cut);
    table.notes.push_back(fmt::format("Cut {} is before {}", letter, cut));
  }
  return letter;
}

}  // namespace

std::vector<LedgerEntry> ledger_entries(const Timeline& timeline) {
  std::vector<LedgerEntry> entries;
  std::map<std::tuple<Activity, int, int, std::string>, std::size_t> index;
  for (const Span& span : timeline.spans) {
    if (span.computes()) {
      continue;
    }
    const auto found =
        index.try_emplace({span.activity, span.from, span.to, span.name}, entries.size());
    if (found.second) {
      entries.push_back({span.name, span.activity, span.from, span.to});
    }
    LedgerEntry& entry = entries[found.first->second];
    ++entry.count;
    entry.exposed_count += span.exposed > 0 ? 1 : 0;
    entry.bytes += span.bytes;
    entry.seconds += span.end - span.begin;
    entry.exposed += span.exposed;
  }
  std::stable_sort(entries.begin(), entries.end(), [](const LedgerEntry& a, const LedgerEntry& b) {
    return std::tie(a.exposed, a.bytes) > std::tie(b.exposed, b.bytes);
  });
  return entries;
}

const SweepRun* fastest_run(const std::vector<SweepRun>& runs, RunKind kind, int stages) {
  const SweepRun* best = nullptr;
  for (const SweepRun& run : runs) {
    if (run.kind == kind && run.seconds() && (stages == 0 || run.stages == stages) &&
        (best == nullptr || run.seconds() < best->seconds())) {
      best = &run;
    }
  }
  return best;
}

std::optional<double> spread_of(const SweepRun& run) {
  if (!run.measured_seconds || run.step_times.size() < 2) {
    return std::nullopt;
  }
  const auto [least, most] = std::ranges::minmax(run.step_times);
  return (most - least) / *run.measured_seconds;
}

std::string series_text(const SweepRun& run) {
  if (run.kind == RunKind::one_device) {
    return "one device";
  }
  return fmt::format("{}, {} stage{}",
                     run.kind == RunKind::unpipelined ? "unpipelined" : run.schedule, run.stages,
                     run.stages == 1 ? "" : "s");
}

Table breakdown_table(const Timeline& timeline) {
  Table table{.rows = {{"device"}}};
  for (const Part& part : kParts) {
    table.rows[0].emplace_back(part.name);
  }
  for (int device = 0; device < devices_shown(timeline); ++device) {
    std::vector<std::string>& row = table.rows.emplace_back(1, std::to_string(device));
    for (const Part& part : kParts) {
      const double seconds = timeline.devices[device].*part.seconds;
      row.push_back(seconds > 0 ? percent_text(seconds / timeline.step_seconds) : "-");
    }
  }
  if (const std::string note = devices_left_out(timeline); !note.empty()) {
    table.notes.push_back(note);
  }
  return table;
}

Table ledger_table(const Timeline& timeline, std::size_t most_rows, bool trivia) {
  Table table{.rows = {{"tensor", "from", "to", "count", "bytes", "time", "exposed"}},
              .name_columns = 3};
  const std::vector<LedgerEntry> entries = ledger_entries(timeline);
  LedgerEntry rest;
  std::int64_t all_bytes = 0;
  for (const LedgerEntry& entry : entries) {
    all_bytes += entry.bytes;
  }
  for (const LedgerEntry& entry : entries) {
    const bool trivial =
        entry.bytes < all_bytes / 1000 && entry.exposed < timeline.step_seconds / 1000;
    if (table.rows.size() > most_rows || (trivial && !trivia)) {
      ++rest.count;
      rest.bytes += entry.bytes;
      rest.exposed += entry.exposed;
      continue;
    }
    table.rows.push_back(
        {entry.name, place_text(entry.from),
         entry.activity == Activity::all_reduce ? "all replicas" : place_text(entry.to),
         std::to_string(entry.count), support::format_bytes(entry.bytes),
         seconds_text(entry.seconds), exposure_text(entry)});
  }
  if (rest.count > 0) {
    table.notes.push_back(
        fmt::format("{} more move {}, {}.", rest.count, support::format_bytes(rest.bytes),
                    rest.exposed > 0 ? "exposed for " + seconds_text(rest.exposed) : "all hidden"));
  }
  return table;
}

Table layer_table(const std::vector<LayerTime>& layers) {
  Table table{.rows = {{"layer", "pass", "stage", "time", "of all", "arithmetic", "bandwidth"}},
              .name_columns = 2,
              .notes = {"Times are the profile's, for one micro-batch. The last two columns are "
                        "shares of a large matrix product's rate and of a copy's."}};
  double total = 0;
  for (const LayerTime& layer : layers) {
    total += layer.seconds;
  }
  for (const LayerTime& layer : layers) {
    table.rows.push_back({layer.layer, look_of(layer.pass).name, std::to_string(layer.stage),
                          seconds_text(layer.seconds), percent_text(layer.seconds / total),
                          percent_text(layer.arithmetic_share),
                          percent_text(layer.bandwidth_share)});
  }
  return table;
}

Table sweep_table(const std::vector<SweepRun>& runs) {
  Table table{.rows = {{"run", "size", "cut", "measured", "spread", "predicted", "error",
                        "vs one device", "vs unpipelined"}}};
  const auto time = [](const std::optional<double>& seconds) {
    return seconds ? seconds_text(*seconds) : "-";
  };
  std::vector<std::string> cuts;
  for (const SweepRun& run : runs) {
    const bool both = run.measured_seconds && run.predicted_seconds;
    const bool best = &run == fastest_run(runs, RunKind::pipelined);
    const bool shared = run.tied || (best && std::ranges::any_of(runs, &SweepRun::tied));
    const std::optional<double> spread = spread_of(run);
    table.rows.push_back(
        {series_text(run) + (shared ? " (tied)"
                             : best ? " (best)"
                                    : ""),
         std::to_string(run.micro_batch_size), cut_text(run, cuts, table),
         time(run.measured_seconds), spread ? percent_text(*spread) : "-",
         time(run.predicted_seconds),
         both ? fmt::format("{:+.1f}%", 100 * (*run.predicted_seconds / *run.measured_seconds - 1))
              : "-",
         speed_up_text(run, fastest_run(runs, RunKind::one_device)),
         speed_up_text(run, fastest_run(runs, RunKind::unpipelined, run.stages))});
    if (!run.problem.empty()) {
      table.notes.push_back(fmt::format("{}, size {}, did not run: {}", series_text(run),
                                        run.micro_batch_size, run.problem));
    }
  }
  return table;
}

}  // namespace millrace::report

const millrace::SweepRun* millrace::best_for_training(const std::vector<SweepRun>& runs) {
  const SweepRun* best = nullptr;
  for (const SweepRun& run : runs) {
    if (run.kind != RunKind::one_device && run.seconds() && !run.starves_batch_norm &&
        (best == nullptr || run.seconds() < best->seconds())) {
      best = &run;
    }
  }
  return best;
}
