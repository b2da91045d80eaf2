#pragma once

// The tables that the terminal and the HTML report share.

#include <cstdint>
#include <string>
#include <vector>

#include <millrace/report.hpp>

namespace millrace::report {

struct Table {
  std::vector<std::vector<std::string>> rows;  ///< The first is the heading.
  int name_columns = 1;                        ///< The others hold numbers, set flush right.
  std::vector<std::string> notes;
};

/// All moves of one tensor between two places in a step.
struct LedgerEntry {
  std::string name;
  Activity activity = Activity::transfer;
  int from = 0;
  int to = 0;
  int count = 0;
  int exposed_count = 0;
  std::int64_t bytes = 0;
  double seconds = 0;
  double exposed = 0;
};

/// The most exposed first, then the largest.
std::vector<LedgerEntry> ledger_entries(const Timeline& timeline);

/// The fastest run of a kind, among those with that many stages unless 0. May be null.
const SweepRun* fastest_run(const std::vector<SweepRun>& runs, RunKind kind, int stages = 0);
/// The longest step less the shortest, over the median. None without two timed steps.
std::optional<double> spread_of(const SweepRun& run);
/// "1f1b, 2 stages", "unpipelined, 2 stages" or "one device".
std::string series_text(const SweepRun& run);

Table breakdown_table(const Timeline& timeline);
/// Entries past `most_rows` are summed in a note, as are any `trivia`: those that take under a
/// thousandth of the bytes, and of the step.
Table ledger_table(const Timeline& timeline, std::size_t most_rows, bool trivia = true);
Table layer_table(const std::vector<LayerTime>& layers);
Table sweep_table(const std::vector<SweepRun>& runs);

}  // namespace millrace::report
