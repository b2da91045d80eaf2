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
  return run.measured_seconds && baseline != nullptr
             ? fmt::format("{:.2f}x", *baseline->measured_seconds / *run.measured_seconds)
             : "-";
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
    if (run.kind == kind && run.measured_seconds && (stages == 0 || run.stages == stages) &&
        (best == nullptr || run.measured_seconds < best->measured_seconds)) {
      best = &run;
    }
  }
  return best;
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

Table ledger_table(const Timeline& timeline, std::size_t most_rows) {
  Table table{.rows = {{"tensor", "from", "to", "count", "bytes", "time", "exposed"}},
              .name_columns = 3};
  const std::vector<LedgerEntry> entries = ledger_entries(timeline);
  LedgerEntry rest;
  for (const LedgerEntry& entry : entries) {
    if (table.rows.size() > most_rows) {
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
  if (entries.size() > most_rows) {
    table.notes.push_back(fmt::format(
        "{} more move {}, {}.", entries.size() - most_rows, support::format_bytes(rest.bytes),
        rest.exposed > 0 ? "exposed for " + seconds_text(rest.exposed) : "all hidden"));
  }
  return table;
}

Table sweep_table(const std::vector<SweepRun>& runs) {
  Table table{.rows = {{"run", "size", "measured", "predicted", "error", "vs one device",
                        "vs unpipelined"}}};
  const auto time = [](const std::optional<double>& seconds) {
    return seconds ? seconds_text(*seconds) : "-";
  };
  for (const SweepRun& run : runs) {
    const bool both = run.measured_seconds && run.predicted_seconds;
    const bool best = &run == fastest_run(runs, RunKind::pipelined);
    table.rows.push_back(
        {series_text(run) + (best ? " (best)" : ""), std::to_string(run.micro_batch_size),
         time(run.measured_seconds), time(run.predicted_seconds),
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
    if (run.kind != RunKind::one_device && run.measured_seconds && !run.starves_batch_norm &&
        (best == nullptr || run.measured_seconds < best->measured_seconds)) {
      best = &run;
    }
  }
  return best;
}
