#include "cli/sweep_points.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "cli/text.hpp"
#include "cli/values.hpp"

namespace millrace::cli {
namespace {

constexpr std::size_t kDefaultSizes = 5;

constexpr std::array kCsvColumns{"kind",
                                 "schedule",
                                 "stages",
                                 "micro_batch_size",
                                 "micro_batches",
                                 "step_seconds",
                                 "predicted_step_seconds",
                                 "speedup",
                                 "bubble_fraction",
                                 "fullest_device_bytes",
                                 "split_before",
                                 "problem"};

/// Halves of a replica's rows.
std::vector<std::int64_t> default_sizes(std::int64_t rows) {
  std::vector<std::int64_t> sizes;
  do {
    rows = (rows + 1) / 2;
    sizes.insert(sizes.begin(), rows);
  } while (rows > 1 && sizes.size() < kDefaultSizes);
  return sizes;
}

bool named_cut_applies(const Request& request) {
  const std::int64_t stages = request.custom_schedule
                                  ? request.custom_schedule->stages
                                  : std::int64_t{request.stages} * chunks_of(request);
  return std::ssize(request.split_before) + 1 == stages;
}

SweepPoint make_point(const Setup& widest, RunKind kind, int stages, const std::string& schedule,
                      std::int64_t size) {
  SweepPoint point{widest, {kind, schedule, stages, size}};
  Request& request = point.setup.request;
  Placement& placement = point.setup.placement;
  request.stages = placement.stages = stages;
  request.schedule = schedule;
  request.micro_batch_size = size;
  if (kind != RunKind::pipelined) {
    request.custom_schedule.reset();
    request.chunks = 0;
  } else if (!request.schedules.empty() && schedule != "interleaved") {
    request.chunks = 0;  // The others have a fixed number.
  }
  if (kind == RunKind::one_device) {
    placement.replicas = 1;
  }
  placement.devices = placement.devices->slice(0, stages * placement.replicas);
  if (!named_cut_applies(request)) {
    request.split_before.clear();
  }
  return point;
}

template <typename T>
Json optional_json(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::string csv_cell(const Json& value) {
  if (value.is_null() || value.is_number()) {
    return value.is_null() ? "" : value.dump();
  }
  std::string text = value.is_array() ? joined(value.get<std::vector<std::string>>(), ",")
                                      : value.get<std::string>();
  if (text.find_first_of("=+-@\t\r") == 0) {
    text.insert(0, "'");  // Or a spreadsheet would take it for a formula.
  }
  if (text.find_first_of(",\"\r\n") == std::string::npos) {
    return text;
  }
  std::string quoted = "\"";
  for (const char byte : text) {
    quoted.append(byte == '"' ? 2 : 1, byte);
  }
  return quoted + '"';
}

}  // namespace

Request widest_request(const Request& request) {
  if (request.micro_batches > 0 || request.micro_batch_size > 0 || request.choose_micro_batches) {
    refuse("a sweep sets the micro-batches itself; give --micro-batch-sizes instead");
  }
  if (!request.stage_counts.empty() && request.stages > 0) {
    refuse("--stage-counts replaces --stages; give one of them");
  }
  if (!request.schedules.empty() && request.schedule != Request().schedule) {
    refuse("--schedules replaces --schedule; give one of them");
  }
  Request widest = request;
  if (!request.stage_counts.empty()) {
    widest.stages = static_cast<int>(
        *std::max_element(request.stage_counts.begin(), request.stage_counts.end()));
  }
  if (request.devices.empty() && stages_of_cut(widest) == 0) {
    const auto available = static_cast<int>(split_list(default_devices()).size());
    widest.stages = std::max(2, available / std::max(request.replicas, 1));
  }
  if (request.devices.empty() || stages_of_cut(widest) == 0) {
    widest.replicas = std::max(request.replicas, 1);
  }
  return widest;
}

std::vector<SweepPoint> sweep_points(const Setup& widest) {
  const Request& request = widest.request;
  const std::int64_t rows = (request.batch - 1) / widest.placement.replicas + 1;
  const std::vector<std::int64_t> sizes =
      request.micro_batch_sizes.empty() ? default_sizes(rows) : request.micro_batch_sizes;
  const std::vector<std::string> schedules =
      request.schedules.empty() ? std::vector{request.schedule} : request.schedules;
  const std::vector<std::int64_t> counts = request.stage_counts.empty()
                                               ? std::vector<std::int64_t>{widest.placement.stages}
                                               : request.stage_counts;
  std::vector<SweepPoint> points{make_point(widest, RunKind::one_device, 1, "1f1b", request.batch)};
  bool cut_is_used = request.split_before.empty();
  for (const std::int64_t count : counts) {
    const auto stages = static_cast<int>(count);
    points.push_back(make_point(widest, RunKind::unpipelined, stages, "1f1b", rows));
    for (const std::string& schedule : schedules) {
      for (const std::int64_t size : sizes) {
        points.push_back(make_point(widest, RunKind::pipelined, stages, schedule, size));
        if (size > rows) {
          points.back().run.problem = fmt::format(
              "a replica has only {}; use a smaller size or a larger batch", counted(rows, "row"));
        }
        cut_is_used = cut_is_used || !points.back().setup.request.split_before.empty();
      }
    }
  }
  if (!cut_is_used) {
    refuse("--split-before makes {}, which no point of the sweep has; name other cuts, or none",
           counted(std::ssize(request.split_before) + 1, "stage"));
  }
  return points;
}

Json point_json(const SweepPoint& point, std::optional<double> one_device) {
  constexpr std::array kKinds{"one_device", "unpipelined", "pipelined"};
  const SweepRun& run = point.run;
  Json json;
  json["kind"] = kKinds.at(static_cast<std::size_t>(run.kind));
  json["schedule"] = point.plan ? schedule_name(point.setup.request, *point.plan) : run.schedule;
  json["stages"] = run.stages;
  json["micro_batch_size"] = run.micro_batch_size;
  json["micro_batches"] = point.plan ? Json(point.plan->schedule().micro_batches) : Json();
  json["step_seconds"] = optional_json(run.measured_seconds);
  json["predicted_step_seconds"] = optional_json(run.predicted_seconds);
  json["speedup"] =
      one_device && run.measured_seconds ? Json(*one_device / *run.measured_seconds) : Json();
  json["bubble_fraction"] = optional_json(point.bubble_fraction);
  json["fullest_device_bytes"] = point.plan ? Json(fullest_device(*point.plan)) : Json();
  json["split_before"] = point.plan ? Json(point.plan->options().split_before) : Json();
  json["problem"] = run.problem.empty() ? Json() : Json(run.problem);
  json["step_times"] = point.step_times;
  return json;
}

SweepCsv::SweepCsv(std::string path) : path_(std::move(path)) {
  if (path_.empty()) {
    return;
  }
  file_.reset(std::fopen(path_.c_str(), "we"));
  if (!file_) {
    refuse("cannot write '{}': {}; choose another path", path_,
           std::generic_category().message(errno));
  }
  write_line({kCsvColumns.begin(), kCsvColumns.end()});
}

void SweepCsv::add(const Json& point) {
  std::vector<std::string> cells;
  cells.reserve(kCsvColumns.size());
  for (const char* column : kCsvColumns) {
    cells.push_back(csv_cell(point.at(column)));
  }
  write_line(cells);
}

void SweepCsv::write_line(const std::vector<std::string>& cells) {
  const std::string line = joined(cells, ",") + "\n";
  if (file_ && (std::fputs(line.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0)) {
    throw std::system_error(errno, std::generic_category(), "cannot write '" + path_ + "'");
  }
}

}  // namespace millrace::cli
