#include "plan/schedule/text.hpp"

#include <algorithm>
#include <array>

#include "plan/schedule/check.hpp"
#include "plan/schedule/csv.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

// In the order of ActionKind.
constexpr std::array<std::string_view, 4> kPassWords{"F", "B", "I", "W"};
// What PyTorch's lowering adds. Millrace derives its own transfers and reductions.
constexpr std::array<std::string_view, 4> kTransferWords{"SEND_F", "RECV_F", "SEND_B", "RECV_B"};
constexpr std::array<std::string_view, 3> kStageWords{"UNSHARD", "RESHARD", "REDUCE_GRAD"};

/// Reads the actions in one cell.
class CellParser {
 public:
  CellParser(const CsvCell& cell, const std::string& path) : cell_(cell), path_(path) {}

  std::vector<Action> parse() {
    if (accept('(')) {
      read_action();
      while (accept(';')) {
        read_action();
      }
      if (!accept(')') || word() != "OVERLAP_F_B") {
        refuse("this is not an overlapped pair; write it like (0F7;7B3)OVERLAP_F_B");
      }
    } else {
      read_action();
    }
    if (at_ < cell_.text.size()) {
      refuse("there is more after the action; put one in each cell, with commas between them");
    }
    return actions_;
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const { refuse_cell(path_, cell_, cause); }

  /// The next character that is not blank.
  char peek() {
    at_ = std::min(cell_.text.find_first_not_of(" \t", at_), cell_.text.size());
    return cell_.text[at_];
  }

  bool accept(char expected) {
    const bool found = peek() == expected;
    at_ += found ? 1 : 0;
    return found;
  }

  /// The run of such characters that comes next.
  std::string span(const char* characters) {
    peek();
    const std::size_t begin = at_;
    at_ = std::min(cell_.text.find_first_not_of(characters, at_), cell_.text.size());
    return cell_.text.substr(begin, at_ - begin);
  }

  std::string word() {
    std::string letters = span("ABCDEFGHIJKLMNOPQRSTUVWXYZ_abcdefghijklmnopqrstuvwxyz");
    for (char& letter : letters) {
      letter = letter >= 'a' ? static_cast<char>(letter - 'a' + 'A') : letter;
    }
    return letters;
  }

  std::optional<int> number(const char* what, std::int64_t limit) {
    const std::string digits = span("0123456789");
    int value = 0;
    for (const char digit : digits) {
      value = 10 * value + (digit - '0');
      if (value >= limit) {
        refuse(fmt::format("the {} is past the limit; use a number below {}", what, limit));
      }
    }
    return digits.empty() ? std::nullopt : std::optional(value);
  }

  void read_action() {
    const std::optional<int> stage = number("stage", kMaxStages);
    const std::string name = word();
    if (!stage || name.empty()) {
      refuse(
          "this is not an action; write a stage, F, B, I or W, and a micro-batch, like 2F7, with "
          "no header, labels or comments");
    }
    if (name == "BW") {
      refuse(
          "this is PyTorch's old spelling, in which BW meant backward and B the input gradient; "
          "change each B to I, and then each BW to B");
    }
    const auto among = [&](const auto& words) {
      return std::find(words.begin(), words.end(), name) != words.end();
    };
    if (among(kStageWords)) {
      return;
    }
    if (!among(kPassWords) && !among(kTransferWords)) {
      refuse("the kind of action is unknown; use F, B, I or W");
    }
    const std::optional<int> micro_batch = number("micro-batch", kMaxVisits);
    if (!micro_batch) {
      refuse("the micro-batch is missing; add its number, counted from 0, like 2F7");
    }
    if (among(kPassWords)) {
      const auto kind = std::find(kPassWords.begin(), kPassWords.end(), name) - kPassWords.begin();
      actions_.push_back({*stage, static_cast<ActionKind>(kind), *micro_batch});
    }
  }

  const CsvCell& cell_;
  const std::string& path_;
  std::size_t at_ = 0;
  std::vector<Action> actions_;
};

/// Collects cells into a schedule, and remembers where each action stood.
class ScheduleReader {
 public:
  explicit ScheduleReader(const std::string& path) : path_(path) {}

  void take(const CsvCell& cell) {
    const std::vector<Action> actions = CellParser(cell, path_).parse();
    if (cell.row != row_start_.row) {
      start_row(cell);
    }
    for (const Action& action : actions) {
      schedule_.stages = std::max(schedule_.stages, action.stage + 1);
      schedule_.micro_batches = std::max(schedule_.micro_batches, action.micro_batch + 1);
      if (std::int64_t{schedule_.stages} * schedule_.micro_batches > kMaxVisits) {
        refuse_cell(path_, cell,
                    fmt::format("{} micro-batches on {} stages pass the limit of {} for their "
                                "product; check the numbers",
                                schedule_.micro_batches, schedule_.stages, kMaxVisits));
      }
      if (++action_count_ > 3 * kMaxVisits) {
        refuse_cell(path_, cell, "there are more actions than any schedule has; remove repeats");
      }
      schedule_.devices.back().push_back(action);
      origins_.back().push_back({cell.row, cell.column});
    }
  }

  /// `bytes` are read again to show the cell of a fault.
  Schedule finish(std::string_view bytes) {
    if (schedule_.devices.empty()) {
      support::fail<DataError>("'{}' has no actions; write a row for each device, like 0F0,0B0",
                               path_);
    }
    require_actions_in_row();
    const std::optional<ScheduleFault> fault = find_fault(schedule_);
    if (!fault) {
      return std::move(schedule_);
    }
    for_each_cell(bytes, path_, [&](const CsvCell& cell) {
      if (fault->device >= 0 &&
          origins_[fault->device][fault->index] == std::pair(cell.row, cell.column)) {
        refuse_cell(path_, cell, fault->cause);
      }
    });
    support::fail<DataError>("'{}': {}", path_, fault->cause);
  }

 private:
  void require_actions_in_row() const {
    if (!schedule_.devices.empty() && schedule_.devices.back().empty()) {
      refuse_cell(path_, row_start_, "the row has no F, B, I or W; give it a stage or remove it");
    }
  }

  void start_row(const CsvCell& cell) {
    require_actions_in_row();
    if (std::ssize(schedule_.devices) == kMaxDevicesPerReplica) {
      refuse_cell(path_, cell,
                  fmt::format("the rows pass the limit of {} devices; write a row for each device, "
                              "not a column",
                              kMaxDevicesPerReplica));
    }
    row_start_ = cell;
    schedule_.devices.emplace_back();
    origins_.emplace_back();
  }

  const std::string& path_;
  Schedule schedule_;
  std::vector<std::vector<std::pair<int, int>>> origins_;  ///< The row and column of each action.
  CsvCell row_start_;
  std::int64_t action_count_ = 0;
};

}  // namespace

Schedule parse_schedule(std::string_view bytes, const std::string& path) {
  ScheduleReader reader(path);
  for_each_cell(bytes, path, [&](const CsvCell& cell) { reader.take(cell); });
  return reader.finish(bytes);
}

std::string format_schedule(const Schedule& schedule) {
  require_valid(schedule);
  std::string text;
  for (const std::vector<Action>& actions : schedule.devices) {
    for (const Action& action : actions) {
      text += to_string(action) + ',';
    }
    text.back() = '\n';
  }
  return text;
}

}  // namespace millrace::planning
