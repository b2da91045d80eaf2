#include "train/run_log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>

#include "support/text.hpp"

namespace millrace::training {
namespace {

using LogJson = nlohmann::ordered_json;

/// Rises when a key is removed or changes its meaning.
constexpr int kLogVersion = 1;

bool ends_inside_line(const std::string& path) {
  std::error_code unreadable;
  if (!std::filesystem::is_regular_file(path, unreadable)) {
    return false;
  }
  std::ifstream file(path, std::ios::binary);
  return file.seekg(-1, std::ios::end) && file.get() != '\n';
}

LogJson step_figures(const StepResult& result) {
  LogJson json{{"loss", result.loss()}, {"accuracy", result.accuracy().value_or(0)}};
  if (const std::optional<double> norm = result.gradient_norm()) {
    json["gradient_norm"] = *norm;
  }
  return json;
}

}  // namespace

RunLog::RunLog(std::string path, WarningHandler on_warning)
    : path_(std::move(path)),
      on_warning_(std::move(on_warning)),
      inside_line_(ends_inside_line(path_)) {
  if (path_.empty()) {
    return;
  }
  // Without O_NONBLOCK, opening a named pipe would wait for a reader.
  descriptor_ = ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (descriptor_ < 0) {
    support::fail("cannot write '{}': {}; choose a file in a folder that exists and is writable",
                  path_, std::generic_category().message(errno));
  }
  ::fcntl(descriptor_, F_SETFL, O_APPEND);
}

RunLog::~RunLog() {
  if (descriptor_ >= 0) {
    ::close(descriptor_);
  }
}

void RunLog::add_step(const std::vector<StepResult>& results, bool ensemble, std::int64_t epoch,
                      double seconds) {
  if (descriptor_ < 0) {
    return;
  }
  const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
  LogJson json{{"epoch", epoch},
               {"lr", results[0].learning_rate()},
               {"seconds", seconds},
               {"time", time.count()}};
  LogJson members = LogJson::array();
  for (const StepResult& result : results) {
    members.push_back(step_figures(result));
    for (const auto& figure : members.back().items()) {
      json[figure.key()] = json.value(figure.key(), 0.0) +
                           figure.value().get<double>() / static_cast<double>(results.size());
    }
  }
  if (ensemble) {
    json["members"] = members;
  }
  append(results[0].index(), json);
}

void RunLog::add_scores(std::int64_t step, const Scores& scores) {
  if (descriptor_ >= 0) {
    append(step, {{"eval", LogJson::parse(to_json(scores))}});
  }
}

void RunLog::append(std::int64_t step, const LogJson& values) {
  LogJson json{{"schema_version", kLogVersion}, {"step", step}};
  json.update(values);
  const std::string line = (inside_line_ ? "\n" : "") + json.dump() + "\n";
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = ::write(descriptor_, rest.data(), rest.size());
    if (count <= 0) {
      const std::string cause = std::generic_category().message(errno);
      support::tell(std::exchange(on_warning_, {}),
                    "cannot write '{}': {}; training goes on, and the log has gaps", path_, cause);
      return;
    }
    inside_line_ = rest[count - 1] != '\n';
    rest.remove_prefix(count);
  }
}

}  // namespace millrace::training
