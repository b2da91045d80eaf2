#include "plan/schedule/text.hpp"

#include <algorithm>
#include <array>
#include <functional>

#include "plan/schedule/check.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace millrace::planning {
namespace {

// In the order of ActionKind.
constexpr std::array<std::string_view, 4> kPassWords{"F", "B", "I", "W"};
// What PyTorch's lowering adds. Millrace derives its own transfers and reductions.
constexpr std::array<std::string_view, 4> kTransferWords{"SEND_F", "RECV_F", "SEND_B", "RECV_B"};
constexpr std::array<std::string_view, 3> kStageWords{"UNSHARD", "RESHARD", "REDUCE_GRAD"};

struct CsvCell {
  int row = 0;  ///< Rows and columns count from 1, as a spreadsheet shows them.
  int column = 0;
  std::string text;  ///< Without quotes and outer spaces.
};

[[noreturn]] void refuse_cell(const std::string& path, const CsvCell& cell,
                              const std::string& cause) {
  constexpr std::size_t kMostShown = 40;
  std::string shown;
  for (const char character : std::string_view(cell.text).substr(0, kMostShown)) {
    const bool printable = character >= ' ' && character <= '~';
    shown += printable ? std::string(1, character)
                       : fmt::format("\\x{:02X}", static_cast<unsigned char>(character));
  }
  support::fail<DataError>("'{}', row {}, cell {} ('{}{}'): {}", path, cell.row, cell.column, shown,
                           cell.text.size() > kMostShown ? "..." : "", cause);
}

/// Drops byte-order marks, and makes all line ends '\n' and no-break spaces plain.
std::string plain_text(std::string_view utf8) {
  std::string text;
  for (std::string_view rest = utf8; !rest.empty(); rest.remove_prefix(1)) {
    if (rest.starts_with("\xEF\xBB\xBF")) {
      rest.remove_prefix(2);
    } else if (rest.starts_with("\xC2\xA0")) {
      rest.remove_prefix(1);
      text += ' ';
    } else if (!rest.starts_with("\r\n")) {
      text += rest[0] == '\r' ? '\n' : rest[0];
    }
  }
  return text;
}

void trim_blanks(std::string& text) {
  constexpr const char* kBlanks = " \t\n";
  text.erase(text.find_last_not_of(kBlanks) + 1);
  text.erase(0, text.find_first_not_of(kBlanks));
}

/// Calls `take` for each cell that is not blank. Commas, semicolons, tabs and bars all end a cell.
void for_each_cell(std::string_view bytes, const std::string& path,
                   const std::function<void(const CsvCell&)>& take) {
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\xD0\xCF\x11\xE0")) {
    support::fail<DataError>("'{}' is a workbook or an archive, not text; save it as CSV", path);
  }
  std::string text = plain_text(bytes) + '\n';
  if (text.starts_with("sep=")) {  // Excel's way to name the separator.
    text.erase(0, text.find('\n'));
  }
  CsvCell cell{.row = 1, .column = 1};
  bool quoted = false;
  bool enclosed = false;
  for (const char character : text) {
    // The semicolon within an overlapped pair's parentheses separates nothing, quoted or not.
    enclosed = character == '(' || (enclosed && character != ')' && character != '\n');
    const std::string_view separators = enclosed ? "," : ",;\t|\n";
    const bool ends_cell = separators.find(character) != std::string_view::npos;
    if (character == '"') {
      quoted = !quoted;
    } else if (quoted || !ends_cell) {
      cell.text += character;
    } else {
      trim_blanks(cell.text);
      if (!cell.text.empty()) {
        take(cell);
      }
      cell = character == '\n' ? CsvCell{cell.row + 1, 1} : CsvCell{cell.row, cell.column + 1};
    }
  }
  if (quoted) {
    trim_blanks(cell.text);
    refuse_cell(path, cell, "a quote is never closed; close or remove it");
  }
}

/// Reads the actions in one cell.
class CellParser {
 public:
  CellParser(const CsvCell& cell, const std::string& path) : cell_(cell), path_(path) {}

  std::vector<Action> parse() {
    if (std::any_of(cell_.text.begin(), cell_.text.end(),
                    [](unsigned char byte) { return byte == 0 || byte > 0x7F; })) {
      refuse(
          "a schedule holds only actions like 2F7, in ASCII; if the file is in UTF-16 or another "
          "encoding, save it as CSV UTF-8, and otherwise retype or remove the cell");
    }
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

namespace millrace {

Schedule read_schedule(const std::string& path) {
  // The largest schedule takes about 6 MiB, with PyTorch's transfers and with every cell quoted.
  constexpr std::int64_t kMostBytes = 16 << 20;
  const support::InputFile file(path);
  if (file.size() > kMostBytes) {
    support::fail<DataError>("'{}' has {}, but a schedule has at most {}; check the path", path,
                             support::format_bytes(file.size()), support::format_bytes(kMostBytes));
  }
  return planning::parse_schedule(file.head(kMostBytes), path);
}

void write_schedule(const std::string& path, const Schedule& schedule) {
  support::replace_file(path, planning::format_schedule(schedule));
}

}  // namespace millrace
