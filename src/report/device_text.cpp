// The machine's devices and their self-test as text.

#include <algorithm>

#include <millrace/report.hpp>

#include "support/table.hpp"
#include "support/text.hpp"

namespace millrace {

std::string devices_text(const std::vector<DeviceInfo>& devices) {
  const auto list = [](const std::vector<std::string>& words) {
    return words.empty() ? "-" : support::joined(words, ",");
  };
  std::vector<std::vector<std::string>> rows{
      {"device", "description", "memory", "threads", "precisions", "peers"}};
  std::string problems;
  for (const DeviceInfo& device : devices) {
    std::vector<std::string> precisions;
    precisions.reserve(device.precisions.size());
    for (const Precision precision : device.precisions) {
      precisions.push_back(to_string(precision));
    }
    rows.push_back({device.name, device.description, support::format_bytes(device.total_bytes),
                    device.threads > 0 ? std::to_string(device.threads) : "-", list(precisions),
                    list(device.peers)});
    if (!device.problem.empty()) {
      problems += fmt::format("{} cannot be used: {}\n", device.name, device.problem);
    }
  }
  return support::table_text(rows) + "\n" + problems;
}

std::string selftest_text(const std::vector<SelftestRow>& rows) {
  const auto precision_text = [](const SelftestRow& row) {
    return row.precision ? to_string(*row.precision) : "-";
  };
  const auto badness = [](const SelftestRow& row) {
    return std::pair(!row.passed(), row.error == 0 ? 0 : row.error / row.tolerance);
  };
  std::vector<SelftestRow> worst;
  std::string failures;
  std::size_t passed = 0;
  for (const SelftestRow& row : rows) {
    const auto known = std::find_if(worst.begin(), worst.end(), [&](const SelftestRow& other) {
      return other.check == row.check && other.precision == row.precision;
    });
    if (known == worst.end()) {
      worst.push_back(row);
    } else if (badness(row) > badness(*known)) {
      *known = row;
    }
    if (row.passed()) {
      ++passed;
    } else {
      failures +=
          fmt::format("{} {} {}: {}\n", row.device, precision_text(row), row.check, row.failure);
    }
  }
  std::vector<std::vector<std::string>> cells{
      {"check", "precision", "error", "tolerance", "result", "worst on"}};
  for (const SelftestRow& row : worst) {
    cells.push_back({row.check, precision_text(row), fmt::format("{:.1e}", row.error),
                     fmt::format("{:.1e}", row.tolerance), row.passed() ? "ok" : "FAILED",
                     row.device});
  }
  return fmt::format("{}\n{}{} of {} checks passed\n", support::table_text(cells), failures, passed,
                     rows.size());
}

}  // namespace millrace
