// The library's results as JSON, and a sweep as CSV.

#include <array>

#include <nlohmann/json.hpp>

#include <millrace/report.hpp>

#include "report/scaling.hpp"
#include "report/tables.hpp"
#include "report/words.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace millrace {
namespace {

using Json = nlohmann::ordered_json;

/// In the order of ScalingCause.
constexpr std::array kCauseKeys{
    "all_reduce",       "data",       "host",       "transfer",
    "slow_device",      "contention", "throttling", "unexplained_traffic",
    "epoch_boundaries", "drift",      "noise"};
static_assert(kCauseKeys.size() == static_cast<std::size_t>(ScalingCause::noise) + 1);

/// A name or a path need not be UTF-8.
std::string text_of(const Json& json) {
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

Json ledger_json(const Span& span) {
  const auto place = [](int device) { return device == kHostDevice ? Json("host") : Json(device); };
  Json json = Json::object();
  // In place, because an ordered object copies its values as it grows.
  json.get_ref<Json::object_t&>().reserve(10);
  json["tensor"] = span.name;
  json["kind"] = span.activity == Activity::all_reduce ? "all_reduce" : "copy";
  json["micro_batch"] = span.micro_batch < 0 ? Json() : Json(span.micro_batch);
  json["from"] = place(span.from);
  json["to"] = place(span.to);
  json["bytes"] = span.bytes;
  json["begin"] = span.begin;
  json["end"] = span.end;
  json["exposed"] = span.exposed;
  json["hidden"] = span.exposed == 0;
  return json;
}

void add_estimate(const std::string& key, const std::optional<Estimate>& estimate, Json& json) {
  json[key] = estimate ? Json(estimate->value) : Json();
  json[key + "_noise"] = estimate ? Json(estimate->noise) : Json();
}

Json scaling_device_json(const ScalingDevice& device) {
  const GpuReadings& readings = device.readings;
  return {{"name", device.name},
          {"busy_seconds", device.busy_seconds},
          {"received_from_host", device.with_host.received},
          {"sent_to_host", device.with_host.sent},
          {"received_from_peers", device.with_peers.received},
          {"sent_to_peers", device.with_peers.sent},
          {"pcie_received", or_null(readings.pcie_received)},
          {"pcie_sent", or_null(readings.pcie_sent)},
          {"mean_clock_mhz", or_null(readings.mean_clock_mhz)},
          {"lowest_clock_mhz", or_null(readings.lowest_clock_mhz)},
          {"highest_celsius", or_null(readings.highest_celsius)},
          {"throttled_share", or_null(readings.throttled_share)},
          {"throttle_reasons", readings.throttled_share ? Json(readings.throttle_reasons) : Json()},
          {"unavailable", or_null(readings.problem)}};
}

Json scaling_run_json(const ScalingRun& run, std::int64_t rows) {
  Json json{{"replicas", run.replicas}};
  add_estimate("step_seconds", run.step_seconds, json);
  json["samples_per_second"] = report::rows_per_second(run, rows);
  add_estimate("efficiency", run.efficiency, json);
  for (const report::LossPart& part : report::kLossParts) {
    json["lost"][part.key] = run.loss.*part.share;
  }
  add_estimate("drift", run.drift, json);
  add_estimate("epoch_seconds", run.epoch_cost, json);
  json["epoch_starts"] = run.epoch_starts;
  json["step_times"] = run.step_times;
  for (const ScalingDevice& device : run.devices) {
    json["devices"].push_back(scaling_device_json(device));
  }
  return json;
}

/// Without `step_times`. `first` is the run on one device.
Json sweep_run_json(const SweepRun& run, const SweepRun& first) {
  constexpr std::array kKinds{"one_device", "unpipelined", "pipelined"};
  const bool compares = first.kind == RunKind::one_device && first.seconds() && run.seconds();
  const auto& interval = run.predicted_interval;
  return {{"kind", kKinds.at(static_cast<std::size_t>(run.kind))},
          {"schedule", run.schedule},
          {"stages", run.stages},
          {"micro_batch_size", run.micro_batch_size},
          {"micro_batches", run.plan ? Json(run.plan->schedule().micro_batches) : Json()},
          {"step_seconds", or_null(run.measured_seconds)},
          {"predicted_step_seconds", or_null(run.predicted_seconds)},
          {"speedup",
           compares ? Json(first.seconds().value_or(0) / run.seconds().value_or(1)) : Json()},
          {"bubble_fraction", or_null(run.bubble_fraction)},
          {"fullest_device_bytes", run.plan ? Json(run.plan->fullest_device_bytes()) : Json()},
          {"split_before", run.plan ? Json(run.plan->options().split_before) : Json()},
          {"problem", or_null(run.problem)},
          {"spread", or_null(report::spread_of(run))},
          {"tied", run.tied},
          {"predicted_low", interval ? Json(interval->first) : Json()},
          {"predicted_high", interval ? Json(interval->second) : Json()}};
}

std::string csv_cell(const Json& value) {
  if (value.is_null() || value.is_number() || value.is_boolean()) {
    return value.is_null() ? "" : value.dump();
  }
  return support::csv_text(value.is_array()
                               ? support::joined(value.get<std::vector<std::string>>(), ",")
                               : value.get<std::string>());
}

}  // namespace

std::string to_json(const Plan& plan) {
  Json json;
  double bytes_per_row = 0;
  double with_l2 = 0;
  for (const StageInfo& stage : plan.stages()) {
    json["stages"].push_back({{"first_layer", stage.first_layer},
                              {"last_layer", stage.last_layer},
                              {"device", stage.device},
                              {"slots", stage.slots},
                              {"parameters", stage.parameters},
                              {"flops_per_row", stage.flops_per_row},
                              {"bytes_per_row", stage.bytes_per_row}});
    bytes_per_row += stage.bytes_per_row;
    with_l2 += stage.bytes_per_row_with_l2;
  }
  json["bytes_per_row"] = bytes_per_row;
  json["bytes_per_row_with_l2"] = with_l2;
  json["kernels_per_step"] = plan.kernels_per_step();
  for (int replica = 0; replica < plan.options().replicas; ++replica) {
    json["micro_batch_rows"].push_back(plan.micro_batch_rows(replica));
  }
  for (const DeviceMemory& memory : plan.memory()) {
    json["memory"].push_back({{"weights", memory.weights},
                              {"gradients", memory.gradients},
                              {"optimizer", memory.optimizer},
                              {"activations", memory.activations},
                              {"workspace", memory.workspace}});
  }
  return text_of(json);
}

std::string to_json(const Timeline& timeline) {
  Json json{{"source", timeline.source},
            {"clock_error", timeline.clock_error},
            {"breakdown", Json::array()},
            {"timeline", Json(timeline.devices.size(), Json::array())},
            {"ledger", Json::array()}};
  for (const Breakdown& device : timeline.devices) {
    json["breakdown"].push_back({{"forward", device.forward},
                                 {"backward", device.backward},
                                 {"optimizer", device.optimizer},
                                 {"exposed_transfer", device.exposed_transfer},
                                 {"exposed_all_reduce", device.exposed_all_reduce},
                                 {"waiting_for_data", device.waiting_for_data},
                                 {"waiting_for_host", device.waiting_for_host},
                                 {"bubble", device.bubble}});
  }
  Json& passes = json["timeline"];
  Json& ledger = json["ledger"];
  for (const Span& span : timeline.spans) {
    if (span.computes()) {
      passes[span.device].push_back({span.name, span.begin, span.end});
    } else {
      ledger.push_back(ledger_json(span));
    }
  }
  return text_of(json);
}

std::string to_json(const Scaling& scaling, std::int64_t rows) {
  Json json;
  add_estimate("efficiency", scaling.runs.back().efficiency, json);
  for (const ScalingRun& run : scaling.runs) {
    json["runs"].push_back(scaling_run_json(run, rows));
  }
  json["findings"] = Json::array();
  for (const ScalingFinding& finding : scaling.findings) {
    json["findings"].push_back({{"cause", kCauseKeys.at(static_cast<std::size_t>(finding.cause))},
                                {"text", finding.text}});
  }
  return text_of(json);
}

std::string to_json(const std::vector<LayerTime>& layers) {
  Json json = Json::array();
  for (const LayerTime& layer : layers) {
    json.push_back({{"layer", layer.layer},
                    {"stage", layer.stage},
                    {"pass", report::look_of(layer.pass).name},
                    {"seconds", layer.seconds},
                    {"arithmetic_share", layer.arithmetic_share},
                    {"bandwidth_share", layer.bandwidth_share}});
  }
  return text_of(json);
}

std::string to_json(const std::vector<SweepRun>& runs) {
  Json json = Json::array();
  for (const SweepRun& run : runs) {
    json.emplace_back(sweep_run_json(run, runs.front()))["step_times"] = run.step_times;
  }
  return text_of(json);
}

std::string to_json(const std::vector<SelftestRow>& rows) {
  Json json = Json::array();
  for (const SelftestRow& row : rows) {
    // JSON has no infinity, so the error of a check without a result becomes null.
    json.push_back({{"check", row.check},
                    {"device", row.device},
                    {"precision", row.precision ? Json(to_string(*row.precision)) : Json()},
                    {"error", row.error},
                    {"tolerance", row.tolerance},
                    {"passed", row.passed()},
                    {"failure", row.failure}});
  }
  return text_of(json);
}

std::string to_json(const std::vector<DeviceInfo>& devices) {
  Json json = Json::array();
  for (const DeviceInfo& device : devices) {
    Json precisions = Json::array();
    for (const Precision precision : device.precisions) {
      precisions.push_back(to_string(precision));
    }
    json.push_back({{"name", device.name},
                    {"description", device.description},
                    {"total_bytes", device.total_bytes},
                    {"threads", device.threads},
                    {"precisions", precisions},
                    {"peers", device.peers},
                    {"uuid", or_null(device.uuid)},
                    {"problem", or_null(device.problem)}});
  }
  return text_of(json);
}

std::string sweep_csv(const std::vector<SweepRun>& runs) {
  std::vector<std::string> cells;
  const Json blank = sweep_run_json({}, {});
  for (const auto& column : blank.items()) {
    cells.push_back(column.key());
  }
  std::string text = support::joined(cells, ",") + "\n";
  for (const SweepRun& run : runs) {
    cells.clear();
    for (const Json& value : sweep_run_json(run, runs.front())) {
      cells.push_back(csv_cell(value));
    }
    text += support::joined(cells, ",") + "\n";
  }
  return text;
}

}  // namespace millrace
